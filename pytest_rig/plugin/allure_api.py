"""Lets `allure.attach` and `allure.step` in a rig test reach the record, from which the Allure results are made."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import allure_commons
import pytest

from pytest_rig.deploy.trial import Result
from pytest_rig.outcomes import Cause, RigFault
from pytest_rig.plugin.attempt import Attempt
from pytest_rig.report.digest import first_line


class AllureCalls:
    def __init__(self, config: pytest.Config) -> None:
        self.attempt: Attempt | None = None
        self._open: dict[str, Result] = {}
        allure_commons.plugin_manager.register(self)
        config.add_cleanup(lambda: allure_commons.plugin_manager.unregister(self))

    @allure_commons.hookimpl
    def attach_data(self, body: str | bytes, name: str | None, attachment_type: Any, extension: str | None) -> None:
        if self.attempt:
            suffix = getattr(attachment_type, "extension", None) or extension or "txt"
            self.attempt.record.attachments += self.attempt.evidence.attach(name or "attachment", body, "file", suffix)

    @allure_commons.hookimpl
    def attach_file(self, source: str, name: str | None, attachment_type: Any, extension: str | None) -> None:
        if self.attempt:
            path = Path(source)
            suffix = "txt" if path.suffix == ".log" else path.suffix
            self.attach_data(path.read_bytes(), name or path.name, attachment_type, extension or suffix)

    @allure_commons.hookimpl
    def add_description(self, test_description: str) -> None:
        if self.attempt:
            self.attempt.record.description = test_description

    @allure_commons.hookimpl
    def start_step(self, uuid: str, title: str) -> None:
        if self.attempt:
            self._open[uuid] = Result(title)
            self.attempt.trial.add(self._open[uuid])

    @allure_commons.hookimpl
    def stop_step(self, uuid: str, exc_val: BaseException | None) -> None:
        """A step that an exception left must not read as passed."""
        step = self._open.pop(uuid, None)
        if step is None or exc_val is None:
            return
        if isinstance(exc_val, RigFault):
            step.findings += exc_val.findings
        else:
            cause = Cause.ASSERTION if isinstance(exc_val, AssertionError | pytest.fail.Exception) else None
            step.find(cause, f"{type(exc_val).__name__}: {first_line(str(exc_val))}", None)
