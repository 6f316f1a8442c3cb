"""A finished speed comparison as a result: which verdicts stand, and its metrics and tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from pytest_rig.checks.common.greedy import difference
from pytest_rig.checks.common.tools import untested_difference
from pytest_rig.checks.parity.answers import variant_of
from pytest_rig.checks.speed.pairs import DEGRADED, FOREIGN, THROTTLED, Side
from pytest_rig.checks.speed.workload import Rounds, SpeedCase
from pytest_rig.config.checks import Workload
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.stats.ratio import Ratio, Speed

measures(
    speed_ratio=Measure("ratio", Cause.SLOWER),
    speed_ratio_low=Measure("ratio", Cause.SLOWER),
    speed_ratio_high=Measure("ratio", Cause.SLOWER),
    client_prefill_rate=Measure("t/s"),
    client_decode_rate=Measure("t/s"),
    pairs=Measure(),
    pairs_side_by_side=Measure(),
    flagged_samples=Measure(),
)

Row = dict[str, Any]
_BAD_BOOT = 0.8


@dataclass
class SpeedResult(Result):
    ratios: dict[str, dict[str, Ratio]] = field(default_factory=dict, repr=False)
    """By candidate, then by metric: `ratios["candidate"]["prefill 512"]`."""


def sample_rows(sides: Sequence[Side], cases: Sequence[SpeedCase]) -> list[Row]:
    rows: list[Row] = [
        {"boot": sample.boot, "pair": pair, "variant": side.name, "metric": str(case)}
        | {"server": _middle(sample.by_server, case), "client": _middle(sample.by_client, case)}
        | {"rounds": len(sample.rounds[case]), "flags": ", ".join(sorted(sample.flags))}
        for side in sides
        for pair, sample in enumerate(side.samples, 1)
        for case in cases
        if case in sample.rounds
    ]
    return sorted(rows, key=lambda row: row["boot"])


def _middle(rounds: Rounds, case: SpeedCase) -> float | None:
    return median(rounds[case]) if case in rounds else None


def conclude(
    result: SpeedResult,
    sides: Sequence[Side],
    work: Workload,
    cases: Sequence[SpeedCase],
    found: Mapping[str, Ratio],
    limit: str,
) -> None:
    """`limit` names the setting that allows no more pairs."""
    reference, *candidates = sides
    rows = []
    for side in candidates:
        doubts = dict(_doubts(reference, side))
        ratios = result.ratios[side.name] = {}
        for case in cases:
            ratio = found[f"{side.name}: {case}"]
            if doubt := doubts.get(ratio.verdict):
                reason = f"it would be {ratio.verdict}, but {doubt}"
                ratio = dataclasses.replace(ratio, verdict=Speed.INCONCLUSIVE, reason=reason)
            ratios[str(case)] = ratio
            result.notes += _bad_boots(reference, side, case, ratio)
            rows.append(_ratio_row(reference, side, case, ratio, work.margin))
            _measure(result, side, case, ratio, f", {side.name}" if len(candidates) > 1 else "")
    result.tables["ratios"] = rows
    if len(candidates) > 1:
        result.tables["variants"] = [_variant_row(side, cases, result.ratios.get(side.name, {})) for side in sides]
    result.measure("pairs", len(reference.samples))
    result.measure("flagged_samples", sum(bool(sample.flags) for side in sides for sample in side.samples))
    result.notes += _notes(sides)
    _find(result, len(reference.samples), limit)


def _doubts(reference: Side, side: Side) -> Iterator[tuple[Speed, str]]:
    """Verdicts that something other than the candidate's speed would explain, with that explanation."""
    passing = (Speed.FASTER, Speed.EQUIVALENT)
    if flags := _lopsided(reference, side, (THROTTLED, FOREIGN, DEGRADED)):
        yield from ((verdict, f"{reference.name} alone was flagged: {flags}") for verdict in passing)
    if flags := _lopsided(side, reference, (THROTTLED, FOREIGN)):  # a degraded boot is the candidate's own doing
        yield Speed.SLOWER, f"{side.name} alone was flagged: {flags}"
    if untested := untested_difference("llama-bench", reference.left_out, side.left_out):
        yield from ((verdict, untested.message) for verdict in passing)

    variant = variant_of(side.launch)
    if variant.exact and side.launch.model == reference.launch.model and reference.answer and side.answer:
        differs = difference(reference.answer, side.answer)
        if differs and (differs.gap is None or differs.gap > variant.tolerances.logprob):
            why = f"{side.name} gives another answer, {differs}; if it is meant to, set `exact = false`"
            yield from ((verdict, why) for verdict in passing)


def _lopsided(side: Side, other: Side, flags: Sequence[str]) -> str:
    """The flags that only `side` has, in half the pairs or more. Fewer are outliers, which the interval bears."""
    pairs = zip(side.samples, other.samples, strict=True)
    alone = [only for mine, theirs in pairs if (only := (mine.flags - theirs.flags) & set(flags))]
    return ", ".join(sorted(set().union(*alone))) if 2 * len(alone) >= len(side.samples) else ""


def _bad_boots(reference: Side, side: Side, case: SpeedCase, ratio: Ratio) -> Iterator[str]:
    """Those that a pass has set aside. They may be the machine's doing, or a fault that strikes now and then."""
    samples = zip(reference.samples, side.samples, strict=True)
    pairs = [(old[case], new[case]) for old, new in samples if case in new.rounds]
    count = sum(old < _BAD_BOOT * new if case.kind == "ttft" else new < _BAD_BOOT * old for old, new in pairs)
    if count and ratio.verdict in (Speed.FASTER, Speed.EQUIVALENT):
        yield f"{case} of {side.name} passes, but lost over a fifth in {count} of {len(pairs)} pairs"


def _typical(side: Side, case: SpeedCase) -> float:
    return median(sample[case] for sample in side.samples if case in sample.rounds)


def _ratio_row(reference: Side, side: Side, case: SpeedCase, ratio: Ratio, margin: float) -> Row:
    return {
        "metric": str(case),
        "variant": side.name,
        **{key: getattr(ratio, key) for key in ("ratio", "low", "high", "verdict", "pairs")},
        "margin": margin,
        "more_boots": ratio.more_boots,
        "reference": _typical(reference, case),
        "value": _typical(side, case),
        "unit": "s" if case.kind == "ttft" else "t/s",
    }


def _variant_row(side: Side, cases: Sequence[SpeedCase], ratios: dict[str, Ratio]) -> Row:
    """The rates are those of the first prefill and the first decode; the verdict is the worst of all."""
    row: Row = {"variant": side.name, "commit": side.commit, "kv": side.kv}
    for kind, column in (("prefill", "pp"), ("decode", "tg")):
        if case := next((case for case in cases if case.kind == kind), None):
            row[f"{column}/s"] = round(_typical(side, case), 2)
            ratio = ratios[str(case)].ratio if ratios else 1.0
            row[f"{column} ratio"] = ratio and round(ratio, 3)
    verdicts = {ratio.verdict for ratio in ratios.values()}
    worst_first = (Speed.SLOWER, Speed.INCONCLUSIVE, Speed.FASTER, Speed.EQUIVALENT)
    return row | {"verdict": next((verdict for verdict in worst_first if verdict in verdicts), "reference")}


def _measure(result: Result, side: Side, case: SpeedCase, ratio: Ratio, suffix: str) -> None:
    for name, value in (("speed_ratio", ratio.ratio), ("speed_ratio_low", ratio.low), ("speed_ratio_high", ratio.high)):
        result.measure(name, value, of=f"{case}{suffix}")
    name = "ttft" if case.kind == "ttft" else f"{case.kind}_rate"
    result.measure(name, _typical(side, case) or None, of=f"{case.size}{suffix}")
    if case.kind != "ttft" and case in side.samples[0].by_client:
        by_client = median(median(sample.by_client[case]) for sample in side.samples if case in sample.by_client)
        result.measure(f"client_{name}", by_client or None, of=f"{case.size}{suffix}")


def _notes(sides: Sequence[Side]) -> Iterator[str]:
    for side in sides:
        for flag in sorted({flag for sample in side.samples for flag in sample.flags}):
            count = sum(flag in sample.flags for sample in side.samples)
            yield f"flagged in {count} of {len(side.samples)} boots of {side.name}: {flag}"
    if left_out := dict.fromkeys(flag.spelling for side in sides for flag in side.left_out):
        yield f"llama-bench ran without {', '.join(left_out)}"


def _find(result: SpeedResult, pairs: int, limit: str) -> None:
    ratios = [(name, case, ratio) for name, of in result.ratios.items() for case, ratio in of.items()]
    for name, case, ratio in ratios:
        if ratio.verdict is Speed.SLOWER:
            result.find(Cause.SLOWER, f"{case} of {name} is {ratio}")
    undecided = [(name, case, ratio) for name, case, ratio in ratios if ratio.verdict is Speed.INCONCLUSIVE]
    if undecided and not result.findings:
        message = f"{len(undecided)} of {len(ratios)} ratios are undecided after {pairs} pair(s) of boots"
        if more := max(ratio.more_boots or 0 for *_, ratio in undecided):
            message += f"; about {more} more boots would decide them (raise {limit})"
        result.find(None, message, lines=[f"{case} of {name} is {ratio}" for name, case, ratio in undecided])
