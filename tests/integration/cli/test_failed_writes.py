"""A full disk or a closed pipe ends any command with a clear error, and leaves no half-written file."""

import contextlib
import os
import subprocess
import sys

import pytest
from sample_history import cli, noisy
from sample_runs import RATIO, entry, make_run, table

from pytest_rig.core.runs_folder import make_output_folder
from pytest_rig.record.model import Step
from pytest_rig.report import write_reports


def run_cli(*args, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    argv = [sys.executable, "-m", "pytest_rig.cli", *map(str, args)]
    return subprocess.run(argv, env=env, text=True, **{"stderr": subprocess.PIPE} | options)


def fill(disk, spare=0):
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(4 << 20))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - spare)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# The first prints more than Python buffers. The output of the second is written only as it exits.
@pytest.mark.parametrize("args", [["schema"], ["setup", "--help"]], ids=" ".join)
def test_output_to_a_full_disk(args):
    with open("/dev/full", "w") as full:
        done = run_cli(*args, stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert done.stderr.startswith("pytest-rig: the output cannot be written: No space left on device")


def test_errors_to_a_full_disk_keep_their_status():
    with open("/dev/full", "w") as full:
        assert run_cli("setup", "--ref=main", stdout=full, stderr=full).returncode == 2


def test_output_to_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = run_cli("setup", "--help", stdout=pipe)
    assert (done.returncode, len(done.stderr.splitlines())) == (141, 1)
    assert "has closed the pipe" in done.stderr


def test_a_plot_that_does_not_fit_leaves_the_earlier_one(small_disk, tmp_path, capsys):
    (tmp_path / "runs").mkdir()
    noisy(tmp_path / "runs", [100] * 3)
    disk = small_disk("1m")
    (disk / "trend.png").write_text("the earlier plot")
    fill(disk, spare=4096)
    before = files_in(disk)
    code, said = cli(capsys, "history", tmp_path / "runs", f"--plot={disk / 'trend.png'}")
    assert (code, "trend.png cannot be written: No space left" in said) == (2, True)
    assert files_in(disk) == before


def test_a_chart_that_does_not_fit_is_not_left_in_part(small_disk, capsys):
    disk = small_disk("1m")
    make_run(disk, entry("test_a", steps=[Step(title="s", attachments=[table(disk, "ratios", [RATIO])])]))
    fill(disk, spare=4096)
    before = files_in(disk)
    code, said = cli(capsys, "report", disk)
    assert (code, "ratios.png cannot be written: No space left" in said) == (2, True)
    assert files_in(disk) == before


def test_allure_results_are_not_left_without_the_failed_test(small_disk):
    disk = small_disk("1m")
    passes = [entry(f"test_{number}") for number in range(20)]
    record = make_run(disk, *passes, entry("test_last", "fail"))
    fill(disk, spare=48 << 10)
    (error,) = write_reports(record, disk)
    assert "No space left" in error
    assert (disk / "junit.xml").read_text().endswith("</testsuites>\n")
    assert os.listdir(disk / "allure-results") == []


def test_no_run_folder_is_left_without_its_gitignore(small_disk):
    disk = small_disk("1m")
    fill(disk)
    with pytest.raises(OSError, match="No space left"):
        make_output_folder(disk / "out")
    assert os.listdir(disk) == ["filler"]
