name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  # Advisories come whether or not the code changes.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The outside tests want Debian's packages, and make network namespaces.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          git config --global --add safe.directory "$PWD"
          apt-get update -qq && apt-get install -y -qq python3-venv
          rustup component add clippy rustfmt
      - run: .ci/run

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal --no-self-update ${{ env.RUSTUP_TOOLCHAIN }}
      - run: cargo test --locked --workspace

  # .ci/run leaves out the install from a git URL, which builds everything again.
  installs:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal --no-self-update ${{ env.RUSTUP_TOOLCHAIN }}
      - run: tests/outside/installs --debug

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install --profile minimal --no-self-update ${{ env.RUSTUP_TOOLCHAIN }}
      - run: .ci/tools
      - run: target/outside/checkers/bin/cargo-deny --locked check --config .ci/deny.toml advisories
