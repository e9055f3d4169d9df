#!/usr/bin/env bash
# Lints all Python, installs the package as a user would, and runs its tests. Arguments go to pytest.
# What it needs goes into .cache/. WEIGHTPACK_TEST_VLLM=1 also installs vLLM there, about 10 GB, and tests with it.
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

packages=(accelerate gguf jax maturin ml_dtypes mypy numpy onnx peft pytest pytest-timeout ruff safetensors scipy torch transformers)
main=$PWD/.cache/python
if [ "$(cat "$main/packages" 2>/dev/null)" != "${packages[*]}" ]; then
    rm -rf "$main"
    if command -v micromamba >/dev/null; then
        # This PyTorch is a tenth the size of PyPI's, which brings CUDA along.
        micromamba create -y -q -p "$main" -c conda-forge python=3.12 pip numpy 'pytorch=*=cpu_generic*'
    else
        python3 -m venv "$main"
    fi
    "$main/bin/python" -m pip install -q --no-compile "${packages[@]}"
    echo "${packages[*]}" >"$main/packages"
fi
[ "${1:-}" != --set-up-only ] || exit 0
export PATH=$main/bin:$PATH

ruff check .
ruff format --check .
mypy

rm -rf .cache/wheel
pip wheel -q --no-build-isolation --no-deps -C maturin.build-args='--profile dev' -w .cache/wheel .
pip install -q --force-reinstall .cache/wheel/*.whl

if [ "${WEIGHTPACK_TEST_VLLM:-}" = 1 ]; then
    # vLLM pins its own PyTorch, so it has an environment of its own.
    export WEIGHTPACK_VLLM_PYTHON=$PWD/.cache/vllm/bin/python
    [ -x "$WEIGHTPACK_VLLM_PYTHON" ] || python -m venv .cache/vllm
    "$WEIGHTPACK_VLLM_PYTHON" -m pip install -q --no-compile vllm
    "$WEIGHTPACK_VLLM_PYTHON" -m pip install -q --force-reinstall .cache/wheel/*.whl
fi
pytest -q "$@"
