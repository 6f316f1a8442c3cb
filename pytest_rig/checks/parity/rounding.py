"""Tells rounding from damage: how far the candidate's predictions lie from the baseline's, against how far the
baseline's own lie from each other when it computes them in another order. Everything here is pure.

Where the user has changed the launch so that it is meant to predict otherwise, the KL divergence beyond rounding is
judged instead, and the candidate must still agree with itself.

A fault that is as small as rounding passes. A build that quantises its cache in another way can be refused though it is
no worse. The thresholds have met one trained model, SmolLM2; experts and recurrent layers have been generated weights
only.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_rig.checks.parity.forcing import LEAST_LOGPROB, Step, forcing_request
from pytest_rig.checks.parity.predictions import CHAT, CONCURRENT, DEEP, SHALLOW, WARM, Passage, Predictions
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.core.reproduction import Expectation, Reproduction, Request, Rule
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.plan.differences import Differences

measures(
    logprob_difference=Measure("nats", Cause.PARITY_BROKEN),
    rounding=Measure("nats"),
    served_kld=Measure("nats"),
    served_perplexity_ratio=Measure("ratio"),
)

TIMES_ROUNDING = 2.0
"""How many times its own rounding the baseline may be from the candidate."""
_TIMES_BORROWED_ROUNDING = 3.5
"""The same for the cases whose rounding is not measured, but taken from SHALLOW."""
_HARMLESS = 0.02
"""Nats. A mean difference this small changes a token's probability by 2%, and always passes."""
_NO_ROUNDING = 1e-4
_USUAL_ROUNDING = 0.07
"""Nats. The most that was measured on a trained model with a float cache."""
_MOST_ROUNDING = 1.0
"""Nats. With more, a baseline is too unsteady to compare anything with."""
_AGAINST_ROUNDING = ("beyond-rounding", "tokens-jump", "rounding-unknown")
"""The keys of the findings that depend on how large rounding was measured to be."""
_JUMP = 1.0
_SHARE_OF_JUMPS = 0.04
_MOST_KLD = 0.02
"""Nats. The same as gate_quality's bar."""
_MOST_LOSS = 0.02
"""Nats a character, between two tokenizers. That is about a tenth more perplexity."""
_MOST_LOSS_IN_CHAT = 0.15
"""Nats a token, between two templates."""
_LEAST_LOGPROB_OF_PROSE = -2.0
"""Nats a character. The smallest trained models give prose about -1, and random weights less than -4."""


def _gap(one: Step, other: Step) -> float:
    """By how many nats two sides differ at one step."""
    if max(one.logprob, other.logprob) > LEAST_LOGPROB:
        return abs(one.logprob - other.logprob)
    # Neither side gives the forced token any chance, so it would agree whatever they compute. Their favourites tell.
    shared = [token for token in other.likeliest if one.likeliest.get(token, LEAST_LOGPROB) > LEAST_LOGPROB]
    gaps = [abs(one.likeliest[token] - other.likeliest[token]) for token in shared]
    return fmean(gaps) if gaps else -LEAST_LOGPROB


@dataclass(frozen=True)
class Distance:
    """How far apart two sets of steps are."""

    mean: float
    """Of the differences between their logprobs. The largest tenth counts only as much as the next."""
    jumps: float
    """The share of the tokens whose logprobs differ by over a nat."""

    @classmethod
    def between(cls, ours: Sequence[Step], theirs: Sequence[Step]) -> Distance:
        # In a mixture of experts, single tokens jump when rounding flips their routing. So the largest must not decide.
        gaps = sorted(_gap(one, other) for one, other in zip(ours, theirs, strict=True))
        cap = gaps[len(gaps) * 9 // 10]
        return cls(fmean(min(gap, cap) for gap in gaps), fmean(gap > _JUMP for gap in gaps))


def compare_predictions(old: Predictions, new: Predictions, asked: Differences) -> Result:
    """Judges the candidate's predictions (`new`). `asked` is how the user has changed its launch."""
    result = Result(f"Predictions of {new.name} against {old.name}")
    if not old.passages or not new.passages:
        name = new.name if old.passages else old.name
        message = f"{name} does not report the probability of a forced token; set `exact` to compare its text instead"
        result.find(None, message, key="cannot-force-tokens", cut_short=True)
        return result
    for side, cause in ((old, None), (new, Cause.DEGENERATE_OUTPUT)):
        if count := sum(math.isnan(step.logprob) for passage in side.passages.values() for step in passage.steps):
            message = f"{side.name} gives {count} tokens a probability that is not a number"
            result.find(cause, message, key="logprobs-are-nan", size=count, cut_short=True)
            return result

    # A baseline with one slot has no CONCURRENT passage, but that has the tokens of SHALLOW.
    cases = [case for case in new.passages if case in old.passages or case == CONCURRENT]
    if CHAT in cases and old.passages[CHAT].prompt != new.passages[CHAT].prompt:
        cases.remove(CHAT)
        _judge_template(result, old, new, asked)

    before, after = old.passages[SHALLOW], new.passages[SHALLOW]
    if any(_tokens(_reference(old, case)) != _tokens(new.passages[case]) for case in cases):
        _judge_other_tokenizer(result, before, after, asked)
    elif asked.change_predictions:
        _judge_trade(result, old, new, cases)
    else:
        _require_rounding(result, old, new, cases)
    return result


def may_be_rounding(result: Result) -> bool:
    """Whether a better measure of the baseline's rounding could clear the candidate of what was found."""
    differences = [row["difference"] for row in result.tables.get("rounding", ())]
    is_in_question = any((finding.key or "").startswith(_AGAINST_ROUNDING) for finding in result.findings)
    return is_in_question and max(differences, default=0) <= TIMES_ROUNDING * _MOST_ROUNDING


def doubt_what_may_be_rounding(result: Result) -> None:
    """Makes each finding that rests on the measure of rounding inconclusive, for want of a second measure."""
    for number, finding in enumerate(result.findings):
        if finding.cause and (finding.key or "").startswith(_AGAINST_ROUNDING):
            message = f"{finding.message}, but no time was left to measure rounding in a second way"
            result.findings[number] = Finding(None, message, key=f"unconfirmed-{finding.key}", size=finding.size)


def _tokens(passage: Passage) -> tuple[list[int], list[int]]:
    return passage.prompt, passage.tokens


def _reference(old: Predictions, case: str) -> Passage:
    """What a case is compared with. WARM and CONCURRENT repeat SHALLOW, which the baseline ran alone and cold."""
    return old.passages[SHALLOW if case in (WARM, CONCURRENT) else case]


def _rounding(old: Predictions, case: str) -> Distance:
    """How far the baseline lies from itself in this case, in the way that moves it most."""
    measured_in = case if case in old.other_ways else SHALLOW
    ways = list(old.other_ways[measured_in])
    if case == CONCURRENT and case in old.passages:
        ways.append(old.passages[CONCURRENT].steps)
    distances = [Distance.between(old.passages[measured_in].steps, way) for way in ways]
    return Distance(max(each.mean for each in distances), max(each.jumps for each in distances))


def _measure(result: Result, old: Predictions, new: Predictions, case: str) -> tuple[Distance, Distance, float]:
    """Records one case, and returns the candidate's distance, the baseline's rounding and the limit in nats."""
    distance = Distance.between(_reference(old, case).steps, new.passages[case].steps)
    rounding = _rounding(old, case)
    is_measured = case in (WARM, CONCURRENT, *old.other_ways)
    factor = TIMES_ROUNDING if is_measured else _TIMES_BORROWED_ROUNDING
    limit = max(_HARMLESS, factor * rounding.mean)
    result.measure("logprob_difference", distance.mean, of=case)
    result.measure("rounding", rounding.mean, of=case)
    row = {"case": case, "depth": new.passages[case].depth, "difference": distance.mean}
    result.tables["rounding"] = [*result.tables.get("rounding", ()), row | {"rounding": rounding.mean, "limit": limit}]
    return distance, rounding, limit


def _require_rounding(result: Result, old: Predictions, new: Predictions, cases: Sequence[str]) -> None:
    """Adds a finding for each case in which the candidate differs by more than rounding explains."""
    for case in cases:
        distance, rounding, limit = _measure(result, old, new, case)
        where = f"{new.passages[case].depth:,} tokens deep" if case in (SHALLOW, DEEP) else case
        figures = f"{where}, logprobs differ from the baseline's by {distance.mean:.3f} nats"
        if distance.mean <= _HARMLESS and distance.jumps <= _SHARE_OF_JUMPS:
            continue
        if rounding.mean > _MOST_ROUNDING:
            message = f"{figures}, but the baseline differs from itself by {rounding.mean:.3f}"
            result.find(None, message, key=f"baseline-unsteady[{case}]")
        elif rounding.mean < _NO_ROUNDING and distance.mean <= TIMES_ROUNDING * _USUAL_ROUNDING:
            message = f"{figures}, and the size of rounding is unknown: the baseline computes alike in any order"
            result.find(None, message, key=f"rounding-unknown[{case}]")
        elif distance.mean > limit:
            message = f"{figures}, where rounding moves them by {rounding.mean:.3f}"
            key = f"beyond-rounding[{case}]"
            script = _reproduction(old, new, case)
            result.find(Cause.PARITY_BROKEN, message, key=key, size=distance.mean, reproduction=script)
        elif distance.jumps > _SHARE_OF_JUMPS + 3 * rounding.jumps and rounding.mean < _JUMP / 5:
            message = f"{where}, {distance.jumps:.0%} of the logprobs differ from the baseline's by over {_JUMP:g} nat"
            result.find(Cause.PARITY_BROKEN, message, key=f"tokens-jump[{case}]", size=distance.jumps)

    if not result.findings and result[f"logprob_difference[{SHALLOW}]"]:
        result.changes.append("the builds round differently, so answers may differ where two words are nearly tied")


def _reproduction(old: Predictions, new: Predictions, case: str) -> Reproduction | None:
    """One request that shows the case's difference, or None if no single request reports its logprobs."""
    if case not in (SHALLOW, DEEP) or any(side.passages[case].steps[0].took_a_request for side in (old, new)):
        return None
    passage = old.passages[case]
    pairs = {}
    for place, (before, after) in enumerate(zip(passage.steps, new.passages[case].steps, strict=True)):
        if min(before.logprob, after.logprob) > LEAST_LOGPROB:  # else it is not the number that the server sends
            pairs[place] = (before.logprob, after.logprob)
    if not pairs:
        return None
    places = ["*"] if len(pairs) == len(passage.steps) else list(map(str, pairs))
    field = "|".join(f"completion_probabilities.{place}.logprob" for place in places)
    expected = tuple(before for before, _ in pairs.values())
    difference = fmean(abs(before - after) for before, after in pairs.values())
    request = Request.of("/completion", forcing_request(passage.prompt, passage.tokens))
    expectation = Expectation(field, Rule.NEAR, expected, limit=0.7 * difference)
    return Reproduction((request,), (expectation,))


def _kld(old: Step, new: Step) -> float:
    """The KL divergence of one step, from the likeliest tokens that both report. All others count as one token."""
    shared = old.likeliest.keys() & new.likeliest.keys()
    pairs = [(math.exp(old.likeliest[token]), math.exp(new.likeliest[token])) for token in shared]
    rest = (1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs))
    return sum(p * math.log(p / max(q, 1e-6)) for p, q in (*pairs, rest) if p > 1e-6)


def _knows_language(passage: Passage) -> bool:
    return _per_character(passage) > _LEAST_LOGPROB_OF_PROSE


def _per_character(passage: Passage) -> float:
    return sum(step.logprob for step in passage.steps) / max(1, passage.characters)


def _judge_trade(result: Result, old: Predictions, new: Predictions, cases: Sequence[str]) -> None:
    """For a launch that is meant to predict otherwise: it fails if it is far from the baseline, and no better."""
    pairs: list[tuple[Step, Step]] = []
    klds = []
    for case in cases:
        _measure(result, old, new, case)
        if case in (WARM, CONCURRENT):
            _require_consistent(result, old, new, case)
            continue
        reference = old.passages[case].steps
        steps = list(zip(reference, new.passages[case].steps, strict=True))
        pairs += steps
        other_way = old.other_ways[case][0] if case in old.other_ways else reference
        own = zip(reference, other_way, strict=True)
        klds.append(fmean(_kld(*pair) for pair in steps) - fmean(_kld(*pair) for pair in own))
    kld = max(0.0, *klds)
    loss = fmean(before.logprob - after.logprob for before, after in pairs)
    result.measure("served_kld", kld)
    result.measure("served_perplexity_ratio", math.exp(loss))

    figures = f"KL divergence {kld:.3f} nats beyond rounding, perplexity {math.exp(loss):.2f}x"
    # A change loses about its KL divergence in logprob if it does harm, and gains as much if it undoes harm.
    is_better = _knows_language(old.passages[SHALLOW]) and loss < -kld / 2
    if kld > _MOST_KLD and not is_better:
        message = f"the changed launch predicts worse: {figures}; the bar is {_MOST_KLD:g} nats"
        result.find(Cause.BAR_MISSED, message, key="quality", size=kld)
    else:
        result.changes.append(f"quality: {figures}")


def _require_consistent(result: Result, old: Predictions, new: Predictions, case: str) -> None:
    """A changed launch must still agree with itself, warm or beside others, as well as it agrees with the baseline."""
    alone = new.passages[SHALLOW].steps
    from_itself = Distance.between(alone, new.passages[case].steps).mean
    from_baseline = Distance.between(old.passages[SHALLOW].steps, alone).mean
    # Another model is far from the baseline whatever its rounding, so that distance can allow only so much.
    allowed = max(_USUAL_ROUNDING, _rounding(old, case).mean, min(from_baseline, _MOST_ROUNDING / 2))
    if from_itself > TIMES_ROUNDING * allowed:
        message = f"{case}, the candidate's logprobs differ from its own, alone and cold, by {from_itself:.3f} nats"
        result.find(Cause.PARITY_BROKEN, message, key=f"differs-from-itself[{case}]", size=from_itself)


def _judge_other_tokenizer(result: Result, before: Passage, after: Passage, asked: Differences) -> None:
    """For two sides that cut the same text into different tokens: only how likely they find the whole is compared."""
    if not asked.change_model:
        message = "the candidate cuts the same text into other tokens than the baseline, with the same model"
        result.find(Cause.PARITY_BROKEN, message, key="tokenizes-differently", cut_short=True)
        return
    result.changes.append("the models have different tokenizers, so their predictions are not compared token by token")
    loss = _per_character(before) - _per_character(after)
    figures = f"{-_per_character(after):.3f} nats a character on a short text, against {-_per_character(before):.3f}"
    if loss > _MOST_LOSS:
        result.find(Cause.BAR_MISSED, f"the new model predicts worse: {figures}", key="quality", size=loss)
    else:
        result.changes.append(f"quality: {figures}")


def _judge_template(result: Result, old: Predictions, new: Predictions, asked: Differences) -> None:
    """For two sides that render a chat differently: the model must find plain answers about as likely as before."""
    before, after = old.passages[CHAT], new.passages[CHAT]
    result.texts["a chat as each side renders it"] = f"{old.rendered_chat}\n\n-----\n\n{new.rendered_chat}"
    subject = "the new chat template" if asked.change_the_prompt else "the candidate renders a chat differently, which"
    if before.tokens != after.tokens:
        result.changes.append(f"{subject} cannot be judged, as the tokenizers differ")
        return
    if not _knows_language(old.passages[SHALLOW]):
        result.changes.append(f"{subject} cannot be judged, as the model knows no language")
        return
    loss = fmean(step.logprob for step in before.steps) - fmean(step.logprob for step in after.steps)
    figures = f"makes plain answers {math.exp(-loss):.2f} times as likely, for each token"
    if loss > _MOST_LOSS_IN_CHAT:
        result.find(Cause.API_BROKEN, f"{subject} {figures}", key="chat-template", size=loss)
    else:
        result.changes.append(f"{subject} {figures}")
