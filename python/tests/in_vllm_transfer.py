"""Run by `test_vllm_transfer.py`, in vLLM's environment. Records how each case ended, or each one named.

vLLM's CPU platform builds the models. After each update their weights must be those that vLLM's own loader
gives for the same version.
"""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import TestCase
from unittest.mock import patch

# It chooses Triton's interpreter, and so comes before vLLM.
from vllm_support import (  # isort: skip
    IS_OLDEST,
    failures_of,
    pretend_to_have_a_gpu,
    served,
    why_not_serving,
    worker_of,
)

import torch
from safetensors.torch import load_file, save_file
from vllm.config import LoRAConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.layers import RowParallelLinearWithLoRA
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu_worker import Worker

from vllm_models import make
from weightpack import WeightpackError
from weightpack._integrations.sync import layout
from weightpack._integrations.sync.patching import _Patch
from weightpack._resident.rewritable import tiles_in
from weightpack.sync import Publisher

FOLDER, MODE, RANK = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
RANKS = 2 if MODE == "sharded" else 1
refused = TestCase().assertRaisesRegex


def stepped(tensor, step):
    moved = tensor.clone()
    moved.view(torch.int16).view(-1)[::100] += step
    return moved


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, weight in found.items():
        assert torch.equal(weight.view(torch.uint8), wanted[name].view(torch.uint8)), name


def save(model, folder):
    # Only the first rank would write anything.
    with patch("torch.distributed.is_initialized", lambda: False):
        model.save_pretrained(folder)


def loaded(folder, quantization=None):
    words = ["--tensor-parallel-size", str(RANKS), "--weight-transfer-config", '{"backend": "weightpack"}']
    with served(folder, *words, quantization=quantization, rank=RANK) as (model, config):
        return model, config


class Run:
    """A server, and a trainer whose weights start as other ones. Every rank makes the same of both."""

    def __init__(self, name, family, **changes):
        self.folder, self.place = FOLDER / f"{name}-{RANK}", FOLDER / f"{name}-place"
        save(make(family, 1, num_hidden_layers=1, **changes), self.folder)
        self.start = {name: t.clone() for name, t in load_file(self.folder / "model.safetensors").items()}
        save(make(family, 0, num_hidden_layers=1, **changes), self.folder)
        self.model, config = loaded(self.folder, "weightpack" if MODE == "tiles" else None)
        for layer in self.model.modules():
            # Only the CPU platform gives embeddings this, to rearrange a head for its kernels.
            vars(layer).pop("process_weights_after_loading", None)
        self.engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), self.model
        )
        self.engine.init_transfer_engine(self.engine.parse_init_info({"place": str(self.place)}))
        self.publisher = Publisher(self.place)

    def state(self, step):
        return {name: stepped(tensor, step) for name, tensor in self.start.items()}

    def publish(self, state, **options):
        if RANK == 0:
            self.publisher.publish(state, **options)
        torch.distributed.barrier()

    def wait_for(self, key, is_there):
        deadline = time.monotonic() + 600
        while not is_there((versions := self.engine.versions())[key]):
            assert time.monotonic() < deadline, versions
            assert key == "error" or versions["error"] is None, versions
            time.sleep(0.05)

    def update(self, **info):
        self.engine.start_weight_update()
        self.engine.receive_weights(self.engine.parse_update_info(info))
        self.engine.finish_weight_update()

    def weights(self):
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}

    def addresses(self):
        return [(tiles_in(w).memory if tiles_in(w) else w).data_ptr() for w in self.model.parameters()]

    def check(self, version, state):
        assert self.engine.versions()["held"] == version
        (self.folder / "model.safetensors").unlink()
        save_file(state, self.folder / "model.safetensors")
        assert_same(self.weights(), dict(loaded(self.folder)[0].named_parameters()))


@contextmanager
def running(*arguments, **changes):
    run = Run(*arguments, **changes)
    try:
        yield run
    finally:
        run.engine.shutdown()


def follow(family, is_in_place=True, **changes):
    with running(family, family, **changes) as run:
        addresses = run.addresses()
        assert any(map(tiles_in, run.model.parameters())) == (MODE == "tiles")
        run.publish(run.state(1))
        run.update()
        run.check(1, run.state(1))
        assert run.engine.versions()["in_place"] == is_in_place
        before = run.weights()
        run.publish(run.state(2))
        run.publish(run.state(3))
        run.wait_for("ready", lambda ready: ready == 3)
        assert_same(run.weights(), before)
        with patch.object(run.model, "load_weights", wraps=run.model.load_weights) as load_weights:
            run.update(version=3)
            run.check(3, run.state(3))
            # Every value changes.
            run.publish(negated := {name: -tensor for name, tensor in run.state(4).items()})
            run.update()
            run.check(4, negated)
        assert load_weights.called != is_in_place
        assert run.addresses() == addresses


def merged_matrices():
    follow("Llama")


def biases_and_tied_weights():
    follow("Qwen2")


def experts():
    follow("Qwen3Moe", num_experts=4)


def transposed_matrices():
    follow("GPT2")


def weights_that_are_reordered_after_the_load():
    def reorder(_method, layer):
        layer.weight.data.copy_(layer.weight.flip(0))

    linear = "vllm.model_executor.layers.linear.UnquantizedLinearMethod"
    with patch(f"{linear}.process_weights_after_loading", reorder):
        follow("Phi3", is_in_place=False)


def spare_memory_in_pytorchs_cache():
    """The driver has room for new tiles only just after that cache has been emptied."""

    class Crowded:
        def __init__(self, placer):
            self.tile_with_room, self.join_tiles = placer.tile, placer.join_tiles

        def tile(self, *arguments):
            if not emptied.called:
                raise MemoryError("out of GPU memory")
            emptied.reset_mock()
            return self.tile_with_room(*arguments)

    with running("crowded", "Qwen2") as run, patch("torch.cuda.empty_cache") as emptied:
        for tiles in filter(None, map(tiles_in, run.model.parameters())):
            tiles._placer = Crowded(tiles._placer)
        for step in 1, 2:
            run.publish(run.state(step))
            run.update()
        assert run.engine.versions()["in_place"]
        run.check(2, run.state(2))


def bad_versions():
    with running("bad", "Llama") as run:
        with refused(WeightpackError, "nothing has been published"):
            run.update()
        run.publish(run.state(1))
        run.update()
        with run.engine._alone(interrupts=True):
            run.publish(run.state(2))
            for file in run.place.glob("data/0000000002-*") if RANK == 0 else ():
                file.write_bytes(file.read_bytes()[:-100])
            torch.distributed.barrier()
        run.wait_for("error", lambda error: "0000000002" in (error or ""))
        with refused(WeightpackError, "0000000002"):
            run.update()
        for edit, cause in [
            (lambda state: state.pop("model.layers.0.self_attn.k_proj.weight"), "qkv_proj.*not all of it"),
            (lambda state: state.pop("model.norm.weight"), "model.norm.weight.*not all of it"),
            (lambda state: state.update({"model.norm.weight": torch.ones(3).bfloat16()}), "do not fit"),
            (lambda state: state.update({"value_head.weight": torch.ones(3)}), "do not fit"),
        ]:
            edit(state := run.state(3))
            run.publish(state)
            with refused(WeightpackError, cause):
                run.update()
        run.check(1, run.state(1))
        run.publish(run.state(7))
        run.update()
        run.check(7, run.state(7))


def missing_expert():
    """It follows a reload, after which vLLM's layers have other loaders."""
    with running("missing", "Qwen3Moe", num_experts=4) as run:
        run.publish(run.state(1))
        run.update()
        del (state := run.state(2))["model.layers.0.mlp.experts.2.up_proj.weight"]
        run.publish(state)
        with refused(WeightpackError, "w13_weight.*not all of it"):
            run.update()
        run.check(1, run.state(1))


def one_worker_fails():
    with running("one", "Llama") as run:
        run.publish(run.state(1))
        run.update()
        with patch.object(run.engine._follower.log, "read", side_effect=OSError("no route")) as read:
            read.side_effect = read.side_effect if RANK else type(run.engine._follower.log)(run.place).read
            run.publish(run.state(2))
            with refused(Exception, "no route"):
                run.update(version=2)
        run.check(1, run.state(1))


def deep_sleep():
    with running("sleep", "Llama") as run:
        worker = SimpleNamespace(weight_transfer_engine=run.engine)
        run.publish(run.state(1))
        run.update()
        # Our part of each comes first or last, and vLLM's own needs a GPU.
        with refused(Exception, ""):
            Worker.sleep(worker, 2)
        assert Worker.weightpack_versions(worker)["held"] is None
        with refused(WeightpackError, "asleep"):
            run.update()
        run.engine._is_asleep = False
        for weight in run.model.parameters():
            weight.data.zero_()
        run.update()
        run.check(1, run.state(1))
        assert run.engine.versions()["in_place"]


def reset_weights() -> None:
    with running("reset", "Llama") as run:
        run.publish(run.state(1))
        run.update()
        worker = worker_of(run.model, run.engine.vllm_config)
        worker.weight_transfer_engine = run.engine
        Worker.reset_weights(worker)
        run.update()
        run.check(1, run.state(1))


def failure_in_the_pause() -> None:
    with running("pause", "Llama") as run:
        run.publish(run.state(1))
        run.update()
        run.publish(run.state(2))
        with patch.object(_Patch, "write", side_effect=[None, MemoryError("full")]), refused(MemoryError, ""):
            run.update()
        assert "partly old" in why_not_serving()
        run.update()
        run.check(2, run.state(2))
        assert not why_not_serving()


def layers_wrapped_for_lora() -> None:
    with running("lora", "Llama") as run:
        mlp = run.model.model.layers[0].mlp
        mlp.down_proj = RowParallelLinearWithLoRA(mlp.down_proj)
        run.publish(run.state(1))
        with patch.object(run.engine.vllm_config, "lora_config", LoRAConfig()):
            run.update()
        mlp.down_proj = mlp.down_proj.base_layer
        run.check(1, run.state(1))
        assert not run.engine.versions()["in_place"]


def lora_that_cannot_reload() -> None:
    with running("lora", "Llama") as run, patch.object(run.engine.vllm_config, "lora_config", LoRAConfig()):
        place = run.engine.parse_init_info({"place": str(run.place)})
        with refused(WeightpackError, "enable-lora"):
            run.engine.init_transfer_engine(place)


CASES = {
    "raw": [
        experts,
        merged_matrices,
        biases_and_tied_weights,
        transposed_matrices,
        weights_that_are_reordered_after_the_load,
        bad_versions,
        deep_sleep,
        missing_expert,
        failure_in_the_pause,
        *([lora_that_cannot_reload] if IS_OLDEST else [reset_weights, layers_wrapped_for_lora]),
    ],
    "sharded": [experts, merged_matrices, biases_and_tied_weights, one_worker_fails],
    "tiles": [experts, missing_expert, biases_and_tied_weights, spare_memory_in_pytorchs_cache],
}

if __name__ == "__main__":
    load_general_plugins()
    # A matrix then has several pieces.
    layout._MIN_BATCH_LEN, layout._BATCHES = 40_000, 8
    if MODE == "tiles":
        pretend_to_have_a_gpu()
    # These would rearrange the weights for kernels that PyPI's vLLM lacks.
    patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm").start()
    methods = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
    patch(f"{methods}.UnquantizedFusedMoEMethod.process_weights_after_loading").start()
    failures = failures_of(CASES[MODE], sys.argv[4:])
    (FOLDER / f"failures-{RANK}.json").write_text(json.dumps(failures))
