"""How `setup` shows its progress."""

import io
import sys

import pytest

from pytest_rig.provision.progress import progress


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(terminal, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Work") as report:
        for done in range(1, 201):
            report(done, 200)
    assert ("\x1b[" in stderr.getvalue()) is terminal
    assert "100%" in stderr.getvalue()
    assert stderr.getvalue().count("\n") == (1 if terminal else 11)
