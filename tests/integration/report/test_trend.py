"""The plots of the history."""

import json

import pytest
from sample_history import cli, noisy, write

from pytest_rig.record.history import DATABASE, Point, Series
from pytest_rig.record.series import SeriesKey
from pytest_rig.report.trend import draw_trend, most_important


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "rig-runs").mkdir()
    return tmp_path / "rig-runs"


def test_filters_json_and_the_plot(runs, capsys, tmp_path, monkeypatch):
    noisy(runs, [645] * 8 + [432] * 4)
    write(runs, 20, 1, rig="other")
    monkeypatch.chdir(tmp_path)
    (series,) = json.loads(cli(capsys, "history", "--rig=r", "--json")[1])
    assert [(shift["kind"], round(shift["change"], 1)) for shift in series["shifts"]] == [("step", -0.3)]
    (series,) = json.loads(cli(capsys, "history", "--rig=r", "--metric=depth", "--last=2", "--json")[1])
    assert [point["run"] for point in series["points"]] == ["run-89", "run-88"]
    assert cli(capsys, "history", "--plot=trend.svg")[0] == 0
    assert "step -33%" in (tmp_path / "trend.svg").read_text()


def test_a_report_s_trend_ends_at_its_run_and_names_stay_text(tmp_path, capsys):
    name = "prefill_rate[$\\broken{$ \x1b[2J '); DROP TABLE runs; --]"
    first, second = (write(tmp_path, number, 100, name=name) for number in (1, 2))
    out = tmp_path / "charts" / "trend.png"
    assert (draw_trend(first, "r", out), draw_trend(second, "other", out), out.exists()) == (False, False, False)
    assert draw_trend(second, "r", out)
    assert out.read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / DATABASE).exists()  # it is no folder of ours
    said = cli(capsys, "history", tmp_path)[1] + cli(capsys, "compare", first, second)[1]
    assert (said.count("DROP TABLE"), "\x1b" in said) == (2, False)


def test_series_are_ranked_by_their_metric_and_not_by_their_test():
    def series(test, metric, values):
        points = [Point(str(number), number, value, "") for number, value in enumerate(values)]
        return Series(SeriesKey("r", test, metric, "", "", "", ""), "", points)

    ranked = most_important(
        [
            series("test_gate_perf.py::test_it", "depth", [9] * 5),
            series("test_gate_perf.py::test_it", "decode_rate", [9] * 4),
            series("test_mine.py::test_it", "speed_ratio[decode]", [1] * 2),
            series("test_mine.py::test_it", "requests", [645] * 8 + [432] * 4),
            series("test_mine.py::test_it", "kld", [1]),
        ]
    )
    assert [each.key.metric for each in ranked] == ["requests", "speed_ratio[decode]", "decode_rate", "depth"]
