"""A command that goes over many runs holds one record, and one series, at a time."""

import contextlib
import os
import tracemalloc

import pytest
from sample_history import write

from pytest_rig.cli import main

METRICS = {f"decode_rate[{number}]": {"value": 40.0, "unit": "t/s"} for number in range(100)}


def peak_bytes(runs, count, command):
    runs.mkdir(parents=True)
    for number in range(count):
        write(runs, number, 100, metrics=METRICS)
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        tracemalloc.start()
        try:
            assert main([*command, str(runs)]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("command", [["prune", "--keep=0"], ["history"], ["history", "--json"]], ids=" ".join)
def test_memory_does_not_grow_with_the_number_of_runs(tmp_path, monkeypatch, command):
    monkeypatch.setattr("pytest_rig.record.folder.LARGEST_RECORD", 64 << 10)  # or the read's buffer would be the peak
    peak_bytes(tmp_path / "imports/rig-runs", 1, command)
    few = peak_bytes(tmp_path / "few/rig-runs", 3, command)
    many = peak_bytes(tmp_path / "many/rig-runs", 30, command)
    assert many < 1.5 * few
