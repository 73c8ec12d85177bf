name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: packaging/build-wheels
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Train from a wheel, with no compiler on the PATH
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv venv
          venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
          venv/bin/pip install "$GITHUB_WORKSPACE"/dist/*-cp311-*.whl
          PATH="$PWD/venv/bin" zeroband run "$GITHUB_WORKSPACE/examples/ddp.py" --steps 60
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
