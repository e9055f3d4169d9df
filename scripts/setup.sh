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
