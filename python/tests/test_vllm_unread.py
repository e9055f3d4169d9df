"""The tensors that vLLM's models get, which are read only when they are used. This needs no vLLM."""

import random
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn

from read_counts import counting_reads
from support import assert_same, damage, weights
from weightpack import FormatError
from weightpack._core import open_checkpoint
from weightpack._integrations.vllm.batching import Batcher
from weightpack._integrations.vllm.unread import UnreadTensor, read_those_kept, unread
from weightpack.torch import save_file

MIB = 1 << 20


@pytest.fixture
def loads():
    """The bytes that each load has read."""
    with counting_reads() as found:
        yield found


def stored(path, **tensors):
    save_file(tensors, path)
    checkpoint = open_checkpoint(path)
    return [unread(checkpoint.tensor(name)) for name in tensors]


def random_view(choose, like):
    axis, other = choose.randrange(like.ndim), choose.randrange(like.ndim)
    start = choose.randrange(like.shape[axis])
    length = choose.randint(1, like.shape[axis] - start)
    views = [
        lambda x: x.narrow(axis, start, length),
        lambda x: x.transpose(axis, other),
        lambda x: x.chunk(2, axis)[-1],
        lambda x: x.unbind(axis)[start].unsqueeze(0),
        lambda x: x[..., ::2],
        lambda x: x[None].expand(2, *x.shape),
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.contiguous().data,
        lambda x: (
            x.contiguous().reshape(-1).view(torch.uint8)[1:] if x.is_contiguous() and x.numel() > 1 else x
        ),
    ]
    return choose.choice(views)


@pytest.mark.parametrize("mode", [nullcontext, Batcher, torch.inference_mode])
def test_any_view_copies_as_an_ordinary_one_does(either_path, device, mode):
    choose, whole = random.Random(0), weights(6, 10, 12)
    save_file({"before": weights(3), "w": whole}, either_path)
    tensor = open_checkpoint(either_path).tensor("w")
    for _ in range(60):
        found, wanted = unread(tensor), whole
        with mode():
            for _ in range(choose.randrange(4)):
                view = random_view(choose, wanted)
                found, wanted = view(found), view(wanted)
            dtype = choose.choice([wanted.dtype, torch.float32])
            target = torch.zeros(*wanted.shape, choose.choice([1, 2]), dtype=dtype, device=device)[..., 0]
            target.copy_(found)
        assert_same(target, wanted.to(dtype))


def test_only_what_is_copied_is_read(either_path, device, loads):
    stack, matrix = weights(2, 2048, 1024), weights(4096, 1024, seed=1)
    unread_stack, unread_matrix, unused = stored(
        either_path, a=stack, b=matrix, c=weights(1024, 1024, seed=2)
    )
    assert (unused.t()[5:].shape, unused.to("cpu", torch.bfloat16).dtype) == ((1019, 1024), torch.bfloat16)
    torch.empty_like(matrix, device="meta").copy_(unread_matrix)
    assert loads == []
    for source, whole, index in (
        (unread_matrix, matrix, slice(1024, 2048)),
        (unread_stack, stack, (slice(None), slice(512, 1024))),
    ):
        assert_same(torch.empty_like(whole[index], device=device).copy_(source[index]), whole[index])
        assert 0 < loads.pop() <= 2 * MIB


def test_other_operations_and_writes_act_as_on_ordinary_tensors(path):
    def use(x, step):
        rows, before = x[2:], torch.empty(4, 6, dtype=torch.bfloat16).copy_(x)
        x[3] = 7
        rows *= 2
        x.diagonal().add_(1)
        rows.unsqueeze_(0).transpose_(1, 2)
        results = [before, x.float().exp(), torch.cat([x, x]), rows.clone(), x[torch.tensor([3, 0])]]
        return results, (step.item(), step.tolist(), step.numpy().tolist(), int(step))

    values = {"x": weights(4, 6), "step": torch.tensor(12)}
    unread_values = stored(path, **values)
    with Batcher():
        found, numbers = use(*unread_values)
    wanted, wanted_numbers = use(*values.values())
    assert numbers == wanted_numbers
    assert_same(dict(enumerate(found)), dict(enumerate(wanted)))


def test_batches_that_are_being_read_are_waited_for(path, device):
    values = [weights(64, 64, seed=seed) for seed in range(6)]
    sources = stored(path, **{str(number): tensor for number, tensor in enumerate(values)})
    targets = [
        torch.zeros(64, 64, dtype=dtype, device=device) for dtype in [torch.bfloat16, torch.float32] * 3
    ]
    with patch("weightpack._integrations.vllm.batching._MAX_WAITING", 1), Batcher():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        targets[4].copy_(sources[0])
        targets[3].copy_(sources[1])
        targets[2].copy_(sources[1])
        used = targets[3].clone()
    assert_same(used, values[1].float())
    for target, number in zip(targets, [0, 1, 1, 1, 0, 5], strict=True):
        assert_same(target, values[number].to(target.dtype))


def test_copies_are_made_together_and_before_their_targets_are_used(path, device, loads):
    first, second = weights(8, 4), weights(8, 4, seed=1)
    a, b = stored(path, a=first, b=second)
    merged, other = (nn.Parameter(torch.zeros(16, 4).to(device, first.dtype), False) for _ in range(2))
    with Batcher():
        merged.data.narrow(0, 0, 8).copy_(a)
        merged.data[8:].copy_(b)
        other[:8].copy_(b)
        other[16:].fill_(0)
        assert loads == []
        doubled = 2 * merged
        assert len(loads) == 1
        other[4:12].copy_(a)
        other[8:].copy_(b)
        picked = other[[4, 8]]
        merged[:8].copy_(b)
        merged[0] = 0
        merged[8:].copy_(a)
    assert_same(doubled, 2 * torch.cat([first, second]))
    assert_same(picked, torch.stack([first[0], second[0]]))
    assert_same(other, torch.cat([second[:4], first[:4], second]))
    assert_same(merged, torch.cat([torch.zeros_like(first[:1]), second[1:], first]))


def test_damage_stops_the_load_even_if_the_model_catches_the_error(path):
    [source] = stored(path, w=weights(512, 512))
    damage(path)
    target = torch.empty(512, 512, dtype=torch.bfloat16)
    with pytest.raises(FormatError, match=path.name), Batcher():  # noqa: PT012
        target.copy_(source)
        with pytest.raises(FormatError):
            target.sum()


def test_a_model_that_keeps_a_tensor_gets_an_ordinary_one(path):
    values = weights(4, 6)
    [source] = stored(path, w=values)
    model = nn.Linear(6, 4, dtype=torch.bfloat16)
    with Batcher():
        model.weight.data = source[:]
        model.kept, model.extra = source[1], nn.Parameter(source[2], requires_grad=False)
        model.register_buffer("table", source[3])
    read_those_kept(model)
    for found, wanted in zip(
        (model.weight, model.kept, model.extra, model.table), (values, *values[1:]), strict=True
    ):
        assert not isinstance(found, UnreadTensor)
        assert_same(found, wanted)
    assert type(model.extra) is nn.Parameter
