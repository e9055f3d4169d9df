"""A publisher on the mock driver, whose memory is the host's. PyTorch's tensors are not the driver's there,
so all that the driver counts is buffers. Each pinned buffer has its twin on the device."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import mock_torch
from on_mock_gpu import driver, free_memory
from support import assert_same, weights
from weightpack._frameworks import torch as framework
from weightpack._integrations.sync import kept, log
from weightpack.sync import Publisher, Subscriber


def as_if_on_a_gpu():
    return patch.multiple(
        framework, _is_cuda=lambda _: True, _queue=lambda _: (0, 0), _CPU=torch.device("meta")
    )


def keeps_no_buffers(folder):
    mock_torch.install()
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
