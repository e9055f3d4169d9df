"""The plugin in a vLLM that is too old for it, of which a stand-in has only the version and the arguments."""

import sys
from types import ModuleType

import pytest

from weightpack import ArgumentError
from weightpack._integrations.vllm import register


def test_an_old_vllm_stops_only_if_it_is_asked_to_use_weightpack(monkeypatch):
    class EngineArgs:
        def __init__(self, quantization=None, load_format="auto"):
            self.quantization, self.load_format = quantization, load_format

        def create_engine_config(self):
            return "the configuration"

    for name, attributes in (
        ("vllm", {"__version__": "0.9.2"}),
        ("vllm.engine.arg_utils", {"EngineArgs": EngineArgs}),
    ):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(attributes)
    register.__wrapped__()
    assert EngineArgs("gptq").create_engine_config() == "the configuration"
    for asking in EngineArgs("weightpack"), EngineArgs(load_format="weightpack"):
        with pytest.raises(ArgumentError, match=r"0\.26 or later, and this is 0\.9\.2"):
            asking.create_engine_config()
