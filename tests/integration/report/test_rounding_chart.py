"""The chart of a comparison by measured rounding."""

from sample_runs import entry, make_run, table

from pytest_rig.checks.parity.forcing import Step
from pytest_rig.checks.parity.predictions import DEEP, SHALLOW, WARM, Passage, Predictions
from pytest_rig.checks.parity.rounding import compare_predictions
from pytest_rig.plan.differences import Differences
from pytest_rig.record import model
from pytest_rig.record.folder import read_record
from pytest_rig.report import charts, drawings


def steps(logprob):
    return [Step(logprob, {})] * 10


def rows():
    """The check's own table. The baseline rounds by 0.125 when shallow and by 0.25 when deep."""

    def side(shallow, warm, deep):
        cases = {SHALLOW: (256, shallow), WARM: (256, warm), DEEP: (5000, deep)}
        return {case: Passage(depth, [1], [2], steps(logprob)) for case, (depth, logprob) in cases.items()}

    old = Predictions("old", side(-1, -1, -1), {SHALLOW: [steps(-1.125)], DEEP: [steps(-1.25)]})
    new = Predictions("new", side(-1.0625, -1.125, -1.75))
    return compare_predictions(old, new, Differences({})).tables["rounding"]


def test_each_case_is_drawn_at_its_depth_over_the_band_and_the_limit():
    (axes,) = drawings.rounding(rows()).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "limit": [[256, 0.25], [5000, 0.5]],
        SHALLOW: [[256, 0.0625]],
        WARM: [[256, 0.125]],
        DEEP: [[5000, 0.75]],
    }
    (band,) = axes.collections
    corners = {tuple(corner) for corner in band.get_paths()[0].vertices}
    assert corners == {(256, 0), (256, 0.125), (5000, 0), (5000, 0.25)}


def test_a_run_with_that_table_gets_the_chart(tmp_path):
    step = model.Step(title="Predictions", attachments=[table(tmp_path, "rounding", rows())])
    make_run(tmp_path, entry("test_parity", steps=[step]))
    drawn, errors = charts.draw_charts(read_record(tmp_path), tmp_path)
    assert ([chart.path.is_file() for chart in drawn if "against depth" in chart.title], errors) == ([True], [])
