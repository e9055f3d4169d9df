#!/usr/bin/env bash
# Fails if weightpack-zstd's sizes or speeds have slipped beside libzstd, on x86-64 gnu or musl. It measures generated
# inputs, and also the public corpus if the outside test material is there.
# With --build-only it measures nothing. Any other arguments go to cargo.
# The bands are in crates/weightpack-zstd/bench/src/guard.rs.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "skipped: the bands are for Linux on x86-64"
    exit 0
fi

builds_only=false
[[ ${1:-} != --build-only ]] || { builds_only=true && shift; }
manifest=crates/weightpack-zstd/bench/Cargo.toml
bench=(--quiet --release --manifest-path "$manifest" "$@")
targets=(x86_64-unknown-linux-{gnu,musl})

# The benchmark is outside the workspace, so the workspace's checks do not reach it.
cargo fmt --check --manifest-path "$manifest"
scripts/cross-target.sh x86_64-unknown-linux-gnu clippy "${bench[@]}" -- -D warnings
for target in "${targets[@]}"; do
    scripts/cross-target.sh "$target" build "${bench[@]}"
done
! $builds_only || exit 0

for target in "${targets[@]}"; do
    echo "Ratios to libzstd on $target, with generated inputs"
    scripts/cross-target.sh "$target" run "${bench[@]}" -- guard
done

# As in the Rust tests, the variable is empty on a machine that is known to have no such material.
shared=${WEIGHTPACK_TEST_SHARED-../shared}
if [[ -z $shared || ! -d $shared/testdata/zstd ]]; then
    echo "skipped: the public corpus is not there"
    [[ -z $shared || ${CI:-} != true ]] || { echo "$0: CI needs $shared/testdata/zstd" >&2 && exit 1; }
    exit 0
fi
for target in "${targets[@]}"; do
    echo "Ratios to libzstd on $target, with the public corpus"
    scripts/cross-target.sh "$target" run "${bench[@]}" -- guard --corpus="$shared/testdata/zstd"
done
