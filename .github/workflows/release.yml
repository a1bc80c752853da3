# A tag such as v0.1.0 makes a draft release. Run by hand, it only builds the archives.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0

defaults:
  run:
    shell: bash

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  archive:
    strategy:
      fail-fast: false
      matrix:
        # An older Ubuntu, since the program needs a glibc as new as the one it was built with.
        os: [macos-15, ubuntu-22.04, ubuntu-22.04-arm, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install --profile minimal --no-self-update "$RUSTUP_TOOLCHAIN"
      - name: Build the archive, unpack it, and run its demo
        run: tests/outside/installs --archive
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/archives/
          if-no-files-found: error

  draft:
    if: github.event_name == 'push'
    needs: [checks, archive]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Check the sums, and that the tag is the program's version
        run: sha256sum --check "breakgate-${GITHUB_REF_NAME#v}"-*.sha256
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes breakgate-*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
