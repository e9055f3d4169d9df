# Builds and tries the files of a release. A tag also makes a draft release of them; nothing goes to a registry.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  # Each is built where it can also run.
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: macos-15-intel, target: x86_64-apple-darwin }
          - { os: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.os }}
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ contains(matrix.target, 'windows') && '.exe' || '' }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the build tools
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
          pip install -r scripts/requirements-release.txt
          python scripts/release_files.py licences "$TARGET" >LICENSE-THIRD-PARTY
      # Not musl, since a static program cannot open the CUDA driver.
      - name: Build for glibc 2.17
        if: runner.os == 'Linux'
        run: |
          cargo zigbuild --release --locked -p weightpack-cli --target "$TARGET.2.17"
          maturin build --release --locked --target "$TARGET" -o dist --zig --compatibility manylinux2014
      - name: Build
        if: runner.os != 'Linux'
        run: |
          cargo build --release --locked -p weightpack-cli --target "$TARGET"
          maturin build --release --locked --target "$TARGET" -o dist
      - name: Try the command, and pack it
        run: |
          program=$PWD/target/$TARGET/release/weightpack$SUFFIX
          python scripts/main_job.py "$program"
          python scripts/release_files.py archive "$TARGET" "$program" dist
      - name: Try the wheel
        run: |
          pip install "$(echo dist/*.whl)[numpy]"
          python scripts/main_job.py --load weightpack
      - uses: actions/upload-artifact@v5
        with:
          name: part-${{ matrix.target }}
          path: dist

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the build tools
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
          pip install -r scripts/requirements-release.txt
      - run: maturin sdist -o dist
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test -f "dist/weightpack-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Try the ways to install from source
        run: scripts/test-install cargo-git crates sdist pip-git oldest-rust
        env:
          CARGO_PROFILE_RELEASE_OPT_LEVEL: "0"
          CARGO_PROFILE_RELEASE_CODEGEN_UNITS: "256"
      - uses: actions/upload-artifact@v5
        with:
          name: part-source
          path: dist

  gather:
    needs: [build, source]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: part-*
          merge-multiple: true
      - run: sha256sum weightpack-* >SHA256SUMS
      - uses: actions/upload-artifact@v5
        with:
          name: release
          path: .
      - name: Make a draft release
        if: github.ref_type == 'tag'
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes weightpack-* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
