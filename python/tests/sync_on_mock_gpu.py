"""A publisher on the mock driver, whose memory is the host's. PyTorch's tensors are not the driver's there,
so all that the driver counts is buffers. Each pinned buffer has its twin on the device."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import mock_torch
from on_mock_gpu import driver, free_memory
from support import assert_same, weights
from weightpack._frameworks import torch as framework
from weightpack._integrations.sync import kept, log
from weightpack._resident import held
from weightpack.sync import Publisher, Subscriber


def as_if_on_a_gpu():
    return patch.multiple(
        framework, _is_cuda=lambda _: True, _queue=lambda _: (0, 0), _CPU=torch.device("meta")
    )


def keeps_no_buffers(folder):
    for gpu in None, torch.device("cpu", 0):
        place, tensors = Path(folder, str(gpu)), {"w": weights(256, 512)}
        publisher, objects = Publisher(place), []
        publisher._keeping_gpu = gpu
        with as_if_on_a_gpu(), patch.object(kept, "apply_file", wraps=kept.apply_file) as applying:
            for step in range(6):
                tensors["w"].view(torch.int16).view(-1)[step::1000] += 1
                publisher.publish(tensors)
                assert free_memory() == mock_torch.MEMORY
                objects.append(driver.mock_live_objects())
            with (
                patch.object(log.Log, "write", side_effect=OSError("full")),
                pytest.raises(OSError, match="full"),
            ):
                publisher.publish(tensors)
        assert free_memory() == mock_torch.MEMORY
        assert applying.called
        assert objects[-1] <= objects[1]
        model = {"w": torch.zeros_like(tensors["w"])}
        assert Subscriber(place).update(model) == 6
        assert_same(model, tensors)


def keeps_payloads_on_the_gpu():
    gpu = torch.device("cpu", 0)
    noise = torch.randint(256, (20_001,), dtype=torch.uint8)
    tensors = {"bf16": weights(64, 131), "f32": weights(64, 131).float(), "noise": noise, "small": noise[:9]}
    assert held._pack(tensors["bf16"], gpu).len_on_gpu
    held.release_packers()
    # The GPU is full until PyTorch's cache is emptied.
    os.environ["MOCK_CUDA_MEMORY"] = "1"
    with patch("torch.cuda.empty_cache", lambda: os.environ.pop("MOCK_CUDA_MEMORY")):
        copy = held.HeldOnGpu(tensors, gpu)
    assert "MOCK_CUDA_MEMORY" not in os.environ
    held.release_packers()
    assert free_memory() == mock_torch.MEMORY
    assert_same(copy.decode(gpu), tensors)


def publisher(folder):
    """The cases share a process, since PyTorch is slow to import under the sanitizer."""
    mock_torch.install()
    keeps_no_buffers(folder)
    keeps_payloads_on_the_gpu()
