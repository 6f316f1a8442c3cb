"""The comparison of two sides' scores, fed with plain data."""

import math

import pytest

from pytest_rig import Verdict
from pytest_rig.checks.quality.divergence import Scoring, compare_scores
from pytest_rig.judge.judge import Judge
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.perplexity import Scores

REFERENCE = Scoring("baseline", Scores(10.0, 124))


def findings(result):
    return Judge({}, lambda _: None).rule(result, {})


def candidate(perplexity=10.0, kld=0.001, same_top=0.99, **more):
    return Scoring("candidate", Scores(perplexity, 0, kld, 0.01, same_top), **more)


def test_close_scores_pass():
    result = compare_scores(REFERENCE, candidate(perplexity=10.1))
    assert findings(result) == []
    assert (result["perplexity_ratio"], result["scored_tokens"]) == (pytest.approx(1.01), 124)


@pytest.mark.parametrize("scores", [{"perplexity": 11.0}, {"perplexity": math.nan}, {"kld": 0.06}, {"same_top": 0.8}])
def test_each_score_can_fail_alone(scores):
    assert [finding.verdict for finding in findings(compare_scores(REFERENCE, candidate(**scores)))] == [Verdict.FAIL]


def test_a_score_that_the_tool_did_not_give_is_no_pass():
    assert [finding.verdict for finding in findings(compare_scores(REFERENCE, candidate(kld=None)))] == [Verdict.ERROR]


def test_a_difference_that_the_tool_could_not_be_given_is_inconclusive():
    (finding,) = findings(compare_scores(REFERENCE, candidate(left_out=Flags.parse(["--cache-ram", "0"]))))
    assert (finding.verdict, finding.key) == (Verdict.INCONCLUSIVE, "llama-perplexity-lacks[--cache-ram]")
