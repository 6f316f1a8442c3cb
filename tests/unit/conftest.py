"""Unit tests start no process and need no build, so that `make unit` takes seconds on any machine."""

import subprocess

import pytest


@pytest.fixture(autouse=True)
def _no_process_and_no_build(monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a unit test starts no process and needs no build; move it to tests/integration")

    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)


@pytest.fixture(scope="session")
def llama_bin():
    pytest.fail("a unit test needs no build; move it to tests/integration")
