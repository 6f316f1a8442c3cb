"""A/B on speed: pairs of boots in balanced order, until the ratios are decided or the time is up.

With `source = "llama-bench"`, one run of that tool counts as a boot. It runs in the server's place, over the same
workers and under the same floor, and measures neither TTFT nor concurrency. Flags that it does not take are left out,
so a comparison cannot pass if the sides differ in one of those.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from pydantic import ValidationError

from pytest_rig.checks.common.comparison import compare
from pytest_rig.checks.parity.answers import Strictness
from pytest_rig.checks.speed.one_core import wants_one_core
from pytest_rig.checks.speed.pairs import Pairs, bench_once
from pytest_rig.checks.speed.samples import Side, SpeedCase, cases_of, within_context
from pytest_rig.checks.speed.shared import SharedSpeed
from pytest_rig.checks.speed.summary import SpeedResult, conclude, sample_rows, track_name, tracks_of
from pytest_rig.config.checks import Workload
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import InputError, NotApplicable
from pytest_rig.judge.bars import kind_of
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.neighbours import Crowded, Neighbours, why_apart
from pytest_rig.runtime.rig import Rig
from pytest_rig.stats.ratio import Terms, boot_order
from pytest_rig.stats.sequential import Race, log_ratios

_FOR_PAIRS = 0.9
"""Of the time allowed. The rest is for a last pair that takes longer than the others."""


class WorkloadChanges(TypedDict, total=False):
    """The keys of the rig's `perf` table that a call of `speed` can replace."""

    source: Literal["server", "llama-bench"]
    prefill: Sequence[int]
    generated: int
    depths: Sequence[int]
    concurrency: Sequence[int]
    repeats: int
    margin: float | str
    pairs: int
    budget: float | str
    together: bool
    one_core: bool


def speed(
    rig: Rig,
    reference: str | Launch = BASELINE,
    candidates: str | Launch | Sequence[str | Launch] | None = None,
    *,
    metrics: str | Sequence[str] | None = None,
    cell: str | None = None,
    **changes: Unpack[WorkloadChanges],
) -> SpeedResult:
    """Boots the reference and the candidates in pairs, and fails each metric that a candidate is shown to lose.

    Each side is a variant's name or a `rig.plan(...)`. The rest defaults to the rig's `perf` table. `metrics` picks
    among prefill, decode and ttft; `changes` are further keys of that table, such as `margin`.
    """
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    perf = rig.config.perf
    if isinstance(candidates, str | Launch):
        candidates = [candidates]
    launches = []
    for side in (reference, *(candidates or perf.candidates)):
        launches.append(rig.plan(side, cell) if isinstance(side, str) else side)

    settings = {**perf.changes(launches[1].cell), **changes}
    if metrics is not None:
        settings["metrics"] = [metrics] if isinstance(metrics, str) else metrics
    work = _workload(settings)

    if perf.shared_boots and _can_share_boots(reference, launches, work):
        comparison = SharedSpeed(launches, _sides(launches), work).comparison()
        (shared,) = compare(rig, comparison, reference=launches[0], candidate=launches[1])
        assert isinstance(shared, SpeedResult)
        return shared

    # Several gates may ask for the same comparison, which can take half an hour.
    key = fingerprint([[launch.key for launch in launches], work.model_dump()])
    known = rig.session.shared_results.get(key, rig.test)
    if isinstance(known, SpeedResult):
        rig.test.notes.append("this comparison was made earlier in the run")
        return dataclasses.replace(known, tables={}, notes=[])
    result = _compare(rig, launches, work)
    rig.session.shared_results.put(key, rig.test, result)
    return result


def _can_share_boots(reference: str | Launch, launches: Sequence[Launch], work: Workload) -> bool:
    """Whether this asks only if one candidate's server is slower than the baseline's.

    Any other question, such as a bar on the interval, needs as many boots as it takes.
    """
    bars = launches[1].rig.bars_of(launches[1].cell)
    has_bar_on_interval = any(kind_of(name) in ("speed_ratio_low", "speed_ratio_high") for name in bars)
    return reference == BASELINE and len(launches) == 2 and work.source == "server" and not has_bar_on_interval


def _compare(rig: Rig, launches: Sequence[Launch], work: Workload) -> SpeedResult:
    """Times the launches against the first of them, until every ratio is decided or a limit is reached."""
    perf = rig.config.perf
    candidate = launches[1]
    one_core = wants_one_core(work, launches)
    work = _within_context(rig, candidate, work)
    cases = cases_of(work)

    sides = _sides(launches)
    title = f"Speed of {', '.join(side.name for side in sides[1:])} against {sides[0].name}"
    result = SpeedResult(title, launch=candidate, label="" if work.source == "server" else work.source)
    rig.test.add(result)
    terms = Terms(work.margin, work.pairs, family=len(cases) * len(sides[1:]) * len(perf.gated_cells))
    budget = min(work.budget, rig.time_allowed * _FOR_PAIRS)
    end = time.monotonic() + budget

    launch_of_side = {side.name: launch for side, launch in zip(sides, launches, strict=True)}
    pairs = Pairs(rig, launch_of_side, work, cases, one_core=one_core)
    wants_side_by_side = work.together and work.source == "server"
    why_in_turn = None
    if wants_side_by_side:
        rig.session.take()
        why_in_turn = why_apart(rig.session, launches)
        if why_in_turn is None:
            pairs.neighbours = Neighbours(rig.session)
    try:
        race = _race(rig, pairs, sides, work, cases, terms, end)
    except Crowded as crowded:
        why_in_turn = str(crowded)
        pairs.neighbours = None
        pairs.taken_side_by_side = 0
        race = _race(rig, pairs, sides, work, cases, terms, end)
    finally:
        result.tables["samples"] = sample_rows(sides, cases)

    ratios = {name: track.ratio for name, track in race.tracks.items()}
    conclude(result, sides, cases, ratios, work.margin, _limit_reached(work, race.pairs, budget), race.occasional)
    result.measure("pairs_side_by_side", pairs.taken_side_by_side)
    if wants_side_by_side and not pairs.taken_side_by_side:
        result.notes.append(f"the sides were booted in turn: {why_in_turn or 'together they might breach a floor'}")
    if one_core:
        result.notes.append("on a Linux host, both sides were pinned to the same core while timed (perf.one_core)")
    return result


def _limit_reached(work: Workload, pairs: int, budget: float) -> str:
    """The setting that would have to be raised for more pairs."""
    if pairs >= work.pairs:
        return "perf.pairs"
    if budget < work.budget:
        return "--rig-deadline"
    return "perf.budget"


def _within_context(rig: Rig, launch: Launch, work: Workload) -> Workload:
    """The workload without those default prompts that a slot cannot hold. Lengths that were given stay.

    The boot that tells the slot's size is not wasted: it serves in the first pair.
    """
    if "prefill" in work.model_fields_set or work.source != "server":
        return work
    return within_context(work, rig.session.any_boot(launch, rig.test).slot_context)


def _workload(settings: dict[str, Any]) -> Workload:
    """Validates the settings of a call of `speed`. Unlike in rigs.toml, a budget may be a plain number of seconds."""
    if isinstance(settings.get("budget"), int | float):
        settings = settings | {"budget": f"{settings['budget']} s"}
    try:
        return Workload.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        # An unknown key is named in the context, and a bad value by its place. The one check with neither is of source.
        key = first.get("ctx", {}).get("key") or next(iter(first["loc"]), "source")
        raise InputError(f"speed({key}=...): {first['msg'].removeprefix('Value error, ')}") from None


def _sides(launches: Sequence[Launch]) -> list[Side]:
    """An empty side for each launch, named for its variant. Launches of the same variant are numbered."""
    variants = [launch.variant for launch in launches]
    sides = []
    for number, launch in enumerate(launches, 1):
        side = Side(launch.variant if variants.count(launch.variant) == 1 else f"{launch.variant} {number}")
        strictness = Strictness.of(launches[0], launch)
        if strictness.exact and launch.model == launches[0].model:
            side.answer_tolerance = strictness.tolerances.logprob
        sides.append(side)
    return sides


def _race(
    rig: Rig, pairs: Pairs, sides: Sequence[Side], work: Workload, cases: Sequence[SpeedCase], terms: Terms, end: float
) -> Race:
    """Takes pairs from the start, until the race is over. `end` is the budget's end on the monotonic clock."""
    tracks = tracks_of(sides[1:], cases)
    for side in sides:
        side.samples.clear()
        if work.source == "llama-bench":  # it shows no output, so a server must first show that the output is sound
            pairs.boot(side)
    race = Race(tracks, terms, end - time.monotonic(), _fixed_rounds(work), ends_at_a_loss=len(sides) == 2)

    # The side that is alive already goes first, which saves a boot.
    live = rig.session.live
    lineup = sorted(sides, key=lambda side: live is None or pairs.launches[side.name].key != live.launch.key)
    say = functools.partial(_say_open_intervals, rig, race, with_sides=len(sides) > 2)
    while not race.is_over:
        start = time.monotonic()
        order = boot_order(race.pairs, lineup)
        if work.source == "server":
            seconds_of_rounds = pairs.take(order, race, say)
        else:
            seconds_of_rounds = _take_with_llama_bench(rig, order, pairs.launches, work, cases)
        _record_progress(rig, order, cases, pair=race.pairs + 1)
        race.add(_last_log_ratios(sides, cases, race), seconds_of_rounds, time.monotonic() - start)
    return race


def _fixed_rounds(work: Workload) -> int | None:
    """The rounds of each request in a pair, or None if the race is to choose them."""
    if work.source == "llama-bench":
        return 1  # the tool repeats by itself, and we take its median
    return work.repeats if "repeats" in work.model_fields_set else None


def _take_with_llama_bench(
    rig: Rig, order: Sequence[Side], launches: Mapping[str, Launch], work: Workload, cases: Sequence[SpeedCase]
) -> dict[Hashable, float]:
    """Adds a sample to each side. The seconds of its rounds are 0, since they cannot be told from its boot's."""
    for side in order:
        side.samples.append(bench_once(rig, side, launches[side.name], work, cases))
    return dict.fromkeys(cases, 0.0)


def _last_log_ratios(sides: Sequence[Side], cases: Sequence[SpeedCase], race: Race) -> dict[str, list[float]]:
    """The log ratio of each round of the last pair, for each track that is still open."""
    reference = sides[0].samples[-1]
    logs = {}
    for side in sides[1:]:
        for case in cases:
            if track_name(side, case) in race.open:
                logs[track_name(side, case)] = log_ratios(reference.rounds[case], side.samples[-1].rounds[case])
    return logs


def _record_progress(rig: Rig, sides: Sequence[Side], cases: Sequence[SpeedCase], pair: int) -> None:
    """Writes each side's last sample to disk, so that a run that is killed still shows it."""
    for side in sides:
        sample = side.samples[-1]
        values = {str(case): sample[case] for case in cases if case in sample.rounds}
        rig.test.progress("sample", pair=pair, variant=side.name, values=values, flags=sorted(sample.flags))


def _say_open_intervals(rig: Rig, race: Race, *, with_sides: bool) -> None:
    """Shows the pair's number, and the intervals that are not decided yet."""
    parts = [f"pair {race.pairs + 1}"]
    for name, track in race.open.items():
        if track.ratio.low is not None:
            shown = name if with_sides else name.partition(": ")[2]
            parts.append(f"{shown} {track.ratio.low:.2f}-{track.ratio.high:.2f}")
    rig.test.say(", ".join(parts))
