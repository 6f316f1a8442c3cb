"""A/B on speed: pairs of boots in balanced order, until the ratios are decided or the time is up."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypedDict, Unpack

from pydantic import ValidationError

from pytest_rig.checks.speed.one_core import wants_one_core
from pytest_rig.checks.speed.pairs import Pairs, Side, bench_once
from pytest_rig.checks.speed.side_by_side import Company, Crowded, why_apart
from pytest_rig.checks.speed.summary import SpeedResult, conclude, sample_rows
from pytest_rig.checks.speed.workload import LEAD_IN, SpeedCase, cases_of
from pytest_rig.config.checks import Workload
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import InputError, NotApplicable
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.rig import Rig
from pytest_rig.stats.ratio import Terms, boot_order
from pytest_rig.stats.sequential import Race, Track, log_ratios


class WorkloadChanges(TypedDict, total=False):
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
    """Each side is a variant's name or a `rig.plan(...)`. The rest defaults to the rig's `perf` table.

    `metrics` picks among prefill, decode and ttft; `changes` are further keys of that table, such as `margin`.
    """
    perf = rig.config.perf
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    others = [candidates] if isinstance(candidates, str | Launch) else candidates or perf.candidates
    sides = _sides([rig.plan(side, cell) if isinstance(side, str) else side for side in (reference, *others)])
    chosen = {} if metrics is None else {"metrics": [metrics] if isinstance(metrics, str) else metrics}
    work = _workload({**perf.changes(sides[1].launch.cell), **changes, **chosen})
    key = fingerprint([[side.launch.key for side in sides], work.model_dump()])
    known = rig.session.shared_results.get(key, rig.test)
    if isinstance(known, SpeedResult):
        rig.test.notes.append("this comparison was made earlier in the run")
        return dataclasses.replace(known, tables={}, notes=[])
    one_core = wants_one_core(work, [side.launch for side in sides])
    work = _within_context(rig, sides[1].launch, work)
    cases = cases_of(work) + (_deep_decode(rig, sides[1].launch, work) if perf.deep_decode else [])

    title = f"Speed of {', '.join(side.name for side in sides[1:])} against {sides[0].name}"
    result = SpeedResult(title, launch=sides[1].launch, label="" if work.source == "server" else work.source)
    rig.test.add(result)
    terms = Terms(work.margin, work.pairs, family=len(cases) * len(others) * len(perf.gated_cells))
    budget = min(work.budget, rig.time_allowed * 0.9)
    end, apart = time.monotonic() + budget, _why_apart(rig, sides, work)
    pairs = Pairs(rig, work, cases, None if apart else Company(rig), one_core=one_core)
    try:
        try:
            race = _race(rig, pairs, sides, work, cases, terms, end)
        except Crowded as crowded:
            apart, pairs.company, pairs.side_by_side = str(crowded), None, 0
            race = _race(rig, pairs, sides, work, cases, terms, end)
    finally:
        result.tables["samples"] = sample_rows(sides, cases)
    limit = "perf.pairs" if race.pairs >= work.pairs else "--rig-deadline" if budget < work.budget else "perf.budget"
    conclude(result, sides, work, cases, {name: track.ratio for name, track in race.tracks.items()}, limit)
    result.measure("pairs_side_by_side", pairs.side_by_side)
    if work.together and work.source == "server" and not pairs.side_by_side:
        result.notes.append(f"the sides were booted in turn: {apart or 'together they might breach a floor'}")
    result.notes += ["on a Linux host, both sides were held to the same core while timed (perf.one_core)"] * one_core
    rig.session.shared_results.put(key, rig.test, result)
    return result


def _within_context(rig: Rig, launch: Launch, work: Workload) -> Workload:
    """Leaves out the default prompts that a slot cannot hold. The boot that tells serves in the first pair."""
    if "prefill" in work.model_fields_set or work.source != "server":
        return work
    room = rig.session.any_boot(launch, rig.test).slot_context - max(work.depths) - 1
    return work.model_copy(update={"prefill": tuple(n for n in work.prefill if n < room) or work.prefill[:1]})


def _deep_decode(rig: Rig, launch: Launch, work: Workload) -> list[SpeedCase]:
    """A decode behind the longest prompt, unless the rig names its depths. On an empty cache attention is cheap."""
    if "depths" in work.model_fields_set or "decode" not in work.metrics or work.source != "server":
        return []
    room = rig.session.any_boot(launch, rig.test).slot_context - work.generated - LEAD_IN - 1
    return [SpeedCase("decode", work.generated, min(max(work.prefill), room))] if room > 0 else []


def _why_apart(rig: Rig, sides: Sequence[Side], work: Workload) -> str | None:
    if not work.together or work.source != "server":
        return "the rig says so"
    rig.session.take()
    return why_apart(rig, [side.launch for side in sides])


def _workload(settings: dict[str, Any]) -> Workload:
    settings = {key: f"{v} s" if key == "budget" and isinstance(v, int | float) else v for key, v in settings.items()}
    try:
        return Workload.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = first.get("ctx", {}).get("key") or next(iter(first["loc"]), "source")
        raise InputError(f"speed({key}=...): {first['msg'].removeprefix('Value error, ')}") from None


def _sides(launches: Sequence[Launch]) -> list[Side]:
    names = [launch.variant for launch in launches]
    return [
        Side(name if names.count(name) == 1 else f"{name} {place + 1}", launch)
        for place, (name, launch) in enumerate(zip(names, launches, strict=True))
    ]


def _race(
    rig: Rig, pairs: Pairs, sides: Sequence[Side], work: Workload, cases: Sequence[SpeedCase], terms: Terms, end: float
) -> Race:
    """The tracks are named "SIDE: CASE"."""
    named = {f"{side.name}: {case}": (side, case) for side in sides[1:] for case in cases}
    tracks = {name: Track(case.request, case.kind != "ttft") for name, (_, case) in named.items()}
    for side in sides:
        side.samples.clear()
        if work.source == "llama-bench":  # which shows no output
            pairs.boot(side)
    repeats = 1 if work.source == "llama-bench" else work.repeats if "repeats" in work.model_fields_set else None
    race = Race(tracks, terms, end - time.monotonic(), repeats, one=len(sides) == 2)
    live = rig.session.live
    lineup = sorted(sides, key=lambda side: live is None or side.launch.key != live.launch.key)
    while not race.is_over:
        start, order = time.monotonic(), boot_order(race.pairs, lineup)
        if work.source == "server":
            spent = pairs.take(order, race, lambda: rig.test.say(_standing(race, len(sides) > 2)))
        else:
            spent = _bench(rig, order, work, cases)
        for side in order:
            sample = side.samples[-1]
            values = {str(case): sample[case] for case in cases if case in sample.rounds}
            flags = sorted(sample.flags)
            rig.test.progress("sample", pair=race.pairs + 1, variant=side.name, values=values, flags=flags)
        logs = {
            name: log_ratios(sides[0].samples[-1].rounds[case], side.samples[-1].rounds[case])
            for name, (side, case) in named.items()
            if name in race.open
        }
        race.add(logs, spent, time.monotonic() - start)
    return race


def _bench(rig: Rig, order: Sequence[Side], work: Workload, cases: Sequence[SpeedCase]) -> dict[Hashable, float]:
    """Its time cannot be told from its boot's."""
    for side in order:
        side.samples.append(bench_once(rig, side, work, cases))
    return dict.fromkeys(cases, 0.0)


def _standing(race: Race, with_sides: bool) -> str:
    """The intervals that are still open."""
    shown = (
        f"{name if with_sides else name.partition(': ')[2]} {track.ratio.low:.2f}-{track.ratio.high:.2f}"
        for name, track in race.open.items()
        if track.ratio.low is not None
    )
    return ", ".join([f"pair {race.pairs + 1}", *shown])
