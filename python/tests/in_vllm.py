"""Run by `test_vllm.py`, in vLLM's environment: builds models from command lines and records the results.

PyPI's vLLM has kernels only for GPUs, so this takes its CPU platform as far as the loaded model.
"""

import hashlib
import json
import sys
import traceback
from unittest import mock

import vllm_version  # noqa: F401  # isort: skip

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

import mock_hub


def load(folder, load_format, meeting):
    words = ["--model", folder, "--load-format", load_format, "--enforce-eager", "--max-model-len", "64"]
    words += ["--skip-tokenizer-init"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    # The CPU platform asks for a Triton that only running the model would use.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        config = EngineArgs.from_cli_args(arguments).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{meeting}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        loader.download_model(config.model_config)
        # The step after loading repacks weights for kernels, and would hide them.
        with mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"):
            model = loader.load_model(config, config.model_config)
    weights = dict(model.named_parameters())
    # These are kept in a plain dictionary, and so are not among the model's parameters.
    for task, pooler in getattr(getattr(model, "pooler", None), "poolers_by_task", {}).items():
        weights |= dict(pooler.named_parameters(f"pooler.{task}"))
    hashes = {
        name: hashlib.sha256(weight.detach().view(torch.uint8).numpy()).hexdigest()
        for name, weight in weights.items()
    }
    return {"loader": type(loader).__name__, "dtype": str(config.model_config.dtype), "hashes": hashes}


if __name__ == "__main__":
    output, load_format, *models = sys.argv[1:]
    load_general_plugins()
    results = []
    with mock_hub.serving() as hub:
        for model in models:
            if model.startswith("hub/"):
                hub.publish(model, model.replace("hub/", "packed/"))
            try:
                results.append(load(model, load_format, output + ".meeting"))
            except Exception as error:
                traceback.print_exc()
                results.append({"error": f"{type(error).__name__}: {error}"})
    with open(output, "w") as file:
        json.dump(results, file)
