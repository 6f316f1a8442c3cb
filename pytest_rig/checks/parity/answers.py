"""Greedy parity between two launches, each first held against itself."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import that_fit
from pytest_rig.checks.common.greedy import (
    Difference,
    Greedy,
    difference,
    fill_in_logprobs,
    greedy,
    lacks_logprobs,
    logprob_drift,
)
from pytest_rig.config.bars import at_most
from pytest_rig.config.layers import Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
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
_DEEP = 5000
"""Past 4,096, where windows and positions end."""
_FIT_SLACK = 0.9
"""What `--fit` chooses follows free memory a little."""


@dataclass
class Parity(Result):
    differences: dict[str, Difference] = field(default_factory=dict, repr=False)
    """By case."""


def variant_of(launch: Launch) -> Variant:
    return launch.rig.variants.get(launch.variant, Variant())


def how_to_accept(launch: Launch) -> str:
    return f"to accept that, set `exact = false` in [rigs.{launch.rig.name}.variants.{launch.variant}]"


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
    """Each side is a variant's name or a `rig.plan(...)`. `lengths` are the prompts'; by default the cell's `sizes`.

    Cold answers are compared with cold ones and warm with warm, since the two differ harmlessly. `cold_lengths` are
    those of further prompts, which are never asked warm and whose speed is not recorded. `deep` adds one such of 5,000
    tokens, or as many as a slot holds, unless the rig sets its own `lengths`.
    """
    launches = [rig.plan(side) if isinstance(side, str) else side for side in (reference, candidate)]
    sizes, rng = launches[1].sizes, rig.test.random("parity")
    live = rig.session.live
    order = [1, 0] if live and live.launch.key == launches[1].key else [0, 1]
    prompts: list[list[int]] = []
    cold_only: list[list[int]] = []
    sides: dict[int, Greedy] = {}
    servers: dict[int, Server] = {}
    for index in order:
        server = servers[index] = rig.serve(launches[index], fresh=bool(sides) and launches[0].key == launches[1].key)
        if not prompts:
            wanted = (lengths or [sizes.prompt] * sizes.prompts, cold_lengths)
            fitting = [that_fit(server, each, 2 * sizes.generated) for each in wanted]
            if deep and "lengths" not in sizes.model_fields_set:
                fitting[1].append(min(_DEEP, server.slot_context - 2 * sizes.generated))
            prompts, cold_only = ([prose.prompt(server, rng, n) for n in each] for each in fitting)
        side = sides[index] = greedy(
            server, prompts, sizes.generated, loops=max(2, loops), warm=warm, cold_only=cold_only, every_slot=every_slot
        )
        side.label = ("reference", "candidate")[index]
        if every_slot:
            side.answers[f"the first request after boot, on slot {server.slots - 1}"] = [server.deployment.first_reply]
    for index in reversed(order):
        _score_drafted_steps(rig, servers[index], sides[index], sides[1 - index])
    builds = [servers[index].deployment.identity(SERVER).code for index in (0, 1) if not servers[index].attached]
    result = _compare(sides[0], sides[1], *launches, other_build=builds[:1] != builds[1:])
    result.findings += _shrunk(servers[0], servers[1])
    rig.test.add(result)
    return result


def _score_drafted_steps(rig: Rig, server: Server, side: Greedy, other: Greedy) -> None:
    """Where the sides part at a token that has no logprobs. If the side's launch has been stopped, it boots again."""
    for case in side.prompts.keys() & other.answers.keys():
        for reply in side.answers[case]:
            for differs in filter(None, (difference(reply, theirs) for theirs in other.answers[case])):
                if lacks_logprobs(reply, differs.index):
                    server = rig.serve(server.launch) if server.deployment.stopped else server
                    fill_in_logprobs(server, side.prompts[case], reply, differs.index)


def _shrunk(reference: Server, candidate: Server) -> list[Finding]:
    """`--fit` would hide a candidate that needs more memory."""
    if candidate.attached or reference.attached or not (lines := candidate.log.reading.fitted):
        return []
    old, new = (int(server.log.reading.settings.get("offloaded", 0)) for server in (reference, candidate))
    if new >= _FIT_SLACK * old and candidate.context >= _FIT_SLACK * reference.context:
        return []
    got = f"{candidate.context} tokens and {new} offloaded layers, against {reference.context} and {old}"
    return [Finding(Cause.CONFIG_DRIFT, f"--fit left {candidate.launch} with {got}", SERVER, tuple(lines))]


def _compare(
    reference: Greedy, candidate: Greedy, reference_launch: Launch, launch: Launch, *, other_build: bool
) -> Parity:
    result = Parity(f"Parity of {launch} with {reference_launch}", launch=launch, parts=[candidate])
    at_fault = reference_launch.variant == BASELINE
    for finding in reference.findings:
        message = f"{reference_launch}: {finding.message}"
        result.findings.append(dataclasses.replace(finding, message=message, blameless=at_fault))
    if reference.answers.keys() != candidate.answers.keys():
        result.find(Cause.NOT_MEASURED, "the two launches differ in slots or checkpoints, so answers cannot be paired")
        return result
    if reference.unrepeatable:
        case, differs = next(iter(reference.unrepeatable.items()))
        result.find(None, f"the reference does not repeat itself, so no parity can be shown: {case}, {differs}")
        return result

    pairs = {case: (reference.answers[case][0], replies) for case, replies in candidate.answers.items()}
    found = ((case, difference(theirs, ours)) for case, (theirs, replies) in pairs.items() for ours in replies)
    result.differences = {case: differs for case, differs in found if differs}
    drifts = [logprob_drift(theirs, ours) for theirs, replies in pairs.values() for ours in replies]
    result.measure("differences", len(result.differences))
    result.measure("compared_tokens", sum(reply.generated for _, replies in pairs.values() for reply in replies))
    result.measure("logprob_drift", max((drift for drift in drifts if drift is not None), default=None))
    for rate in ("prefill", "decode"):
        if all(f"{rate}_rate" in side.metrics for side in (reference, candidate)):
            result.measure(f"{rate}_ratio", candidate[f"{rate}_rate"] / reference[f"{rate}_rate"])
    if result.differences:
        old, new = (
            [f"{case}: {replies[0].text}" for case, replies in s.answers.items()] for s in (reference, candidate)
        )
        result.texts["diff"] = "\n".join(difflib.unified_diff(old, new, "reference", "candidate", lineterm=""))
    _set_bars(result, launch, repeats=not candidate.unrepeatable, other_build=other_build)
    return result


def _set_bars(result: Parity, launch: Launch, *, repeats: bool, other_build: bool) -> None:
    variant = variant_of(launch)

    def shown(case: str, why: str) -> Finding:
        differs = result.differences[case]
        return Finding(
            Cause.PARITY_BROKEN, f"{why}{case}: {differs}", "server", differs.shown("reference", "candidate")
        )

    gaps = {case: differs.gap for case, differs in result.differences.items()}
    result.measure("logprob_gap", max((gap for gap in gaps.values() if gap is not None), default=0.0))
    if variant.exact:
        result.bars["differences"] = at_most(0)
        if result.differences:
            why = "" if repeats else "the candidate does not even repeat itself; "
            widest = max(math.inf if gap is None else gap for gap in gaps.values())
            if repeats and other_build and widest <= min(_NEAR_TIE, variant.tolerances.logprob):
                why = (
                    f"two different builds part only at near ties ({widest:.3f} nats at most), as those do that round "
                    f"differently; {how_to_accept(launch)}; "
                )
            result.on_miss["differences"] = shown(next(iter(result.differences)), why)
        return
    tolerance = variant.tolerances.logprob
    result.notes.append(f"not exact: parity is judged by logprobs, within {tolerance:g} nats")
    result.bars |= {"logprob_gap": at_most(tolerance), "logprob_drift": at_most(tolerance)}
    if unbounded := [case for case, gap in gaps.items() if gap is None]:
        result.findings.append(shown(unbounded[0], ""))
    elif gaps:
        result.on_miss["logprob_gap"] = shown(max(gaps, key=lambda case: gaps[case] or 0.0), "")
