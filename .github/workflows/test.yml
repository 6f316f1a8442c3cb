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
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - uses: mamba-org/setup-micromamba@v2

      - run: make lint

      # As root, for the tests that make network namespaces. The built-in binaries use every instruction of the CPU
      # that built them, so they are not cached between runners.
      - run: sudo env "PATH=$PATH" .ci/install-hosts
      - run: sudo env "PATH=$PATH" make test
