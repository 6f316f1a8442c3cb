"""The pytest plugin. Without `--rig` it registers options, markers and fixture names, and imports nothing heavy."""

from __future__ import annotations

import os

import pytest

from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.plugin import hooks
from pytest_rig.plugin.fixtures import _rig_test, judge, llama_server, rig, rpc_workers, safety_floor

__all__ = ["_rig_test", "judge", "llama_server", "rig", "rpc_workers", "safety_floor"]

_MARKERS = (
    "smoke: a quick check; it selects tests and gates nothing",
    "launch(variant=, variants=, cell=, cell_if_defined=, fresh=, args=, ...): what a rig test runs on",
    "requires(*needs): skip a rig test unless the rig has these, such as 'workers', 'gpu' or 'baseline'",
    "each(name, cases): run a rig test once for each item of cases(rig_config), given as the argument `name`",
    "rehearsed(repeat=False): a release runs it on a stand-in while production is up; with repeat, on the launch too",
    "shares_boots: in a release, its one compare() collects from the boots that all such tests share",
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("rig", "validate llama.cpp builds on a rig").addoption
    add("--rig", metavar="NAME[,NAME]", default=os.environ.get("PYTEST_RIG"), help="rigs to run on (or PYTEST_RIG)")
    add("--rig-config", metavar="FILE", help="default: rigs.toml in the rootdir")
    add("--rig-out", metavar="DIR", help="this run's folder; default: a new one under rig-runs/")
    add("--rig-baseline", metavar="BUILD", help="a folder, image:NAME, release:TAG, pr:NUMBER or git:REF")
    add("--rig-candidate", metavar="BUILD", help="the same for the candidate")
    add("--rig-candidate-args", metavar="FLAGS", help="further flags for the candidate's server; write it with =")
    add("--rig-candidate-model", metavar="FILE", help="another model for the candidate")
    add("--rig-upgrade", action="store_true", help="give both sides production's launch, as `pytest-rig upgrade` does")
    add("--rig-gate", metavar="NAME", action="append", help="run this gate and every gate that it needs")
    add("--rig-seed", metavar="N", type=int, help="replay an earlier run's prompts")
    add("--rig-wait", metavar="DURATION", help="queue this long for a busy rig")
    add("--rig-strict", action="store_true", help="skipped gates and uncollected files fail the run")
    add("--rig-resume", metavar="RUN", help="keep the passes of an earlier run, where nothing has changed")
    add("--rig-deadline", metavar="DURATION", help="end in time to have given the rig back by then")
    add("--rig-soak", metavar="DURATION", help="how long gate_soak runs; default: until it has decided")
    add("--rig-manifest", metavar="FILE", help="write the selected tests and their launches to this JSON file")


def pytest_configure(config: pytest.Config) -> None:
    for marker, gate in STANDARD_GATES.items():
        config.addinivalue_line("markers", f"{marker}: rig gate: {gate.title}")
    for line in _MARKERS:
        config.addinivalue_line("markers", line)
    if config.option.rig and not config.option.help:
        from pytest_rig.plugin.activate import activate

        activate(config)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Refuses to run rig tests without `--rig`."""
    if not config.option.rig and any("_rig_test" in getattr(item, "fixturenames", ()) for item in items):
        from pytest_rig.plugin.settings import missing_rig

        raise missing_rig(config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """`-n auto` means one worker for each rig."""
    return len(set(config.option.rig.split(","))) if config.option.rig else None
