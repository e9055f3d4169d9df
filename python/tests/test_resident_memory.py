"""A compressed weight has no memory. Whatever asks for it gets the right values or an exception."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.multiprocessing

from resident_support import MODES, WIDTH, Stack, inputs, pair
from support import assert_same
from weightpack import ArgumentError
from weightpack.torch import save

pytestmark = [pytest.mark.parametrize("mode", MODES), pytest.mark.filterwarnings("ignore::UserWarning")]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def check(mode, use):
    """Uses a weight, a view of it and its data, and returns whether each could be used."""
    theirs, ours = pair(Stack(2).float(), mode)
    worked = []
    for pick in (lambda w: w), (lambda w: w.detach()[3:9].T), (lambda w: w.data):
        try:
            found = use(pick(ours.layers[1].weight))
        except (AttributeError, BufferError, IndexError, RuntimeError, TypeError, ValueError):
            worked.append(False)
            continue
        assert_same(found.clone(), pick(theirs.layers[1].weight))
        worked.append(True)
    x = inputs(mode, 2, WIDTH).float()
    assert_same(ours(x), theirs(x))
    return worked


COPIES = {
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "torch.save": saved_and_loaded,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "torch.tensor": torch.tensor,
    "asarray": lambda w: torch.asarray(w, copy=True, requires_grad=False),
    "copy_": lambda w: torch.empty(w.shape).copy_(w),
}


@pytest.mark.parametrize("use", COPIES)
def test_a_copy_has_the_values(mode, use):
    assert all(check(mode, COPIES[use]))


REFUSED = {
    "data_ptr": lambda w: w.data_ptr(),
    "const_data_ptr": lambda w: w.const_data_ptr(),
    "storage": lambda w: w.storage(),
    "a byte": lambda w: w.untyped_storage()[0],
    "a written byte": lambda w: w.untyped_storage().__setitem__(0, 1),
    "bytes": lambda w: bytes(w.untyped_storage()),
    **{
        f"storage.{name}": lambda w, name=name: getattr(w.untyped_storage(), name)()
        for name in ("tolist", "clone", "cpu", "data_ptr", "share_memory_", "pin_memory", "float")
    },
    "a filled storage": lambda w: w.untyped_storage().fill_(0),
    "a freed storage": lambda w: w.untyped_storage().resize_(0),
    "a copied storage": lambda w: copy.deepcopy(w.untyped_storage()),
    "a pickled storage": lambda w: pickle.dumps(w.untyped_storage()),
    "a saved storage": lambda w: saved_and_loaded(w.untyped_storage()),
    "share_memory_": lambda w: w.share_memory_(),
    "numpy": lambda w: w.numpy(),
    "np.asarray": np.asarray,
    "__dlpack__": lambda w: w.__dlpack__(),
    "from_dlpack": torch.from_dlpack,
    "a broadcast": lambda w: torch.ops.c10d.broadcast_.default([w], group(), 0, 0, False),
}


def group():
    return torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1).boxed()


@pytest.mark.parametrize("use", REFUSED)
def test_its_memory_is_refused_in_our_words(mode, use):
    with pytest.raises(ArgumentError, match="a compressed weight cannot be"):
        REFUSED[use](pair(Stack(1), mode)[1].layers[0].weight.detach())


def like(w):
    return torch.empty(w.shape, device=w.device)


# These go past the weight's own methods. Which of them raise depends on the version of PyTorch.
ROUNDABOUT = {
    "set_": lambda w: like(w).set_(w.untyped_storage(), w.storage_offset(), w.shape, w.stride()),
    "new": lambda w: like(w).new(w.untyped_storage()),
    "storage.copy_": lambda w: like(w).untyped_storage().copy_(w.untyped_storage()),
    "the base class's storage": lambda w: torch.Tensor.untyped_storage(w)[0],
    "the base class's data_ptr": lambda w: torch.Tensor.data_ptr(w),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "the base class's numpy": lambda w: torch.from_numpy(torch.Tensor.numpy(w)),
    "to_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "np.from_dlpack": lambda w: torch.from_numpy(np.from_dlpack(w)),
    "__cuda_array_interface__": lambda w: w.__cuda_array_interface__,
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "_make_subclass": lambda w: torch.Tensor._make_subclass(torch.Tensor, w),
    "Tensor": torch.Tensor,
    "as_tensor": torch.as_tensor,
    "_lazy_clone": lambda w: w._lazy_clone(),
    "apply_": lambda w: w.apply_(abs),
    "map_": lambda w: like(w).map_(w, lambda _, value: value),
    "map2_": lambda w: like(w).map2_(w, w, lambda _, value, __: value),
    "pin_memory": lambda w: w.pin_memory(),
    "frombuffer": lambda w: torch.frombuffer(w, dtype=w.dtype),
    "a queue": lambda w: pickle.loads(ForkingPickler.dumps(w)),
    "safetensors": lambda w: safetensors.torch.load(safetensors.torch.save({"w": w}))["w"],
    "weightpack": lambda w: save({"w": w}),
}


@pytest.mark.parametrize("use", ROUNDABOUT)
def test_a_roundabout_use_works_or_raises(mode, use):
    check(mode, ROUNDABOUT[use])


def test_what_is_known_without_memory(mode):
    weight = pair(Stack(1), mode)[1].layers[0].weight
    assert weight[5].untyped_storage().nbytes() == weight.nbytes
    assert not weight.is_shared()
    assert not hasattr(weight, "__cuda_array_interface__")
