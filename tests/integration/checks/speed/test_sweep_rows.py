"""A sweep over the values of one flag, on the real server."""

from support import ending

from pytest_rig import (
    Cause,
    sweep,
)


def test_a_sweep_has_a_row_a_value_even_for_one_that_is_refused(bench):
    b = bench('cells.f.sweep = { flag = "-ctk", values = ["q8_0", "q3_K"] }', cell="f")
    run = sweep(b.rig)
    b.judge(run)
    assert [(row["value"], bool(row["prefill_rate"])) for row in run.tables["sweep"]] == [
        ("q8_0", True),
        ("q3_K", False),
    ]


def test_a_sweep_of_which_nothing_boots_is_no_pass(bench):
    b = bench('cells.f.sweep = { flag = "-ctk", values = ["q3_K"] }', cell="f")
    assert ending(b.judge, sweep(b.rig)).cause is Cause.NOT_MEASURED
