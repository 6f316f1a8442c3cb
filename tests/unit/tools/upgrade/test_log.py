"""The list of upgrades, and which targets it makes a nightly run leave alone."""

import pytest

from pytest_rig.cli import main
from pytest_rig.record.model import RigRecord, RunRecord
from pytest_rig.tools.upgrade import log


def entry(**fields):
    return log.Entry(**{"rig": "t", "old": "b1", "new": "b2", "key": "release:b2", "run": "/gone", **fields})


@pytest.mark.parametrize(
    ("fields", "is_refused"),
    [
        ({"verdict": "do-not-deploy"}, True),
        ({"verdict": "deploy", "outcome": "went back"}, True),
        ({"outcome": "rolled back"}, True),
        ({"verdict": "deploy", "outcome": "switched"}, False),
        ({"verdict": "not-shown"}, False),
        ({"verdict": "do-not-deploy", "rig": "other"}, False),
        ({"verdict": "do-not-deploy", "key": "release:b3"}, False),
    ],
)
def test_what_stands_refused(tmp_path, fields, is_refused):
    log.append(tmp_path, entry(**fields))
    assert bool(log.refusal_of(tmp_path / "rig-runs", "t", "release:b2")) == is_refused


@pytest.mark.parametrize("after_accept", ["deploy", "not-shown"])
def test_accepting_the_findings_lifts_a_refusal(tmp_path, after_accept):
    log.append(tmp_path, entry(verdict="do-not-deploy", run=str(tmp_path)))
    (tmp_path / "run.json").write_text(RunRecord(rigs={"t": RigRecord(release=after_accept)}).model_dump_json())
    assert log.refusal_of(tmp_path / "rig-runs", "t", "release:b2") is None


def test_history_lists_a_test_and_its_switch_as_one_row_and_passes_over_half_a_line(tmp_path, capsys):
    log.append(tmp_path, entry(verdict="deploy"))
    with (tmp_path / "rig-runs" / log.LOG).open("a") as file:
        file.write('\n{"rig": "t", "ol')
    log.append(tmp_path, entry(verdict="deploy", outcome="switched"))
    assert main(["history", str(tmp_path / "rig-runs")]) == 0
    rows = [line.split()[2:] for line in capsys.readouterr().out.splitlines() if "b1" in line]
    assert rows == [["t", "b1", "b2", "deploy", "switched", "gone"]]
