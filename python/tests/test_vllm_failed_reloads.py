"""A worker whose reload has failed midway, with stand-ins for vLLM's functions."""

from contextlib import suppress

import pytest

from weightpack import WeightpackError
from weightpack._integrations.vllm import failed_reloads


def test_a_worker_serves_only_a_whole_model(monkeypatch):
    monkeypatch.setattr(failed_reloads, "_failure", None)
    execute, materialize = (
        failed_reloads._unless_mixed(lambda: "reply"),
        failed_reloads._counting(lambda: None),
    )

    def reload(layers, is_whole=True, fails=False):
        with suppress(OSError), failed_reloads.reloading(is_whole):
            for _ in range(layers):
                materialize()
            if fails:
                raise OSError("the disk is gone")

    reload(0, fails=True)
    assert execute() == "reply"
    reload(1, fails=True)
    reload(1, is_whole=False)
    with pytest.raises(WeightpackError, match=r"partly old.*the disk is gone"):
        execute()
    reload(2)
    assert execute() == "reply"
