"""What the terminal shows while a rig test runs."""

from __future__ import annotations

import sys

import pytest

from pytest_rig.plugin.attempt import Attempt


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def announce(self, text: str) -> None:
        """A line that stays, such as "restoring production"."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            with capture.global_and_fixture_disabled():
                print(f"\n{text}", file=sys.stderr, flush=True)

    def begin(self, attempt: Attempt, deadline: float | None) -> None:
        """A test starts."""

    def doing(self, text: str) -> None:
        """The test's phase. Called from any thread."""

    def clear(self) -> None:
        """pytest is about to write."""
