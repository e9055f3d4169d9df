"""A packed folder or repository gives the model that transformers makes of the original, or both are refused.

WEIGHTPACK_LAYOUTS is the number of layouts to try.
"""

import os

import pytest
import torch
import transformers
from safetensors.torch import save_file

import weightpack
from layouts import CONFIG, SHAPES, Layout
from support import assert_same

COUNT = int(os.environ.get("WEIGHTPACK_LAYOUTS", "30"))
# `compress` remarks on pickles in the old format, and on names that lie.
pytestmark = pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")


def outcome(load, name, options):
    # Weights that the files lack are drawn at random.
    torch.manual_seed(0)
    try:
        model, info = load(str(name), output_loading_info=True, **options)
    except Exception as error:
        return error
    first = {}
    ties = {
        name: first.setdefault(weight, name)
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    return dict(model.state_dict()), (ties, set(info["missing_keys"]), set(info["unexpected_keys"]))


@pytest.mark.parametrize("seed", range(COUNT))
def test_layout(seed, tmp_path, hub, record_property):
    raw, packed, base = tmp_path / "raw", tmp_path / "packed", tmp_path / "base"
    options = Layout(seed, raw).options
    weightpack.compress(raw, packed)
    # On the Hub, an adapter leads to the model that it names.
    transformers.LlamaConfig(**CONFIG).save_pretrained(base)
    save_file({name: torch.ones(shape) for name, shape in SHAPES.items()}, base / "model.safetensors")
    for name, folder in ("owner/raw", raw), ("owner/packed", packed), ("owner/base", base):
        hub.publish(name, folder)

    for original, names in (raw, [packed, raw]), ("owner/raw", ["owner/packed"]):
        theirs = outcome(transformers.LlamaForCausalLM.from_pretrained, original, options)
        record_property("refused", isinstance(theirs, Exception))
        for name in names:
            ours = outcome(weightpack.from_pretrained, name, options)
            if isinstance(theirs, Exception):
                assert isinstance(ours, Exception), f"{name} loads, where transformers says {theirs!r}"
            elif isinstance(ours, Exception):
                raise ours
            else:
                assert_same(ours[0], theirs[0])
                assert ours[1] == theirs[1]
