"""The comparison of two sides' saved states, fed with plain data."""

import pytest

from pytest_rig import Cause, Reply, Verdict
from pytest_rig.checks.parity.answers import Strictness
from pytest_rig.checks.parity.state import States, compare_states
from pytest_rig.judge.judge import Judge
from pytest_rig.llama.state_file import StateDifference

EXACT = Strictness()
TOLERANT = Strictness(exact=False)


def states(digest, version=3, layout=("f16",), logprob=-1.0):
    reply = Reply("a", [1], logprobs=[{1: logprob}])
    return States("a side", version, layout, digests={33: digest}, replies={33: reply})


def verdicts(result):
    return [finding.verdict for finding in Judge({}, lambda _: None).rule(result, {})]


@pytest.mark.parametrize("strictness", [EXACT, TOLERANT])
def test_identical_files_pass(strictness):
    result = compare_states(states("a"), states("a"), {}, strictness)
    assert (verdicts(result), result["states_compared"]) == ([], 1)


@pytest.mark.parametrize(("second_boot", "verdict"), [("a", Verdict.FAIL), ("c", Verdict.INCONCLUSIVE)])
def test_a_difference_is_the_candidates_only_if_the_reference_repeats_itself(second_boot, verdict):
    differences = {33: StateDifference(False, 0.001)}
    result = compare_states(states("a"), states("b"), differences, EXACT, reference_again=states(second_boot))
    assert verdicts(result) == [verdict]


@pytest.mark.parametrize(("version", "expected"), [(3, [Verdict.FAIL]), (4, [])])
def test_headers_count_only_within_one_version(version, expected):
    result = compare_states(states("a"), states("b", version), {33: StateDifference(True, 0.0)}, EXACT)
    assert verdicts(result) == expected


@pytest.mark.parametrize(
    ("differs", "expected"),
    [
        (StateDifference(False, 0.01), []),
        (StateDifference(False, 0.03), [Verdict.FAIL]),
        (StateDifference(False, None), [Verdict.INCONCLUSIVE]),
        (None, [Verdict.FAIL]),
    ],
)
def test_a_variant_that_is_not_exact_is_judged_by_its_float_tensors(differs, expected):
    assert verdicts(compare_states(states("a"), states("b"), {33: differs}, TOLERANT)) == expected


@pytest.mark.parametrize(("logprob", "expected"), [(-1.2, []), (-2.0, [Verdict.FAIL])])
def test_files_of_another_layout_are_judged_by_what_they_predict(logprob, expected):
    candidate = states("b", layout=("q8_0",), logprob=logprob)
    assert verdicts(compare_states(states("a"), candidate, {33: None}, TOLERANT)) == expected


def test_an_exact_variant_may_not_change_its_layout():
    result = compare_states(states("a"), states("b", layout=("q8_0",)), {33: None}, EXACT)
    assert result.on_miss["unequal_states"].cause is Cause.PARITY_BROKEN
    assert verdicts(result) == [Verdict.FAIL]
