"""The charts, and the `report` command that draws them."""

import os
import subprocess
import sys

import pytest
from PIL import Image
from sample_runs import HOSTILE, RATIO, allure_results, entry, make_run, reports_with, table

from pytest_rig import cli
from pytest_rig.record.model import Step
from pytest_rig.report import charts, drawings


@pytest.fixture
def no_allure(monkeypatch):
    monkeypatch.setattr("pytest_rig.cli.report.find_allure", lambda: None)


def test_the_end_of_a_run_loads_no_plotting_library(tmp_path):
    make_run(tmp_path, entry("test_a", steps=[Step(title="s", attachments=[table(tmp_path, "ratios", [RATIO])])]))
    script = f"""if True:
        import pathlib, sys, pytest_rig.plugin.recorder as r, pytest_rig.record.folder as f
        folder = pathlib.Path({str(tmp_path)!r})
        r.write_reports(f.read_record(folder), folder), r.terminal.summary(f.read_record(folder), folder)
        print("matplotlib" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_charts_draw_the_figures_of_their_tables():
    samples = [{"device": d, "t": t, "free_mib": 900 - t, "floor_mib": 128} for d in ("a", "b") for t in (1, 2)]
    panels = drawings.memory(samples).axes
    assert [[list(line.get_ydata()) for line in axes.lines] for axes in panels] == [[[899, 898], [128, 128]]] * 2
    interval, point, _ = drawings.ratios([RATIO]).axes[0].lines
    assert (list(interval.get_xdata()), list(point.get_xdata())) == ([0.85, 0.95], [0.9])
    turns = [
        {"conversation": c, "depth": 50, "decode_rate": 7, "sent": c, "first_token": c + 1, "last_token": c + 3}
        for c in (0, 1)
    ]
    assert [line.get_xydata().tolist() for line in drawings.depth(turns).axes[1].lines] == [[[50, 7]]] * 2
    bars = [bar.get_paths()[0].get_extents() for bar in drawings.lanes(turns).axes[0].collections]
    assert [(bar.x0, bar.x1, round(bar.y0)) for bar in bars] == [(0, 1, 0), (1, 3, 0), (1, 2, 1), (2, 4, 1)]
    points = [{"parameter": "-ctk", "value": value, "prefill_rate": rate} for value, rate in (("f16", 5), ("q8_0", 4))]
    assert list(drawings.sweep(points).axes[0].lines[0].get_ydata()) == [5, 4]


@pytest.mark.usefixtures("no_allure")
def test_report_goes_on_after_a_table_that_it_cannot_draw(tmp_path, capsys):
    tables = [table(tmp_path, "sweep", [{"my": "own"}]), table(tmp_path, "ratios", [RATIO])]
    make_run(tmp_path, entry("test_a", steps=[Step(title="s", attachments=tables)]))
    assert cli.main(["report", str(tmp_path / "run.json")]) == 1
    said = capsys.readouterr()
    assert "001-test_a-sweep.png was not drawn" in said.err
    assert "npm install --global allure" in said.out
    assert [Image.open(path).format for path in (tmp_path / "charts").iterdir()] == ["PNG"]
    assert [each["name"] for each in allure_results(tmp_path)[0]["attachments"]] == ["A/B ratios"]


@pytest.mark.usefixtures("no_allure")
def test_report_names_what_stops_it(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 2
    assert "give the folder of a run" in capsys.readouterr().err
    make_run(tmp_path, entry("test_a"))
    assert cli.main(["report", str(tmp_path)]) == 0
    assert cli.main(["report", str(tmp_path), "--open"]) == 1
    assert "needs the Allure CLI" in capsys.readouterr().err


def test_report_shows_why_allure_failed_and_keeps_a_file_that_is_no_history(tmp_path, monkeypatch, capsys):
    (tmp_path / "allure").write_text('#!/bin/sh\n[ "$1" = --version ] && echo 3.0.0 || { echo out of heap; exit 3; }')
    (tmp_path / "allure").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    make_run(tmp_path, entry("test_a"))
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "exited with status 3:\nout of heap" in capsys.readouterr().err
    record = (tmp_path / "run.json").read_text()
    assert cli.main(["report", str(tmp_path), "--history", str(tmp_path / "run.json")]) == 2
    assert "is not a history of Allure 3" in capsys.readouterr().err
    assert (tmp_path / "run.json").read_text() == record


def test_hostile_text_is_drawn_as_text(tmp_path):
    hostile = reports_with(HOSTILE, tmp_path / "hostile")
    drawn, errors = charts.draw_charts(hostile.record, hostile.folder)
    assert ([chart.title for chart in drawn], errors) == (["A/B ratios"], [])


def test_the_soak_s_chart_shows_rises_and_levels():
    rows = [
        {"t": n, "requests": n, "server": 50 + n, "server files": 9, "host cache": 3, "probe decode_rate": 7}
        for n in (1, 2)
    ]
    panels = drawings.soak(rows).axes
    assert [[list(line.get_ydata()) for line in axes.lines] for axes in panels] == [
        [[0, 1]],
        [[3, 3]],
        [[0, 0]],
        [[7, 7]],
    ]
