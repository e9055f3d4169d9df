#!/usr/bin/env bash
# As RUSTC_WORKSPACE_WRAPPER, it has Clippy look at each of our crates once the compiler has built it. `cargo clippy`
# would first go through all the dependencies again. Lints come out as warnings, which Cargo repeats in later builds.
set -euo pipefail
"$@"
# Cargo also asks the compiler questions, and those have no outputs.
[[ " $* " == *" --out-dir "* ]] || exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
arguments=() previous=
for argument in "$@"; do
    case $previous:$argument in
    --out-dir:*) arguments+=("$scratch") ;;
    -C:incremental=*) arguments+=("incremental=$scratch") ;;
    *:--emit=*) arguments+=(--emit=metadata) ;;
    # Cargo would take the announcement of this output for the compiler's.
    *:--json=*) arguments+=("${argument/,artifacts/}") ;;
    *) arguments+=("$argument") ;;
    esac
    previous=$argument
done
clippy-driver "${arguments[@]}" --cap-lints warn
