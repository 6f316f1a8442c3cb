# A few slow tests have many cases, and test.yml runs only a sample of them. This runs them all.
name: All cases

on:
  schedule:
    - cron: "43 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - uses: mamba-org/setup-micromamba@v2

      # As root, for the tests that make network namespaces. The built-in binaries use every instruction of the CPU
      # that built them, so they are not cached between runners.
      - run: sudo env "PATH=$PATH" .ci/install-hosts
      - run: sudo env "PATH=$PATH" ALL_CASES=1 make test
