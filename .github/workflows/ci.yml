name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # As root, because the network tests make namespaces. sudo would replace PATH.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
        env:
          TEST_REQUIRE_NETWORK: "1"
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
