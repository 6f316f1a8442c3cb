"""Fetches the builds that `--rig-baseline` and `--rig-candidate` name by release, pull request or git ref."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_rig.config.load import Config
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.tools.upgrade.options import fetched_builds

_Builds = dict[str, dict[str, str | None]]
"""By rig and variant."""


class _ForWorkers:
    """Hands the folders to xdist's workers. Were each to fetch for itself, `latest` could be another build for each."""

    def __init__(self, builds: _Builds) -> None:
        self._builds = builds

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rig_builds"] = self._builds


def rigs_with_builds(config: pytest.Config, loaded: Config) -> list[RigConfig]:
    """The rigs of `--rig`, with the command line's builds in place of their own. A mere collection fetches nothing."""
    given = {BASELINE: config.option.rig_baseline, CANDIDATE: config.option.rig_candidate}
    if config.option.collectonly:
        return loaded.select(config.option.rig, given)
    builds: _Builds | None = getattr(config, "workerinput", {}).get("rig_builds")
    if builds is None:
        builds = {rig.name: fetched_builds(rig, given) for rig in loaded.select(config.option.rig)}
        config.pluginmanager.register(_ForWorkers(builds))
    return [rig for name, folders in builds.items() for rig in loaded.select(name, folders)]
