"""The comparison of two sides' greedy answers, fed with plain data."""

import pytest

from pytest_rig import Cause, Reply, Verdict
from pytest_rig.checks.common.greedy import Greedy
from pytest_rig.checks.parity.answers import Strictness, compare_answers
from pytest_rig.checks.parity.asking import Answers
from pytest_rig.checks.parity.fit import Fit
from pytest_rig.judge.judge import Judge

EXACT = Strictness(how_to_accept="set exact = false")
TOLERANT = Strictness(exact=False)


def reply(last, likeliest):
    """Token 1, and then `last`, at a step with these logprobs."""
    return Reply(f"1 {last}", [1, last], {"predicted_n": 2}, [{1: -0.5}, likeliest])


TWO = reply(2, {2: -1.0, 3: -1.1})
THREE_BY_A_NEAR_TIE = reply(3, {2: -1.1, 3: -1.0})
THREE_BY_FAR = reply(3, {2: -3.0, 3: -1.0})
UNLIKELY = reply(9, {9: -1.0})


def side(*replies, case="prompt 1", **more):
    return Answers("a side", Greedy("answers", answers={case: list(replies)}), **more)


def findings(result):
    return Judge({}, lambda _: None).rule(result, {})


def test_equal_answers_pass():
    result = compare_answers(side(TWO, TWO), side(TWO, TWO), EXACT)
    assert findings(result) == []
    assert (result["differences"], result["compared_tokens"], result["logprob_drift"]) == (0, 4, 0)


@pytest.mark.parametrize(
    ("answer", "code", "is_advised"),
    [(THREE_BY_A_NEAR_TIE, "new", True), (THREE_BY_A_NEAR_TIE, "old", False), (THREE_BY_FAR, "new", False)],
)
def test_an_exact_variant_fails_and_is_advised_only_on_near_ties_between_builds(answer, code, is_advised):
    result = compare_answers(side(TWO, TWO, code="old"), side(answer, answer, code=code), EXACT)
    (finding,) = findings(result)
    assert finding.cause is Cause.PARITY_BROKEN
    assert ("set exact = false" in finding.message) is is_advised


def test_a_variant_that_is_not_exact_may_differ_within_its_tolerance():
    assert findings(compare_answers(side(TWO), side(THREE_BY_A_NEAR_TIE), TOLERANT)) == []
    result = compare_answers(side(TWO), side(THREE_BY_FAR), TOLERANT)
    assert result["logprob_gap"] == 2
    assert [finding.cause for finding in findings(result)] == [Cause.PARITY_BROKEN]


def test_a_token_that_the_other_side_does_not_list_is_beyond_any_tolerance():
    (finding,) = findings(compare_answers(side(TWO), side(UNLIKELY), TOLERANT))
    assert (finding.cause, finding.key) == (Cause.PARITY_BROKEN, "chose-an-unlikely-token")


def test_a_far_difference_in_one_loop_is_not_hidden_by_a_near_tie_in_the_next():
    result = compare_answers(side(TWO, TWO), side(THREE_BY_FAR, THREE_BY_A_NEAR_TIE), TOLERANT)
    assert [finding.cause for finding in findings(result)] == [Cause.PARITY_BROKEN]


def test_a_reference_that_does_not_repeat_itself_shows_nothing():
    (finding,) = findings(compare_answers(side(TWO, THREE_BY_FAR), side(TWO, TWO), EXACT))
    assert (finding.verdict, finding.cut_short) == (Verdict.INCONCLUSIVE, True)


def test_answers_to_different_cases_are_not_paired():
    (finding,) = findings(compare_answers(side(TWO), side(TWO, case="prompt 2"), EXACT))
    assert finding.cause is Cause.NOT_MEASURED


@pytest.mark.parametrize(
    ("old", "new", "blocks"), [(0.2, 0.2, False), (0.2, 0.6, False), (0.2, 1, True), (0, 0.2, True)]
)
def test_in_a_release_a_model_that_garbles_on_both_builds_blames_neither(old, new, blocks):
    reference, candidate = side(TWO, TWO), side(TWO, TWO)
    for answers, share in ((reference, old), (candidate, new)):
        if share:
            answers.greedy.find(Cause.DEGENERATE_OUTPUT, "garbled", key="degenerate", size=share)
    result = compare_answers(reference, candidate, Strictness(exact=False, measures_rounding=True))
    assert any(map(findings, (result, *result.parts))) == blocks


def test_a_fault_of_the_baseline_does_not_blame_the_candidate():
    baseline = side(TWO, is_baseline=True)
    baseline.greedy.find(Cause.NOT_COLD, "it was cached", key="not-cold")
    (finding,) = findings(compare_answers(baseline, side(TWO), EXACT))
    assert (finding.verdict, finding.key) == (Verdict.ERROR, "reference:not-cold")


@pytest.mark.parametrize(
    ("fit", "sizes"),
    [
        (Fit(950, 10, ("fitted",)), []),
        (Fit(500, 10, ("fitted",)), [0.5]),
        (Fit(1000, 0, ("fitted",)), [1]),
        (Fit(500, 10), []),
    ],
)
def test_what_fit_takes_from_the_candidate_is_a_finding_of_that_size(fit, sizes):
    result = compare_answers(side(TWO, fit=Fit(1000, 10)), side(TWO, fit=fit), EXACT)
    assert [finding.size for finding in findings(result)] == sizes
