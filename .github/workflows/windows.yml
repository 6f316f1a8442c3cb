name: The agent on Windows

on:
  workflow_dispatch:
  pull_request:
    paths: ["pytest_rig/agent/**", "pytest_rig/hosts/bundle.py", "tests/integration/agent/test_contract.py"]

permissions:
  contents: read

jobs:
  contract:
    runs-on: windows-2025
    timeout-minutes: 20
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}

      # The plugin runs on Linux only, so it is not installed: these tests send the agent to a Python of their own.
      - run: python -m pip install pytest
      - run: python -m pytest --noconftest -o addopts= tests/integration/agent/test_contract.py
