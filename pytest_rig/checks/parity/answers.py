"""Whether two launches give the same greedy answers. Each must first repeat its own.

`parity` boots the two sides and collects their `Answers`. `compare_answers` judges those, and sees no server.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import launch_of
from pytest_rig.checks.common.conversation import that_fit
from pytest_rig.checks.common.greedy import (
    Difference,
    Greedy,
    answer_lines,
    difference,
    fill_in_logprobs,
    greedy,
    lacks_logprobs,
    logprob_drift,
)
from pytest_rig.checks.parity.predictions import DEEPEST, Predictions, add_other_way, collect_predictions, nudging_flags
from pytest_rig.checks.parity.rounding import compare_predictions, may_be_rounding
from pytest_rig.config.bars import at_most
from pytest_rig.config.layers import Overrides, Tolerances, Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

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
_LEAST_FITTED_SHARE = 0.9
"""What `--fit` chooses varies a little with free memory, so the candidate may get a tenth less."""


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


@dataclass(frozen=True)
class Prompts:
    """The prompts that both sides are asked, as token ids."""

    main: list[list[int]]
    cold_only: list[list[int]]
    """These are never asked warm, and their speed is not recorded."""


@dataclass(frozen=True)
class Fit:
    """How much of the model and the context one boot got."""

    context: int
    offloaded_layers: int
    lines: tuple[str, ...] = ()
    """The log lines in which `--fit` says what it changed. Empty if it changed nothing."""
    chosen: tuple[str, ...] = ("-c", "-ngl")
    """The flags that the launch leaves to `--fit`."""


@dataclass(frozen=True)
class Answers:
    """What `parity` collects from one boot."""

    name: str
    """Of the launch, for messages."""
    greedy: Greedy
    is_baseline: bool = False
    code: object = None
    """Equal for two servers that have loaded the same files. None for an attached server."""
    fit: Fit | None = None
    """None for an attached server."""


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
    same tokens, and their probabilities decide.
    """
    launches = {"reference": launch_of(rig, reference), "candidate": launch_of(rig, candidate)}
    launch = launches["candidate"]
    sizes = launch.sizes
    rng = rig.test.random("parity")
    strictness = Strictness.of(launches["reference"], launch)
    asked = Differences.between(launches["reference"], launch)
    if strictness.measures_rounding:
        room = min(rig.session.any_boot(side, rig.test).slot_context for side in launches.values())
        collect = functools.partial(
            collect_predictions, room=room, lengths=[*(lengths or ()), *cold_lengths], deep=deep
        )
        seed = rig.test.random("predictions").random()

    order = ["reference", "candidate"]
    if rig.session.live and rig.session.live.launch.key == launch.key:
        order.reverse()  # which saves a boot
    # Two equal launches would otherwise share a boot, and that would be compared with itself.
    are_equal = launches["reference"].key == launch.key

    prompts = None
    servers: dict[str, Server] = {}
    collected: dict[str, Answers] = {}
    predictions: dict[str, Predictions] = {}
    for side in order:
        server = rig.serve(launches[side], fresh=are_equal and side == order[1])
        if strictness.measures_rounding:
            predictions[side] = collect(server, random.Random(seed), is_reference=side == "reference")
        if prompts is None or (strictness.measures_rounding and asked.change_model):  # its tokens may be others
            main_lengths = lengths or [sizes.prompt] * sizes.prompts
            adds_deep = deep and "lengths" not in sizes.model_fields_set and not strictness.measures_rounding
            prompts = _make_prompts(server, rng, main_lengths, cold_lengths, sizes.generated, deep=adds_deep)
        servers[side] = server
        collected[side] = collect_answers(
            server, prompts, sizes.generated, loops=max(2, loops), warm=warm, every_slot=every_slot
        )
        collected[side].greedy.label = side

    if not strictness.measures_rounding:
        first, second = order
        for side, other in ((second, first), (first, second)):  # the second is still running
            _score_drafted_steps(rig, servers[side], collected[side].greedy, collected[other].greedy)

    result = compare_answers(collected["reference"], collected["candidate"], strictness)
    if strictness.measures_rounding:
        old, new = predictions["reference"], predictions["candidate"]
        result.parts.append(_judge_predictions(rig, launches["reference"], launch, old, new))
    result.launch = launch
    rig.test.add(result)
    return result


def _judge_predictions(rig: Rig, reference: Launch, launch: Launch, old: Predictions, new: Predictions) -> Result:
    """Compares the two sides' predictions. Before it blames the candidate, it measures rounding in a second way."""
    asked = Differences.between(reference, launch)
    result = compare_predictions(old, new, asked)
    flags = nudging_flags(old)
    if flags and may_be_rounding(result):
        overrides = (*reference.request.overrides, Overrides(args=tuple(flags)))
        add_other_way(rig.serve(rig.resolve(dataclasses.replace(reference.request, overrides=overrides))), old)
        result = compare_predictions(old, new, asked)
    result.launch = launch
    return result


def _make_prompts(
    server: Server,
    rng: random.Random,
    lengths: Sequence[int],
    cold_lengths: Sequence[int],
    generated: int,
    *,
    deep: bool,
) -> Prompts:
    """Seeded prompts of these lengths, less the default lengths that the server's slots cannot hold."""
    room_for_answers = 2 * generated
    lengths = that_fit(server, lengths, room_for_answers)
    cold_lengths = that_fit(server, cold_lengths, room_for_answers)
    if deep:
        cold_lengths.append(min(DEEPEST, server.slot_context - room_for_answers))
    main = [prose.prompt(server, rng, length) for length in lengths]
    cold_only = [prose.prompt(server, rng, length) for length in cold_lengths]
    return Prompts(main, cold_only)


def collect_answers(
    server: Server, prompts: Prompts, generated: int, *, loops: int, warm: bool, every_slot: bool
) -> Answers:
    """Asks one server all the prompts. `greedy` explains the keywords."""
    answers = greedy(
        server, prompts.main, generated, loops=loops, warm=warm, cold_only=prompts.cold_only, every_slot=every_slot
    )
    if every_slot:
        case = f"the first request after boot, on slot {server.slots - 1}"
        answers.answers[case] = [server.deployment.first_reply]
    name = str(server.launch)
    if server.attached:
        return Answers(name, answers)
    reading = server.log.reading
    fit = Fit(
        server.context,
        int(reading.settings.get("offloaded", 0)),
        tuple(reading.fitted),
        tuple(server.launch.server.left_to_fit),
    )
    code = server.deployment.identity(SERVER).code
    return Answers(name, answers, server.launch.variant == BASELINE, code, fit)


def _score_drafted_steps(rig: Rig, server: Server, ours: Greedy, theirs: Greedy) -> None:
    """Fills in `ours` with the logprobs that it lacks where it differs from `theirs`, as it does under speculation.

    `server` gave `ours`. If it has been stopped since, its launch is booted again.
    """
    for case in ours.prompts.keys() & theirs.answers.keys():
        for our_reply in ours.answers[case]:
            for their_reply in theirs.answers[case]:
                differs = difference(our_reply, their_reply)
                if differs is None or not lacks_logprobs(our_reply, differs.index):
                    continue
                if server.deployment.stopped:
                    server = rig.serve(server.launch)
                fill_in_logprobs(server, ours.prompts[case], our_reply, differs.index)


def compare_answers(reference: Answers, candidate: Answers, strictness: Strictness) -> Parity:
    """Compares each of the candidate's answers with the reference's first answer in the same case."""
    result = Parity(f"Parity of {candidate.name} with {reference.name}", parts=[candidate.greedy])
    for finding in reference.greedy.findings:
        message = f"{reference.name}: {finding.message}"
        if strictness.measures_rounding:  # if the candidate has it too, its test is run again on the baseline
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
    _check_fit(result, reference, candidate, Cause.COSTLIER if strictness.measures_rounding else Cause.CONFIG_DRIFT)
    return result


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
    return Finding(Cause.PARITY_BROKEN, f"{explanation}{case}: {differs}", SERVER, evidence)


def _check_fit(result: Parity, reference: Answers, candidate: Answers, cause: Cause) -> None:
    """Adds a finding if `--fit` gave the candidate clearly less context or fewer layers than the reference.

    Otherwise `--fit` would hide that the candidate needs more memory.
    """
    old, new = reference.fit, candidate.fit
    if old is None or new is None or not new.lines:
        return
    share = 1.0
    if "-c" in new.chosen:
        share = new.context / old.context
    if "-ngl" in new.chosen and old.offloaded_layers:
        share = min(share, new.offloaded_layers / old.offloaded_layers)
    if share >= _LEAST_FITTED_SHARE:
        return
    message = (
        f"--fit left {candidate.name} with {new.context} tokens and {new.offloaded_layers} offloaded layers, "
        f"against {old.context} and {old.offloaded_layers}"
    )
    result.find(cause, message, lines=new.lines, key="fit-gave-less", size=1 - share)
