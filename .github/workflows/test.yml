name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Pinned, since each release of clippy brings new lints.
      RUSTUP_TOOLCHAIN: "1.95.0"
    steps:
      - uses: actions/checkout@v5
      # With it, the tests get a PyTorch without CUDA, and an S3 server.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what needs root, and Rust
        run: |
          sudo apt-get -qq update
          sudo apt-get -qq install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # With CI=true, the tests that read ../shared fail without it. Here they say that they were skipped.
      - run: env -u CI scripts/test
