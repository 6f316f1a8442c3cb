"""A gate is a whole pass only if all that it was asked to show has held."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_rig import Verdict
from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.decision.account import Manifest
from pytest_rig.plugin.ledger import Ledger
from pytest_rig.record import model
from pytest_rig.report import digest

GATES = ["gate_b", "gate_r"]


FATES = ["unselected", "never begun", "cut off", *[Verdict.PASS] * 8, *set(Verdict) - {Verdict.INTERRUPTED}]


TESTS = st.fixed_dictionaries(
    {
        "gates": st.lists(st.sampled_from(GATES), unique=True),
        "cell": st.sampled_from([None, "c"]),
        "fate": st.sampled_from(sorted(FATES)),
        "measures": st.booleans(),
    }
)


def play(folder, tests, bar_cell, unread, ending):
    def entry(number, test):
        return model.TestRecord(id=f"test_{number}", rig="t", gates=test["gates"], cell=test["cell"])

    entries = [(entry(number, test), test) for number, test in enumerate(tests)]
    bars = [model.ConfiguredBar(key="bars.m", metric="m", bar="at most 1", cell=cell) for cell in bar_cell]
    ledger = Ledger(folder, model.RunRecord(rigs={"t": {}}), STANDARD_GATES)
    ledger.expect(
        Manifest(
            selected=[{"test": blank} for blank, test in entries if test["fate"] != "unselected"],
            unselected=[blank for blank, test in entries if test["fate"] == "unselected"],
            unread=[{"path": "test_x.py", "why": "skipped"}] * unread,
            bars={"t": bars},
        )
    )
    held = model.Step(
        title="s", judged=True, bars=[{"metric": "m", "bar": "", "gating": True, "holds": True, "value": 0}]
    )
    for blank, test in entries:
        if test["fate"] not in ("unselected", "never begun"):
            ledger.amend(blank.id, Verdict.INTERRUPTED, "")
        if isinstance(test["fate"], Verdict):
            ledger.amend(blank.id, test["fate"], "", steps=[held] * (test["measures"] and test["fate"] is Verdict.PASS))
    ledger.save() if ending == "killed" else ledger.close(cut_short=ending == "interrupted")
    return ledger.record


@settings(max_examples=300)
@given(
    tests=st.lists(TESTS, min_size=1, max_size=5),
    bar_cell=st.lists(st.sampled_from([None, "c"]), max_size=1),
    unread=st.sampled_from([0, 0, 0, 1]),
    ending=st.sampled_from(["whole", "whole", "interrupted", "killed"]),
)
def test_a_gate_is_a_whole_pass_only_if_each_of_its_tests_and_bars_held(
    tmp_path_factory, tests, bar_cell, unread, ending
):
    record = play(tmp_path_factory.getbasetemp(), tests, bar_cell, unread, ending)
    for row in (row for row in digest.gate_rows(record, "t") if row.marker in GATES):
        own = [test for test in tests if row.marker in test["gates"]]
        all_passed = bool(own) and not unread and all(test["fate"] is Verdict.PASS for test in own)
        under = [[test for test in tests if cell in (None, test["cell"])] for cell in bar_cell]
        bars_held = all(
            any(test["measures"] and test["fate"] is Verdict.PASS for test in covered)
            for covered in under
            if any(test in covered for test in own)
        )
        if row.verdict is Verdict.PASS and row.is_clean_pass:
            assert all_passed
            assert bars_held or any(bar.outcome == "not-run" for bar in record.rigs["t"].bars)
        elif all_passed and not bar_cell:
            pytest.fail(f"{row.marker} was shown whole, and reads {row.verdict_text}")
    if record.verdict is Verdict.PASS:
        assert ending == "whole"
        assert {test["fate"] for test in tests} <= {"unselected", Verdict.PASS, Verdict.SKIPPED, Verdict.KNOWN_FAILURE}
