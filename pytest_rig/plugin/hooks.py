"""The hooks that a conftest.py or a plugin may implement."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_rig.plan.launch import Launch
    from pytest_rig.record.model import RunRecord, TestRecord
    from pytest_rig.runtime.server import Server


def pytest_rig_before_boot(launch: Launch) -> None:
    """The rig is locked. Nothing of ours runs on it, but for the other side of a speed comparison.

    If this raises, so does the test, and nothing boots.
    """


def pytest_rig_booted(server: Server) -> None:
    """A new server is ready. It is not called when one is reused, nor when a tool takes the server's place."""


def pytest_rig_stopped(launch: Launch) -> None:
    """Its processes are gone. It is called once for each boot, whether or not that succeeded."""


def pytest_rig_test_judged(test: TestRecord) -> None:
    """A test has its verdict, and `test` is a copy of its entry in the record."""


def pytest_rig_run_finished(record: RunRecord, folder: Path) -> None:
    """Every rig has been given back, and the record and the reports are in `folder`."""
