"""The shipped gate_perf, run as a user would."""

SMALL = """
workers = [{ name = "w1" }]
unset = "-ts"
perf = { prefill = [32, 64], generated = 16, repeats = 1, pairs = 2 }
"""


def test_the_shipped_gate_runs_for_each_cell_and_records_its_tables(project):
    project.rig(
        SMALL.replace("pairs = 2", 'budget = "1 ms", cells = { a = {}, b = { metrics = ["decode"] } }')
        + "cells = { a = {}, b = {} }"
    )
    project.shipped_tests()
    run = project.run("rigtests/test_gate_perf.py")
    assert run.record["rigs"]["t"]["gates"]["gate_perf"] == "inconclusive"
    assert {"speed_ratio[prefill 64]", "client_decode_rate[16]", "ttft[32]"} <= run.test("t-a]")["metrics"].keys()
    assert "prefill_rate[32]" not in run.test("t-b]")["metrics"]
    assert {table["title"] for table in run.test("t-a]")["steps"][0]["attachments"]} == {"samples", "ratios"}
