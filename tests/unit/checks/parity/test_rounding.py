"""Rounding against damage, on made-up predictions."""

import math
import random

import pytest

from pytest_rig.checks.parity.forcing import LEAST_LOGPROB, Step
from pytest_rig.checks.parity.predictions import CHAT, CONCURRENT, DEEP, SHALLOW, Passage, Predictions
from pytest_rig.checks.parity.rounding import compare_predictions
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.differences import MODEL, Differences

TOKENS = 200
UNASKED = Differences({})
OTHER_CACHE = Differences({Flags().name_of("-ctk"): ""})


def steps(noise, seed, shift=0.0, logprob=-2.0):
    rng = random.Random(seed)
    made = []
    for _ in range(TOKENS):
        value = logprob + shift + rng.gauss(0, noise)
        made.append(Step(max(value, LEAST_LOGPROB), {1: -1.0 + min(0.9, value - logprob)}))
    return made


def passage(made, prompt=(1, 2), tokens=(3,)):
    return Passage(256, list(prompt), list(tokens) * TOKENS, made, characters=4 * TOKENS)


def baseline(noise=0.04, logprob=-2.0):
    own = {case: steps(noise, case, logprob=logprob) for case in (SHALLOW, DEEP, CHAT)}
    prompts = {SHALLOW: [1], DEEP: [2], CHAT: [3]}
    passages = {case: passage(made, prompts[case]) for case, made in own.items()}
    return Predictions("baseline", passages, {case: [steps(noise, 1, logprob=logprob)] for case in (SHALLOW, DEEP)})


def candidate(noise=0.04, logprob=-2.0, **changed):
    """Rounds otherwise than the baseline, but for the cases that are given."""
    passages = {
        case: passage(steps(noise, 2, logprob=logprob), old.prompt) for case, old in baseline().passages.items()
    }
    for name, made in changed.items():
        case = {"shallow": SHALLOW, "deep": DEEP, "chat": CHAT}[name]
        passages[case] = made if isinstance(made, Passage) else passage(made, passages[case].prompt)
    return Predictions("candidate", passages)


def found(old, new, asked=UNASKED):
    return [(finding.cause, finding.key) for finding in compare_predictions(old, new, asked).findings]


@pytest.mark.parametrize("noise", [0.0, 0.003, 0.04, 0.3])
def test_other_rounding_of_the_same_size_passes(noise):
    assert found(baseline(noise), candidate(noise)) == []


def test_the_same_difference_is_damage_where_the_baseline_is_steadier():
    assert found(baseline(0.1), candidate(0.1)) == []
    assert ("parity-broken", "beyond-rounding[shallow]") in found(baseline(0.01), candidate(0.1))


def test_damage_at_depth_is_named_so():
    assert found(baseline(), candidate(deep=steps(0.3, 2))) == [("parity-broken", "beyond-rounding[deep]")]


@pytest.mark.parametrize(("jumps", "expected"), [(4, []), (16, [("parity-broken", "tokens-jump[deep]")])])
def test_a_few_tokens_may_jump_as_when_routing_flips_but_not_many(jumps, expected):
    made = steps(0.04, 2)
    made[:jumps] = steps(0.04, 3, shift=-5)[:jumps]
    assert found(baseline(), candidate(deep=made)) == expected


def test_forced_tokens_that_no_side_would_write_do_not_pass_by_agreeing_on_nothing():
    hopeless = -90.0
    assert found(baseline(logprob=hopeless), candidate(logprob=hopeless)) == []
    damaged = candidate(logprob=hopeless, deep=steps(0.5, 2, logprob=hopeless))
    assert found(baseline(logprob=hopeless), damaged) == [("parity-broken", "beyond-rounding[deep]")]


def test_what_cannot_be_measured_is_no_pass():
    assert found(baseline(), Predictions("candidate")) == [(None, "cannot-force-tokens")]
    assert found(baseline(), candidate(deep=[Step(math.nan, {})] * TOKENS)) == [
        ("degenerate-output", "logprobs-are-nan")
    ]
    assert (None, "rounding-unknown[deep]") in found(baseline(0), candidate(0.06))
    assert (None, "baseline-unsteady[deep]") in found(baseline(2), candidate(2))


@pytest.mark.parametrize(
    ("noise", "shift", "expected"),
    [(0.05, 0, []), (0.6, -0.1, [("bar-missed", "quality")]), (0.6, 0.2, [])],
    ids=["close", "far and worse", "far and better"],
)
def test_a_change_that_was_asked_for_fails_only_if_it_is_far_and_no_better(noise, shift, expected):
    changed = {name: steps(noise, name, shift) for name in ("shallow", "deep", "chat")}
    assert found(baseline(0.01), candidate(**changed), OTHER_CACHE) == expected


@pytest.mark.parametrize(("shift", "expected"), [(-0.05, []), (-0.8, [("api-broken", "chat-template")])])
def test_another_rendering_of_a_chat_is_judged_by_how_likely_plain_answers_are(shift, expected):
    assert found(baseline(), candidate(chat=passage(steps(0.3, 2, shift), prompt=[9]))) == expected


@pytest.mark.parametrize(("asked", "key"), [(UNASKED, "beyond-rounding"), (OTHER_CACHE, "differs-from-itself")])
def test_concurrent_requests_are_judged_even_if_the_baseline_has_one_slot_or_another_cache(asked, key):
    new = candidate()
    new.passages[CONCURRENT] = passage(steps(0.04, 3), [1])
    assert found(baseline(), new, asked) == []
    new.passages[CONCURRENT] = passage(steps(0.04, 3, shift=-20), [1])
    assert found(baseline(), new, asked) == [("parity-broken", f"{key}[{CONCURRENT}]")]


def test_another_models_template_is_judged_too():
    new = candidate(chat=passage(steps(0.04, 2, shift=-5), prompt=[9]))
    assert found(baseline(), new, Differences({MODEL: ""})) == [("api-broken", "chat-template")]


def test_other_tokens_are_a_fault_unless_the_model_was_changed():
    def with_other_tokens(shift):
        return candidate(shallow=passage(steps(0.04, 2, shift), [1], tokens=[7]))

    other_model = Differences({MODEL: ""})
    assert found(baseline(), with_other_tokens(0)) == [("parity-broken", "tokenizes-differently")]
    assert found(baseline(), with_other_tokens(0), other_model) == []
    assert found(baseline(), with_other_tokens(-0.5), other_model) == [("bar-missed", "quality")]
