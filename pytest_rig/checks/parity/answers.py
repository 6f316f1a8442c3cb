"""Whether two launches give the same greedy answers. Each must first repeat its own.

`asking.py` collects each side's `Answers`. `compare_answers` judges those, and sees no server.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pytest_rig.checks.common.comparison import compare, launch_of
from pytest_rig.checks.common.greedy import Difference, Greedy, answer_lines, difference, logprob_drift
from pytest_rig.checks.parity.asking import Answers, Questions, boots_to_score_drafts
from pytest_rig.checks.parity.fit import check_fit
from pytest_rig.checks.parity.measured import rounding_comparison
from pytest_rig.config.bars import at_most
from pytest_rig.config.layers import Tolerances, Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import ABOUT_AS_BAD, Cause, Finding
from pytest_rig.core.reproduction import Expectation, Reproduction, Request, Rule
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import GREEDY
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.visits import RepeatedComparison

measures(
    differences=Measure(cause=Cause.PARITY_BROKEN),
    compared_tokens=Measure("tokens"),
    logprob_gap=Measure("nats", Cause.PARITY_BROKEN),
    logprob_drift=Measure("nats", Cause.PARITY_BROKEN),
    prefill_ratio=Measure("ratio", Cause.SLOWER),
    decode_ratio=Measure("ratio", Cause.SLOWER),
)

_NEAR_TIE = 0.31
"""Nats. No difference that was known to be harmless had a larger gap."""
_SHARE_BY_CHANCE = 0.5
"""Of a sample's answers: those to one of its two prompts."""


@dataclass(frozen=True)
class Strictness:
    """The settings that a parity comparison needs from the candidate's variant."""

    exact: bool = True
    """Any difference fails. Otherwise only one beyond the `tolerances` does."""
    tolerances: Tolerances = field(default_factory=Tolerances)
    how_to_accept: str = ""
    """The advice that a finding gives when a difference lies within the tolerances."""
    measures_rounding: bool = False
    """Neither of the above: the candidate may differ by as much as the baseline's own rounding is measured to be."""

    @classmethod
    def of(cls, reference: Launch, launch: Launch) -> Strictness:
        """What is asked of `launch` against `reference`. What the user has set for its variant always holds."""
        variant = variant_of(launch)
        is_set = "tolerances" in variant.model_fields_set or ("exact" in variant.model_fields_set and variant.exact)
        # Any other reference runs the candidate's own binaries, so no rounding may differ.
        if launch.rig.measure_rounding and reference.variant == BASELINE and not is_set:
            return cls(exact=False, measures_rounding=True)
        return cls(variant.exact, variant.tolerances, how_to_accept(launch))


def variant_of(launch: Launch) -> Variant:
    """The launch's table under `variants` in rigs.toml, or the defaults if it has none."""
    return launch.rig.variants.get(launch.variant, Variant())


def how_to_accept(launch: Launch) -> str:
    """Tells the user where to allow small differences for this launch's variant."""
    return f"to accept that, set `exact = false` in [rigs.{launch.rig.name}.variants.{launch.variant}]"


@dataclass
class Parity(Result):
    differences: dict[str, Difference] = field(default_factory=dict, repr=False)
    """By case: the one with the widest gap among its loops."""
    reproductions: dict[str, Reproduction] = field(default_factory=dict, repr=False)
    """For those of the cases that one cold request shows."""


def parity(
    rig: Rig,
    reference: str | Launch = BASELINE,
    candidate: str | Launch = CANDIDATE,
    *,
    lengths: Sequence[int] | None = None,
    loops: int = 2,
    warm: bool = False,
    cold_lengths: Sequence[int] = (),
    every_slot: bool = False,
    deep: bool = False,
) -> Parity:
    """Compares the greedy answers of two sides. Each is a variant's name or a `rig.plan(...)`.

    `lengths` are the prompts' lengths; by default they come from the cell's `sizes`. With `warm`, the prompts are also
    asked from the cache. Cold answers are compared with cold ones and warm with warm, since the two differ harmlessly.

    `cold_lengths` are those of further prompts, which are never asked warm and whose speed is not recorded. `deep` adds
    one such prompt of 5,000 tokens, or of as many as a slot holds, unless the rig sets its own `lengths`.

    Where the rig measures rounding, as in a release, the answers may differ. Both sides are then also made to write the
    same tokens, and their probabilities decide. That always covers a warm cache, the cell's `lengths` and depth, so
    that the tests of several gates can share what is collected.
    """
    old, new = launch_of(rig, reference), launch_of(rig, candidate)
    sizes = new.sizes
    strictness = Strictness.of(old, new)
    usual_lengths = (sizes.prompt,) * sizes.prompts
    loops = max(2, loops)

    def judge(reference: Sequence[Answers], candidate: Sequence[Answers]) -> Parity:
        return compare_answers(reference[-1], candidate[-1], strictness)

    comparisons: list[RepeatedComparison[Any]]
    if strictness.measures_rounding:
        all_lengths = tuple(sorted({*sizes.lengths, *(lengths or ()), *cold_lengths}))
        questions = Questions(usual_lengths, all_lengths, sizes.generated, loops, warm=True, every_slot=every_slot)
        comparisons = [
            RepeatedComparison(questions.ask_a_sample, judge, weight=5, key=repr(questions)),
            rounding_comparison(rig, old, new, all_lengths),
        ]
    else:
        adds_deep = deep and "lengths" not in sizes.model_fields_set
        main_lengths = tuple(lengths or usual_lengths)
        questions = Questions(main_lengths, tuple(cold_lengths), sizes.generated, loops, warm, every_slot, adds_deep)
        comparisons = [RepeatedComparison(questions.ask_all, judge, more=boots_to_score_drafts, weight=30)]

    result, *parts = compare(rig, *comparisons, reference=old, candidate=new)
    result.parts += parts
    return cast(Parity, result)


def compare_answers(reference: Answers, candidate: Answers, strictness: Strictness) -> Parity:
    """Compares each of the candidate's answers with the reference's first answer in the same case."""
    result = Parity(f"Parity of {candidate.name} with {reference.name}", parts=[candidate.greedy])
    if strictness.measures_rounding and candidate.greedy.findings:
        own = [finding for finding in candidate.greedy.findings if not _is_shared(finding, reference.greedy)]
        result.parts = [dataclasses.replace(candidate.greedy, findings=own)]
    for finding in reference.greedy.findings:
        message = f"{reference.name}: {finding.message}"
        if strictness.measures_rounding:
            result.notes.append(message)
            continue
        # The prefix keeps a fault of the reference apart from the same fault of the candidate.
        key = f"reference:{finding.key}" if finding.key else None
        result.findings.append(dataclasses.replace(finding, message=message, key=key, blameless=reference.is_baseline))

    can_be_paired = reference.greedy.answers.keys() == candidate.greedy.answers.keys()
    if strictness.measures_rounding:
        if can_be_paired:
            _measure(result, reference.greedy, candidate.greedy)
        _require_repeatable(result, reference.greedy, candidate.greedy)
    elif not can_be_paired:
        message = "the two launches differ in slots or checkpoints, so answers cannot be paired"
        result.find(Cause.NOT_MEASURED, message, key="answers-cannot-be-paired", cut_short=True)
    elif unrepeatable := reference.greedy.unrepeatable:
        case, differs = next(iter(unrepeatable.items()))
        message = f"the reference does not repeat itself, so no parity can be shown: {case}, {differs}"
        result.find(None, message, key="reference-does-not-repeat-itself", size=len(unrepeatable), cut_short=True)
    else:
        _measure(result, reference.greedy, candidate.greedy)
        if strictness.exact:
            _require_equal(result, reference, candidate, strictness)
        else:
            _require_close(result, strictness.tolerances.logprob)
    cause = Cause.COSTLIER if strictness.measures_rounding else Cause.CONFIG_DRIFT
    check_fit(result, candidate.name, reference.fit, candidate.fit, cause)
    return result


def _is_shared(finding: Finding, reference: Greedy) -> bool:
    """Whether the reference's answers to the same prompts have this fault too, and about as often."""
    for other in reference.findings:
        if (other.cause, other.process, other.key) == (finding.cause, finding.process, finding.key):
            # Once rounding has sent an answer another way, it is chance whether the model garbles that one.
            by_chance = _SHARE_BY_CHANCE if finding.cause is Cause.DEGENERATE_OUTPUT else 0
            return finding.size <= max(ABOUT_AS_BAD * other.size, other.size + by_chance)
    return False


def _measure(result: Parity, reference: Greedy, candidate: Greedy) -> None:
    """Adds to the result the differences between the two sides' answers, and the metrics of both."""
    drifts = []
    compared_tokens = 0
    for case, replies in candidate.answers.items():
        expected = reference.answers[case][0]
        for reply in replies:
            compared_tokens += reply.generated
            differs = difference(expected, reply)
            earlier = result.differences.get(case)
            if differs and (earlier is None or _width(differs) >= _width(earlier)):
                result.differences[case] = differs
                if case.endswith("cold") and case in reference.prompts:
                    result.reproductions[case] = _reproduction(reference.prompts[case], expected)
            drift = logprob_drift(expected, reply)
            if drift is not None:
                drifts.append(drift)
    result.measure("differences", len(result.differences))
    result.measure("compared_tokens", compared_tokens)
    result.measure("logprob_drift", max(drifts, default=None))
    for phase in ("prefill", "decode"):
        rate = f"{phase}_rate"
        if rate in reference.metrics and rate in candidate.metrics:
            result.measure(f"{phase}_ratio", candidate[rate] / reference[rate])
    gaps = [differs.gap for differs in result.differences.values() if differs.gap is not None]
    result.measure("logprob_gap", max(gaps, default=0.0))
    if result.differences:
        old, new = answer_lines(reference), answer_lines(candidate)
        result.texts["diff"] = "\n".join(difflib.unified_diff(old, new, "reference", "candidate", lineterm=""))


def _reproduction(prompt: Sequence[int], expected: Reply) -> Reproduction:
    body = {"prompt": list(prompt), "n_predict": expected.generated, "ignore_eos": True, "cache_prompt": False}
    request = Request.of("/completion", body | GREEDY)
    return Reproduction((request,), (Expectation("content", Rule.TEXT, expected.text),))


def _require_repeatable(result: Parity, reference: Greedy, candidate: Greedy) -> None:
    """Rounding is the same each time, so a candidate must repeat its own answers if the reference does."""
    if candidate.unrepeatable and not reference.unrepeatable:
        case, differs = next(iter(candidate.unrepeatable.items()))
        message = f"the candidate does not repeat itself, while the baseline does: {case}, {differs}"
        result.find(Cause.PARITY_BROKEN, message, key="does-not-repeat-itself", size=len(candidate.unrepeatable))


def _width(differs: Difference) -> float:
    """The gap of a difference in nats. One that could not be measured is infinite."""
    return math.inf if differs.gap is None else differs.gap


def _require_equal(result: Parity, reference: Answers, candidate: Answers, strictness: Strictness) -> None:
    """Sets the bar of an exact variant, which allows no difference, and says what a miss of it means."""
    result.bars["differences"] = at_most(0)
    if not result.differences:
        return
    widest = max(map(_width, result.differences.values()))
    only_near_ties = widest <= min(_NEAR_TIE, strictness.tolerances.logprob)
    explanation = ""
    if candidate.greedy.unrepeatable:
        explanation = "the candidate does not even repeat itself; "
    elif only_near_ties and reference.code != candidate.code:
        explanation = (
            f"the two builds differ only at near ties ({widest:.3f} nats at most), as builds do that round "
            f"differently; {strictness.how_to_accept}; "
        )
    first_case = next(iter(result.differences))
    result.on_miss["differences"] = _finding_of(result, first_case, explanation)


def _require_close(result: Parity, tolerance: float) -> None:
    """Sets the bars of a variant that is not exact, whose logprobs may differ by `tolerance` nats."""
    result.notes.append(f"not exact: parity is judged by logprobs, within {tolerance:g} nats")
    result.bars["logprob_gap"] = at_most(tolerance)
    result.bars["logprob_drift"] = at_most(tolerance)
    gaps = {case: differs.gap for case, differs in result.differences.items() if differs.gap is not None}
    unmeasured = [case for case in result.differences if case not in gaps]
    if unmeasured:
        finding = _finding_of(result, unmeasured[0])
        result.findings.append(dataclasses.replace(finding, key="chose-an-unlikely-token", size=len(unmeasured)))
    elif gaps:
        widest_case = max(gaps, key=gaps.__getitem__)
        result.on_miss["logprob_gap"] = _finding_of(result, widest_case)


def _finding_of(result: Parity, case: str, explanation: str = "") -> Finding:
    """A finding that shows where the two sides' answers differ in one case."""
    differs = result.differences[case]
    evidence = differs.shown("reference", "candidate")
    message = f"{explanation}{case}: {differs}"
    return Finding(Cause.PARITY_BROKEN, message, SERVER, evidence, reproduction=result.reproductions.get(case))
