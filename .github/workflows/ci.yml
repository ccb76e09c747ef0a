name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.13.0" }
          - { python: "3.14", torch: "torch" }
    env:
      TORCH: ${{ matrix.torch }}
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  other-machines:
    runs-on: ${{ matrix.machine }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-24.04-arm, macos-latest, windows-latest]
    env:
      OMP_WAIT_POLICY: passive
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --editable ".[gguf,hf,onnx,parquet,speech,dev]"
      - run: python -m pytest --numprocesses 2 --dist worksteal
