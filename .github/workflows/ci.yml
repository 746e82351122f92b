# Tests the CPU back end, and builds and tries the wheels. It publishes nothing.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update -qq && sudo apt-get install -qq libgtest-dev python3-dev python3-venv
      - run: make lint
      # Under CI=true, a test whose outside data is missing would fail rather than skip.
      - run: env -u CI make test

  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: make wheel PYTHON=python3.11
      - run: make wheel-test PYTHON=python3.11
      - run: make wheel-test PYTHON=python3.13
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/wheel/*.whl
