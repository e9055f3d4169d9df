#!/usr/bin/env bash
# Fails if weightpack-zstd's sizes or speeds have slipped beside libzstd, on x86-64 gnu or musl.
# With --build-only it measures nothing. Any other arguments go to cargo.
# The bands are in crates/weightpack-zstd/bench/src/guard.rs.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -d ../shared/testdata/zstd ]]; then
    if [[ ${CI:-} == true ]]; then
        echo "$0: ../shared/testdata/zstd is missing" >&2
        exit 1
    fi
    echo "skipped: ../shared is absent"
    exit 0
fi
if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "skipped: the bands are for Linux on x86-64"
    exit 0
fi

builds_only=false
[[ ${1:-} != --build-only ]] || { builds_only=true && shift; }
manifest=crates/weightpack-zstd/bench/Cargo.toml
bench=(--quiet --release --manifest-path "$manifest" "$@")
# The benchmark is outside the workspace, so the workspace's checks do not reach it.
cargo fmt --check --manifest-path "$manifest"
scripts/cross-target.sh x86_64-unknown-linux-gnu clippy "${bench[@]}" -- -D warnings
for target in x86_64-unknown-linux-{gnu,musl}; do
    scripts/cross-target.sh "$target" build "${bench[@]}"
    ! $builds_only || continue
    echo "Ratios to libzstd on $target"
    scripts/cross-target.sh "$target" run "${bench[@]}" -- guard
done
