"""What earlier releases have written still opens whole. Each folder of tests/released is one's, and never changes."""

import json
import shutil
import sqlite3

import pytest
from support import REPOSITORY

from pytest_rig import read_record
from pytest_rig.record.history import open_history

RELEASED = REPOSITORY / "tests/released"
RUNS_IN_THE_HISTORY = {"91da2ea": 3, "15eacfb": 1}
"""Of each release's runs, only the last still has its folder."""

pytestmark = pytest.mark.parametrize("commit", RUNS_IN_THE_HISTORY)


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.fixture
def runs(project, commit):
    folder = shutil.copytree(RELEASED / commit / "runs", project.folder / "runs")
    database = sqlite3.connect(folder / "history.sqlite")
    database.executescript((RELEASED / commit / "history.sql").read_text())
    database.close()
    return folder


def test_its_run_opens_whole(project, runs):
    (run,) = (path for path in runs.iterdir() if path.is_dir())
    written = json.loads((run / "run.json").read_text())
    assert is_within(written, read_record(run).model_dump(mode="json"))

    assert project.cli("report", run).code == 0
    results = [path.read_text() for path in run.glob("allure-results/*-result.json")]
    names = [json.loads(result)["name"] for result in results]
    names = [name for name in names if not name.startswith("the_run")]  # which a run that is no pass gets besides
    assert len(names) == len(written["tests"])
    assert "(missing)" not in "".join(results)
    summary = (run / "summary.md").read_text()
    assert "planted" in summary
    if written["rigs"]["t"].get("release"):
        assert "the suite has no test of gate_b" in summary.replace("\\", "").replace("`", "")
        assert ("**Old faults**" in summary, "**Worse**" in summary) == (True, False)

    assert "no verdict changed" in project.cli("compare", run, run).output
    assert project.cli("prune", runs, "--keep=0").code == 0
    assert [path.name for path in runs.glob("[!.]*")] == ["history.sqlite"]


def test_its_history_opens_whole(runs, commit):
    with open_history(runs) as history:
        rates = [series for series in history.series() if series.key.metric == "prefill_rate"]
        assert ([len(series.points) for series in rates], history.notes) == ([RUNS_IN_THE_HISTORY[commit]], [])


def test_its_rigs_toml_still_runs(project, commit):
    shutil.copy(RELEASED / commit / "rigs.toml", project.folder)
    project.shipped_tests()
    project.env["PYTEST_ADDOPTS"] = "-p rig"
    assert project.cli("plan", "--rig=local,1xgpu,2xrtx,4xspark").code == 0
    assert project.run("-m", "gate_r", rig="local").code == 0
