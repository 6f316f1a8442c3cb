"""Lets `allure.attach` and `allure.step` in a rig test reach the record, from which the Allure results are made."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import allure_commons
import attr
import pytest

from pytest_rig.agent.secrets import Secrets
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.judge.results import Result
from pytest_rig.plugin.running import RunningTest
from pytest_rig.plugin.settings import path_option
from pytest_rig.report.digest import first_line


class AllureCalls:
    """A plugin of Allure's own library, which calls the methods below."""

    def __init__(self, config: pytest.Config) -> None:
        self.running: RunningTest | None = None
        self.secrets: list[Secrets] = []
        self._their_folder = path_option(config, config.getoption("allure_report_dir", None))
        self._open: dict[str, Result] = {}
        allure_commons.plugin_manager.register(self)
        config.add_cleanup(lambda: allure_commons.plugin_manager.unregister(self))

    @allure_commons.hookimpl
    def attach_data(self, body: str | bytes, name: str | None, attachment_type: Any, extension: str | None) -> None:
        if self.running:
            suffix = getattr(attachment_type, "extension", None) or extension or "txt"
            self.running.record.attachments += self.running.evidence.attach(name or "attachment", body, "file", suffix)

    @allure_commons.hookimpl
    def attach_file(self, source: str, name: str | None, attachment_type: Any, extension: str | None) -> None:
        if self.running:
            path = Path(source)
            suffix = "txt" if path.suffix == ".log" else path.suffix
            self.attach_data(path.read_bytes(), name or path.name, attachment_type, extension or suffix)

    @allure_commons.hookimpl
    def add_description(self, test_description: str) -> None:
        if self.running:
            self.running.record.description = test_description

    @allure_commons.hookimpl
    def start_step(self, uuid: str, title: str) -> None:
        if self.running:
            self._open[uuid] = Result(title)
            self.running.test.add(self._open[uuid])

    @allure_commons.hookimpl
    def stop_step(self, uuid: str, exc_val: BaseException | None) -> None:
        """Gives a step that an exception has left a finding, so that it does not read as passed."""
        step = self._open.pop(uuid, None)
        if step is None or exc_val is None:
            return
        if isinstance(exc_val, RigFault):
            step.findings += exc_val.findings
        else:
            cause = Cause.ASSERTION if isinstance(exc_val, AssertionError | pytest.fail.Exception) else None
            step.find(cause, f"{type(exc_val).__name__}: {first_line(str(exc_val))}", None)

    # What allure-pytest writes by itself, under --alluredir

    def _hide_in(self, value: Any) -> Any:
        """Masks every secret in one of Allure's objects, in place. The fields that link objects are left alone."""
        if attr.has(type(value)):
            for name in attr.fields_dict(type(value)).keys() - {"uuid", "children", "source", "status", "stage"}:
                setattr(value, name, self._hide_in(getattr(value, name)))
        elif isinstance(value, list):
            return list(map(self._hide_in, value))
        elif isinstance(value, str):
            for secrets in self.secrets:
                value = secrets.hide_in(value)
        return value

    @allure_commons.hookimpl(tryfirst=True)
    def report_result(self, result: Any) -> None:
        self._hide_in(result)

    @allure_commons.hookimpl(tryfirst=True)
    def report_container(self, container: Any) -> None:
        self._hide_in(container)

    @allure_commons.hookimpl(wrapper=True)
    def report_attached_data(self, file_name: str) -> Generator[None, object, object]:
        """Masks the secrets in an attachment that allure-pytest has just written."""
        outcome = yield
        if self._their_folder and (path := Path(self._their_folder, file_name)).is_file():
            data = path.read_bytes()
            for secrets in self.secrets:
                data = secrets.hide_bytes(data)
            path.write_bytes(data)
        return outcome

    report_attached_file = report_attached_data
