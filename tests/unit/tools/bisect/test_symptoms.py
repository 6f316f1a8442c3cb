"""How a bisection marks a commit from its run's record."""

import pytest

from pytest_rig.record.model import RunRecord
from pytest_rig.tools.bisect.symptoms import Symptom, mark_of, symptoms_in


@pytest.mark.parametrize(
    ("ending", "mark"),
    [
        ({"verdict": "fail", "cause": "slower"}, "bad"),
        ({"verdict": "pass"}, "good"),
        ({"verdict": "fail", "cause": "server-died"}, "skip"),
        ({"verdict": "error", "cause": "bad-argument"}, "skip"),
        ({"verdict": "blocked"}, "skip"),
        ({"verdict": "pass", "id": "another"}, "skip"),
    ],
)
def test_only_the_bad_end_s_own_failure_marks_a_commit_bad(ending, mark):
    tests = [{"id": "perf", "rig": "r"} | ending, {"id": "unrelated", "rig": "r", "verdict": "fail", "cause": "leak"}]
    assert mark_of(RunRecord.model_validate({"tests": tests}), {Symptom("perf", "slower", "")})[0] == mark


def test_another_fault_with_the_same_cause_does_not_mark_a_commit_bad():
    def failing(key):
        findings = [{"verdict": "fail", "cause": "api-broken", "key": key}]
        return RunRecord(
            tests=[{"id": "api", "rig": "r", "verdict": "fail", "cause": "api-broken", "findings": findings}]
        )

    wanted = symptoms_in(failing("stream-has-no-end"))
    assert [mark_of(failing(key), wanted)[0] for key in ("stream-has-no-end", "wrong-status")] == ["bad", "skip"]
