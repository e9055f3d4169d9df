# Sourced by the other scripts. Installs into .cache/ whatever they need and the machine lacks.
# shellcheck shell=bash
cache=$PWD/.cache
export PATH=$cache/venv/bin:$PATH:$cache/tools/bin PIP_DISABLE_PIP_VERSION_CHECK=1

# need PROGRAM CONDA-PACKAGE DEBIAN-PACKAGE: returns 1 if the program cannot be had.
need() {
    command -v "$1" >/dev/null && return
    if [[ -n $2 ]] && command -v micromamba >/dev/null; then
        local verb=create
        [[ ! -d $cache/tools/conda-meta ]] || verb=install
        micromamba $verb -y -q -p "$cache/tools" -c conda-forge "$2" >&2
    elif [[ -n $3 ]] && ((EUID == 0)) && command -v apt-get >/dev/null; then
        apt-get -qq update >&2 && DEBIAN_FRONTEND=noninteractive apt-get -qq install -y "$3" >&2
    fi
    command -v "$1" >/dev/null || { echo "$1 is missing, and could not be installed" >&2 && return 1; }
}

# python_packages PIP-ARGUMENT...
python_packages() {
    need python3 python python3-venv
    [[ -x $cache/venv/bin/pip ]] || python3 -m venv "$cache/venv"
    "$cache/venv/bin/pip" install -q --no-compile "$@"
}

# wheel_around LIBRARY FOLDER: makes a wheel in FOLDER of a module that is built already. It needs maturin and wheel.
# Maturin's own build has other features than the workspace's, and would compile half of it again.
wheel_around() {
    rm -rf "$2"
    mkdir -p "$2/content"
    cp -r python/weightpack "$2/content"
    find "$2" -name __pycache__ -prune -exec rm -r {} +
    strip -o "$2/content/weightpack/_native.abi3.so" "$1"
    maturin pep517 write-dist-info --quiet --metadata-directory "$2/content" >/dev/null
    python -m wheel pack -d "$2" "$2/content" >/dev/null
}

# pack_real_models COMMAND FOLDER: fetches the models whose resident outputs are compared with their raw ones.
pack_real_models() {
    mkdir -p "$2"
    for model in HuggingFaceTB/SmolLM2-135M-Instruct google-t5/t5-small timm/resnet18.a1_in1k; do
        local raw=$cache/raw/${model#*/}
        [[ ! -d $2/${model#*/} ]] || continue
        python -c 'import sys, huggingface_hub as hub
hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*config.json", "model.safetensors"])' \
            "$model" "$raw"
        rm -rf "$raw/.cache"
        "$1" compress --quiet "$raw" -o "$2/${model#*/}"
    done
}
