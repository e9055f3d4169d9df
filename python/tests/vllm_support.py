"""Building and loading models on vLLM's CPU platform, where tiles run on the mock driver."""

import os
import traceback
from collections.abc import Callable, Iterable
from contextlib import contextmanager
from functools import partial
from unittest.mock import MagicMock, patch

os.environ["TRITON_INTERPRET"] = "1"

from vllm_version import IS_OLDEST  # isort: skip

import torch
import triton
import vllm.triton_utils
from torch.nn import functional
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu_worker import Worker

import mock_torch
from weightpack import WeightpackError
from weightpack._native import Placer

if IS_OLDEST:
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload as start_reload
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    def reload_weights(config, model, *arguments, **options):
        runner = MagicMock(model_config=config.model_config, load_config=config.load_config)
        runner.get_model.return_value = model
        GPUModelRunner.reload_weights(runner, *arguments, **options)
else:
    from vllm.model_executor.model_loader.reload import start_reload  # noqa: F401
    from vllm.model_executor.model_loader.reload.inplace import reload_weights


def failure_of(case: Callable[..., object], *arguments: object) -> str | None:
    """Runs the case, and gives its traceback if it fails."""
    try:
        case(*arguments)
    except BaseException:
        traceback.print_exc()
        return traceback.format_exc()
    return None


def failures_of(cases: Iterable[Callable[[], object]], names: list[str]) -> dict[str, str | None]:
    """Runs the cases that are named, or with no names all of them."""
    return {case.__name__: failure_of(case) for case in cases if not names or case.__name__ in names}


def pretend_to_have_a_gpu():
    mock_torch.install()
    # These small weights must go the way that large ones do.
    patch("weightpack._integrations.vllm.tiling._MAX_OPEN", 0).start()
    patch("weightpack._resident.rewritable.Placer", wraps=Placer, side_effect=lambda _: Placer(0)).start()
    with patch.multiple(vllm.triton_utils, triton=triton, tl=triton.language):
        from weightpack._integrations.vllm import experts  # noqa: F401

    def activation(self, kind, out, values):
        gate, up = values.chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    patch.multiple(TritonExperts, _supports_current_device=lambda: True, activation=activation).start()
    patch("weightpack._integrations.vllm.quantization.check_platform").start()
    # It would rearrange the small layers for kernels that PyPI's vLLM lacks.
    patch("vllm.model_executor.layers.linear.UnquantizedLinearMethod.process_weights_after_loading").start()


@contextmanager
def served(folder, *words, quantization="weightpack", rank=0):
    words = ["--model", str(folder), "--skip-tokenizer-init", *words]
    words += ["--quantization", quantization] if quantization else []
    words += ["--enforce-eager", "--max-model-len", "64"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    with patch("vllm.triton_utils.HAS_TRITON", True):
        config = EngineArgs.from_cli_args(arguments).create_engine_config()
    parallel = config.parallel_config
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(
            parallel.world_size, rank, f"file://{folder.parent}/meeting", rank, "gloo"
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        yield get_model_loader(config.load_config).load_model(config, config.model_config), config


def weights_as_loaded(folder, *words, **options):
    """The step after loading would rearrange raw weights for kernels."""
    step = "vllm.model_executor.model_loader.base_loader.process_weights_after_loading"
    with patch(step), served(folder, *words, **options) as (model, _):
        return dict(model.named_parameters())


def worker_of(model: torch.nn.Module, config: VllmConfig) -> MagicMock:
    """Enough of a worker for the methods of vLLM's class that reload and run the model."""
    worker = MagicMock(vllm_config=config)
    worker.model_runner.extensible_kv_cache = None
    worker.model_runner.get_model.return_value = model
    worker.model_runner.reload_weights = partial(reload_weights, config, model)
    return worker


def reload(model, config, folder):
    Worker.reload_weights(worker_of(model, config), weights_path=str(folder))


def why_not_serving() -> str:
    """The error with which a worker would refuse its next step, if any."""
    worker = MagicMock()
    worker.vllm_config.parallel_config.pipeline_parallel_size = 1
    worker.model_runner.execute_model.return_value = worker.model_runner.pool.return_value = None
    try:
        Worker.execute_model(worker, MagicMock(total_num_scheduled_tokens=0))
    except WeightpackError as error:
        return str(error)
    return ""


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=float(expected.abs().max()) / 50)


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def run_experts(layer, x, picks, scales):
    """This rank's part of the sum."""
    out = torch.empty_like(x)
    layer.quant_method.moe_kernel.fused_experts.apply(
        output=out,
        hidden_states=x,
        w1=layer.w13_weight,
        w2=layer.w2_weight,
        topk_weights=scales,
        topk_ids=picks,
        activation=layer.activation,
        expert_map=layer.expert_map,
        apply_router_weight_on_input=False,
    )
    return out
