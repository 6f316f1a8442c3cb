PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The tests start pytest hundreds of times, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup smoke unit test lint reference

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[local,dev]'
	touch $@

setup: $(VENV)/.installed
	$(BIN)/pytest-rig setup

smoke: setup
	$(BIN)/pytest rigtests -m smoke --rig=local

# The quick part of the tests: no process, no build.
unit: $(VENV)/.installed
	$(BIN)/pytest tests/unit

# One more than two cores, as many tests wait for a process.
test: setup
	$(BIN)/pytest tests -n 3 --dist worksteal

# Run this after a change to an option, a key, a cause, a gate or an export.
reference: $(VENV)/.installed
	$(BIN)/python docs/make_reference.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict pytest_rig
	$(BIN)/mypy --platform win32 --follow-imports=skip --cache-dir .mypy_cache/windows pytest_rig/agent/*.py pytest_rig/agent/windows/*.py
	$(BIN)/lint-imports
