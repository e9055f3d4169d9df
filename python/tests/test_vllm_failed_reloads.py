"""A worker whose reload has failed midway, with stand-ins for vLLM's functions."""

from contextlib import suppress

import pytest

from weightpack import WeightpackError
from weightpack._integrations.vllm import failed_reloads


def test_a_worker_serves_only_a_whole_model(monkeypatch):
    monkeypatch.setattr(failed_reloads, "_failure", None)
    execute, start = (
        failed_reloads._unless_mixed(lambda: "reply"),
        failed_reloads._noting_start(lambda: None),
    )

    def reload(starts, is_whole=True, fails=False):
        with suppress(OSError), failed_reloads.reloading(is_whole):
            if starts:
                start()
            if fails:
                raise OSError("the disk is gone")

    reload(starts=False, fails=True)
    assert execute() == "reply"
    reload(starts=True, fails=True)
    reload(starts=True, is_whole=False)
    with pytest.raises(WeightpackError, match=r"partly old.*the disk is gone"):
        execute()
    reload(starts=True)
    assert execute() == "reply"
