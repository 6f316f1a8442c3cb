"""The comparison of a router's models between two builds, fed with plain data."""

import math
from dataclasses import replace

import pytest

from pytest_rig import Cause, Finding, Verdict
from pytest_rig.checks.parity.forcing import Step
from pytest_rig.checks.router.outputs import Sample, compare_outputs
from pytest_rig.judge.judge import Judge

VECTORS = [[0.0, 1.0], [1.0, 0.0]]


def step(shift=0.0):
    return Step(-0.5 - shift, {1: -0.5 - shift})


def sample(shift=0.0, rounding=0.0, tokens=(5, 6)):
    return Sample(list(tokens), [step(shift)] * 32, [step(shift + rounding)] * 32)


def findings(old, new, **more):
    sides = [{"second": side} if side else {} for side in (old, new)]
    found = Judge({}, lambda _: None).rule(compare_outputs(*sides, **more), {})
    assert all("model second" in finding.message for finding in found)
    return [(finding.verdict, finding.cause) for finding in found]


DIFFERS = [(Verdict.FAIL, Cause.PARITY_BROKEN)]
NOT_SHOWN = [(Verdict.INCONCLUSIVE, None)]
CRASH = Sample(problem=Finding(Cause.SERVER_DIED, "it crashed", key="crash"))
NO_LOGPROBS = Sample([5, 6])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(sample(), sample(0.06), [], id="the rounding of another build"),
        pytest.param(sample(), sample(0.3), DIFFERS, id="slightly different weights"),
        pytest.param(sample(rounding=0.2), sample(0.3, rounding=0.2), [], id="a model that amplifies rounding"),
        pytest.param(sample(), sample(rounding=0.3), DIFFERS, id="a fault only in decode"),
        pytest.param(sample(rounding=0.2), sample(8), DIFFERS, id="unrelated weights"),
        pytest.param(sample(rounding=0.6), sample(rounding=0.6), NOT_SHOWN, id="rounding that could hide anything"),
        pytest.param(sample(), sample(tokens=[7]), DIFFERS, id="another vocabulary"),
        pytest.param(sample(), NO_LOGPROBS, DIFFERS, id="no probabilities"),
        pytest.param(sample(), sample(math.nan), DIFFERS, id="logits that are not numbers"),
        pytest.param(NO_LOGPROBS, NO_LOGPROBS, NOT_SHOWN, id="nothing to compare"),
        pytest.param(sample(), CRASH, [(Verdict.FAIL, Cause.SERVER_DIED)], id="only the candidate fails"),
        pytest.param(CRASH, CRASH, NOT_SHOWN, id="both fail"),
        pytest.param(CRASH, sample(), NOT_SHOWN, id="only the baseline fails"),
        pytest.param(sample(), None, [(Verdict.FAIL, Cause.CONFIG_DRIFT)], id="the candidate does not list it"),
        pytest.param(None, sample(), NOT_SHOWN, id="the baseline does not list it"),
        pytest.param(Sample(vectors=VECTORS), Sample(vectors=[[0.01, 1.0], [1.0, 0.0]]), [], id="close embeddings"),
        pytest.param(Sample(vectors=VECTORS), Sample(vectors=VECTORS[::-1]), DIFFERS, id="other embeddings"),
        pytest.param(Sample(vectors=VECTORS), Sample(vectors=[[0.0, 1.0], [math.nan, 0.0]]), DIFFERS, id="a NaN"),
        pytest.param(Sample(vectors=[[1.0], [1.0]]), Sample(vectors=[[1.0], [1.0]]), NOT_SHOWN, id="constant scores"),
    ],
)
def test_each_model_is_compared_or_named(old, new, expected):
    assert findings(old, new) == expected


def test_one_token_that_goes_to_another_expert_is_no_fault():
    new = sample()
    new.cold[3] = step(8)
    assert findings(sample(), new) == []


def test_only_the_baselines_coarse_cache_widens_the_bar():
    assert findings(replace(sample(), has_coarse_cache=True), replace(sample(0.3), has_coarse_cache=True)) == []
    assert findings(sample(), replace(sample(0.3), has_coarse_cache=True)) == DIFFERS


def test_a_launch_that_was_changed_on_purpose_gets_its_tolerance():
    assert findings(sample(), sample(0.3), tolerance=0.5) == []
