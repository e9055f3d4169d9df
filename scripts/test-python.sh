#!/usr/bin/env bash
# Lints all Python, installs the package from a wheel, and runs its tests. Arguments go to pytest.
# What it needs goes into .cache/. WEIGHTPACK_TEST_VLLM=1 also installs vLLM there, about 10 GB, and tests with it.
# WEIGHTPACK_TEST_VLLM=0.26.0 takes the oldest version that we serve.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
export PIP_ROOT_USER_ACTION=ignore
# The packages are installed uncompiled, and many tests start an interpreter of their own.
unset PYTHONDONTWRITEBYTECODE

packages=(accelerate diffusers gguf jax lightning maturin ml_dtypes mypy numpy onnx onnxruntime peft pytest pytest-timeout ruff safetensors scipy sentence-transformers torch transformers wheel)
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
# Azure's emulator. The tests that use it are skipped without it, or fail with CI=true.
if [ ! -x "$cache/node/node_modules/.bin/azurite-blob" ] && need npm nodejs npm; then
    mkdir -p "$cache/node"
    (cd "$cache/node" && echo '{}' >package.json && npm install --silent --no-audit --no-fund azurite@3) || true
fi
[ "${1:-}" != --set-up-only ] || exit 0
export PATH=$main/bin:$PATH

cargo build --quiet --locked --workspace --all-features --all-targets
wheel_around "${CARGO_TARGET_DIR:-target}/debug/libweightpack_native.so" .cache/wheel
pip install -q --force-reinstall .cache/wheel/*.whl

if [ -n "${WEIGHTPACK_TEST_VLLM:-}" ]; then
    requirement=vllm
    [ "$WEIGHTPACK_TEST_VLLM" = 1 ] || requirement=vllm==$WEIGHTPACK_TEST_VLLM
    # vLLM pins its own PyTorch, so it has an environment of its own.
    export WEIGHTPACK_VLLM_PYTHON=$PWD/.cache/vllm-$WEIGHTPACK_TEST_VLLM/bin/python
    [ -x "$WEIGHTPACK_VLLM_PYTHON" ] || python -m venv ".cache/vllm-$WEIGHTPACK_TEST_VLLM"
    "$WEIGHTPACK_VLLM_PYTHON" -m pip install -q --no-compile "$requirement"
    "$WEIGHTPACK_VLLM_PYTHON" -m pip install -q --force-reinstall .cache/wheel/*.whl
fi

# PyTorch's idle threads would spin, on cores that other tests need.
export OMP_WAIT_POLICY=PASSIVE
# These do their work in other processes, so in a whole run they can go beside the rest at no cost.
apart=()
(($# > 0)) || apart=(python/tests/test_mock_gpu.py python/tests/test_enable.py)

beside() {
    local status=0
    ((${#apart[@]} == 0)) || pytest -q --durations=5 "${apart[@]}" || status=$?
    ruff check . && ruff format --check . && mypy && return $status
}

beside >.cache/python-beside.log 2>&1 &
job=$! status=0
pytest -q --durations=20 "${apart[@]/#/--ignore=}" "$@" || status=$?
wait $job || status=$?
cat .cache/python-beside.log
exit $status
