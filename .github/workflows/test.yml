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
      # Other projects' Zstandard and HCT files are not in the repository, so the tests of those files are skipped.
      WEIGHTPACK_TEST_SHARED: ""
    steps:
      - uses: actions/checkout@v5
      # With it, the tests get a PyTorch without CUDA, and an S3 server.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Set up what needs root, and Rust
        run: |
          sudo apt-get -qq update
          sudo apt-get -qq install -y musl-tools
          # The test of a full disk mounts a small file system in a user namespace.
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: scripts/test
