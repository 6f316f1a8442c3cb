"""Lets `allure.attach` and `allure.step` in a rig test reach the record, from which the Allure results are made."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import allure_commons
import pytest

from pytest_rig.deploy.trial import Result
from pytest_rig.plugin.attempt import Attempt


class AllureCalls:
    def __init__(self, config: pytest.Config) -> None:
        self.attempt: Attempt | None = None
        allure_commons.plugin_manager.register(self)
        config.add_cleanup(lambda: allure_commons.plugin_manager.unregister(self))

    @allure_commons.hookimpl
    def attach_data(self, body: str | bytes, name: str | None, attachment_type: Any, extension: str | None) -> None:
        if self.attempt:
            suffix = getattr(attachment_type, "extension", None) or extension or "txt"
            self.attempt.record.attachments += self.attempt.evidence.attach(name or "attachment", body, "file", suffix)

    @allure_commons.hookimpl
    def attach_file(self, source: str, name: str | None, attachment_type: Any, extension: str | None) -> None:
        path = Path(source)
        self.attach_data(path.read_bytes(), name or path.name, attachment_type, extension or path.suffix)

    @allure_commons.hookimpl
    def start_step(self, title: str) -> None:
        if self.attempt:
            self.attempt.trial.add(Result(title))
