import os
import time

import pytest

from pytest_rig.cli import main
from pytest_rig.record.folder import new_folder
from pytest_rig.record.history import open_history
from pytest_rig.record.model import RunRecord

DAY = 86400


def make_run(folder, days_ago, verdict="pass"):
    (folder / "logs/t").mkdir(parents=True)
    started = time.time() - days_ago * DAY
    files = {
        "run.json": RunRecord(verdict=verdict, started=started, rigs={"t": {}}).model_dump_json(),
        "logs/t/telemetry.jsonl": "",
    }
    for name, text in (files | {"summary.md": "# Verdict"}).items():
        (folder / name).write_text(text)
        os.utime(folder / name, (started, started))
    return folder


@pytest.fixture
def runs(tmp_path):
    """Their names sort against their ages."""
    for name, days_ago in (("a", 0), ("b", 2), ("c", 4), ("d", 6)):
        make_run(tmp_path / name, days_ago)
    return tmp_path


def prune(folder, *options):
    return main(["prune", str(folder), *options])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--keep=2"], "ab"),
        (["--keep=0"], ""),
        (["--keep=9"], "abcd"),
        (["--older-than=5d"], "abc"),
        (["--keep=1", "--older-than=3d"], "ab"),
        (["--keep=3", "--older-than=1d"], "abc"),
        (["--keep=0", "--dry-run"], "abcd"),
    ],
)
def test_a_run_goes_only_if_no_option_spares_it(runs, options, left):
    assert prune(runs, *options) == 0
    assert names(runs) == list(left)
    assert all(names(runs / name) == ["logs", "run.json", "summary.md"] for name in left)


def test_records_can_stay_for_the_history(runs, capsys):
    for _ in range(2):
        assert prune(runs, "--keep=3", "--keep-records") == 0
    assert names(runs / "d") == ["run.json"]
    assert capsys.readouterr().out.splitlines()[1:] == ["1 of 4 runs pruned", "0 of 4 runs pruned"]


def test_the_history_keeps_a_pruned_run_that_it_had_not_seen(tmp_path):
    folder = make_run(tmp_path / "rig-runs/old", 9)
    launch = {"variant": "candidate", "key": "k", "shape": "s"}
    test = {"id": "test_it", "rig": "t", "verdict": "pass", "boots": [1], "launches": [launch]}
    test["metrics"] = {"decode_rate": {"value": 47.0, "unit": "t/s"}}
    record = RunRecord(verdict="pass", rigs={"t": {"launches": [launch]}}, tests=[test])
    (folder / "run.json").write_text(record.model_dump_json())
    assert prune(folder.parent, "--keep=0") == 0
    assert not folder.exists()
    with open_history(folder.parent) as history:
        assert [series.values for series in history.series()] == [[47.0]]


def test_nothing_goes_that_no_run_wrote(tmp_path, capsys):
    runs, elsewhere = tmp_path / "runs", make_run(tmp_path / "elsewhere", 9)
    (make_run(runs / "annotated", 9) / "notes.txt").write_text("mine")
    (runs / "annotated/charts").symlink_to(elsewhere)
    (runs / "link").symlink_to(elsewhere)
    (make_run(runs / "foreign", 9) / "run.json").write_text('{"another": "tool"}')
    (runs / "plain/logs").mkdir(parents=True)
    (runs / "allure-history.jsonl").touch()
    assert prune(runs, "--keep=0") == 0
    assert names(runs) == ["allure-history.jsonl", "annotated", "foreign", "link", "plain"]
    assert (names(runs / "annotated"), names(runs / "plain")) == (["notes.txt"], ["logs"])
    assert names(elsewhere) == names(runs / "foreign") == ["logs", "run.json", "summary.md"]
    assert "files that no run wrote are still there" in capsys.readouterr().out


def test_runs_that_were_moved_aside_go_with_their_folder(tmp_path):
    with new_folder(tmp_path, make_run(tmp_path / "out", 3), ["t"]) as folder:
        make_run(folder, 2)
    assert prune(tmp_path, "--keep=0") == 0
    assert names(tmp_path) == []


def test_a_run_that_may_be_going_is_spared(tmp_path):
    make_run(tmp_path / "killed", 3, "interrupted")
    make_run(tmp_path / "queueing", 0.5, "interrupted")
    (make_run(tmp_path / "in-a-long-test", 3, "interrupted") / "logs/t/telemetry.jsonl").touch()
    assert prune(tmp_path, "--keep=0") == 0
    assert names(tmp_path) == ["in-a-long-test", "queueing"]


def test_bad_input_removes_nothing(runs, capsys):
    assert prune(runs) == 2
    assert prune(runs / "missing", "--keep=1") == 2
    for option in ("--keep=-1", "--older-than=3"):
        with pytest.raises(SystemExit):
            prune(runs, option)
    said = capsys.readouterr().err
    assert all(text in said for text in ("say what to keep", "No such file", "0 or more", "has no unit"))
    assert names(runs) == list("abcd")


def test_our_gitignore_goes_with_the_last_file_of_its_run(tmp_path):
    for name in ("plain", "annotated", "edited"):
        with new_folder(tmp_path, tmp_path / name, ["t"]) as folder:
            make_run(folder, 3)
    (tmp_path / "annotated/notes.txt").write_text("mine")
    (tmp_path / "edited/.gitignore").write_text("logs/")
    assert prune(tmp_path, "--keep=0") == 0
    assert names(tmp_path) == ["annotated", "edited"]
    assert (names(tmp_path / "annotated"), names(tmp_path / "edited")) == ([".gitignore", "notes.txt"], [".gitignore"])
