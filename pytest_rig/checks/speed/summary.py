"""Turns a speed comparison's samples and ratios into verdicts, metrics and tables. Everything here is pure.

A verdict is withheld if something other than the candidate's speed would explain it. A flagged sample is kept, and
counts as such an explanation if one side alone is flagged in half the pairs or more. A flag on the baseline then
withholds a pass. Throttling or a foreign process on the candidate's side withholds `slower`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from pytest_rig.checks.common.greedy import difference
from pytest_rig.checks.common.tools import untested_difference
from pytest_rig.checks.speed.samples import DEGRADED, FOREIGN, THROTTLED, Rounds, Side, SpeedCase
from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.stats.occasional import Certainty, Occasional
from pytest_rig.stats.ratio import Ratio, Speed
from pytest_rig.stats.sequential import Track

measures(
    speed_ratio=Measure("ratio", Cause.SLOWER),
    speed_ratio_low=Measure("ratio", Cause.SLOWER),
    speed_ratio_high=Measure("ratio", Cause.SLOWER),
    speed_loss_not_ruled_out=Measure(),
    speed_depth=Measure("tokens"),
    client_prefill_rate=Measure("t/s"),
    client_decode_rate=Measure("t/s"),
    pairs=Measure(),
    pairs_side_by_side=Measure(),
    flagged_samples=Measure(),
)

Row = dict[str, Any]
_PASSING = (Speed.FASTER, Speed.EQUIVALENT)
_WORST_FIRST = (Speed.SLOWER, Speed.INCONCLUSIVE, Speed.FASTER, Speed.EQUIVALENT)
_BOTH_UNOPTIMISED = (
    "both builds are unoptimised (`builtin`, --quick or Debug): their kernels run at full speed, "
    "but a change in the code around them weighs more than in an optimised build"
)


@dataclass
class SpeedResult(Result):
    ratios: dict[str, dict[str, Ratio]] = field(default_factory=dict, repr=False)
    """By candidate, then by metric: `ratios["candidate"]["prefill 512"]`."""


def track_name(side: Side, case: SpeedCase) -> str:
    """The name under which a race follows one case of one candidate."""
    return f"{side.name}: {case}"


def tracks_of(candidates: Sequence[Side], cases: Sequence[SpeedCase]) -> dict[str, Track]:
    """An empty track for each case of each candidate."""
    tracks = {}
    for side in candidates:
        for case in cases:
            tracks[track_name(side, case)] = Track(case.request, case.higher_is_better, side.name)
    return tracks


def sample_rows(sides: Sequence[Side], cases: Sequence[SpeedCase]) -> list[Row]:
    """The table `samples`: a row for each case that each boot was timed on, in the order of the boots."""
    rows: list[Row] = []
    for side in sides:
        for pair, sample in enumerate(side.samples, 1):
            for case in cases:
                if case not in sample.rounds:
                    continue
                row = {
                    "boot": sample.boot,
                    "pair": pair,
                    "variant": side.name,
                    "metric": str(case),
                    "server": _median_if_timed(sample.by_server, case),
                    "client": _median_if_timed(sample.by_client, case),
                    "rounds": len(sample.rounds[case]),
                    "flags": ", ".join(sorted(sample.flags)),
                }
                rows.append(row)
    return sorted(rows, key=lambda row: row["boot"])


def _median_if_timed(rounds: Rounds, case: SpeedCase) -> float | None:
    return median(rounds[case]) if case in rounds else None


def conclude(
    result: SpeedResult,
    sides: Sequence[Side],
    cases: Sequence[SpeedCase],
    ratios: Mapping[str, Ratio],
    margin: float,
    limit: str,
    occasional: Mapping[str, Sequence[Occasional]] | None = None,
) -> None:
    """Fills in the result of a finished comparison. The first side is the reference.

    `ratios` are by `track_name`, and `limit` names the setting that allowed no more pairs.
    `occasional` is by the candidate's name.
    """
    reference, *candidates = sides
    rows = []
    for side in candidates:
        result.ratios[side.name] = {}
        suffix = f", {side.name}" if len(candidates) > 1 else ""
        for case in cases:
            ratio = _withhold_if_doubtful(ratios[track_name(side, case)], reference, side)
            result.ratios[side.name][str(case)] = ratio
            rows.append(_ratio_row(reference, side, case, ratio, margin))
            _measure(result, side, case, ratio, suffix)
        if side.is_unoptimised and reference.is_unoptimised:
            result.notes.append(_BOTH_UNOPTIMISED)
        elif side.is_unoptimised:
            result.notes.append(f"{side.name} is an unoptimised build (`builtin`, --quick or Debug), and so slower")
    result.tables["ratios"] = rows
    if len(candidates) > 1:
        result.tables["variants"] = [_variant_row(side, cases, result.ratios.get(side.name, {})) for side in sides]
    result.measure("pairs", len(reference.samples))
    result.measure("speed_depth", max(case.depth for case in cases) or None)
    _report_flags(result, sides)
    for side in candidates:
        for slowdown in (occasional or {}).get(side.name, ()):
            _report_occasional(result, reference, side, slowdown, limit)
    _add_findings(result, cases, len(reference.samples), limit)


def _withhold_if_doubtful(ratio: Ratio, reference: Side, side: Side) -> Ratio:
    """The ratio, made inconclusive if something other than the candidate's speed would explain its verdict."""
    doubt = None
    if ratio.verdict in _PASSING:
        doubt = _doubt_about_a_pass(reference, side)
    elif ratio.verdict is Speed.SLOWER:
        flags = _one_sided_flags(side, reference, {THROTTLED, FOREIGN})  # a degraded boot is the candidate's own doing
        if flags:
            doubt = f"{side.name} alone was flagged: {flags}"
    if doubt is None:
        return ratio
    reason = f"it would be {ratio.verdict}, but {doubt}"
    return dataclasses.replace(ratio, verdict=Speed.INCONCLUSIVE, reason=reason, settled=True)


def _doubt_about_a_pass(reference: Side, side: Side) -> str | None:
    """Why the candidate could look as fast as the reference without being so, or None."""
    if reference.is_unoptimised and not side.is_unoptimised:
        problem = f"{reference.name} is an unoptimised build (`builtin`, --quick or Debug), and {side.name} is not"
        return f"{problem}; build both alike, with `pytest-rig setup`"
    if side.answer_tolerance is not None and reference.answer and side.answer:
        differs = difference(reference.answer, side.answer)
        if differs and (differs.gap is None or differs.gap > side.answer_tolerance):
            return f"{side.name} gives another answer, {differs}; if it is meant to, set `exact = false`"
    untested = untested_difference("llama-bench", reference.left_out, side.left_out)
    if untested:
        return untested.message
    flags = _one_sided_flags(reference, side, {THROTTLED, FOREIGN, DEGRADED})
    if flags:
        return f"{reference.name} alone was flagged: {flags}"
    return None


def _one_sided_flags(side: Side, other: Side, among: set[str], least_share: float = 0.5) -> str:
    """The flags that only `side` has, if that is so in that share of the pairs. An interval bears a few outliers."""
    flags: set[str] = set()
    pairs = 0
    for own, others in zip(side.samples, other.samples, strict=True):
        only_own = (own.flags - others.flags) & among
        if only_own:
            flags |= only_own
            pairs += 1
    return ", ".join(sorted(flags)) if pairs >= least_share * len(side.samples) else ""


def _share_of_speed(case: SpeedCase, ratio: float) -> float:
    """A ratio of candidate over reference, turned so that less than 1 is slower for a time too."""
    return ratio if case.higher_is_better else 1 / ratio


def _loss_not_ruled_out(case: SpeedCase, ratio: Ratio) -> float | None:
    """The largest share of its speed that the candidate may have lost."""
    if ratio.low is None or ratio.high is None:
        return None
    worst = ratio.low if case.higher_is_better else ratio.high
    return max(0.0, 1 - _share_of_speed(case, worst))


def _report_occasional(result: SpeedResult, reference: Side, side: Side, slowdown: Occasional, limit: str) -> None:
    """Fails a slowdown in some requests or boots that is shown. One that is only likely leaves the result open."""
    message = (
        f"{slowdown.struck} of {slowdown.among} {slowdown.of} of {side.name} were far slower than its others, "
        f"against {slowdown.baseline_struck} of {reference.name}; that costs it {slowdown.lost:.0%} of its speed"
    )
    cases = [name.removeprefix(f"{side.name}: ") for name in slowdown.tracks]
    lines = [f"seen in {', '.join(cases)}"]
    whose = f"[{side.name}]" if len(result.ratios) > 1 else ""
    flags = _one_sided_flags(side, reference, {THROTTLED, FOREIGN}, least_share=0)
    verdicts = {ratio.verdict for ratio in result.ratios[side.name].values()}
    if slowdown.certainty is Certainty.SHOWN and not flags:
        key = f"slow-{slowdown.of}{whose}"
        is_cut_short = Speed.INCONCLUSIVE in verdicts
        result.find(Cause.SLOWER, message, lines=lines, key=key, size=slowdown.lost, cut_short=is_cut_short)
    elif slowdown.certainty in (Certainty.UNLIKELY, Certainty.POSSIBLE):
        result.notes.append(f"{message}, which may be chance")
    else:
        doubt = f"{side.name} alone was flagged: {flags}" if flags else f"more boots would tell (raise {limit})"
        message += f". That may be the host's doing: {doubt}"
        result.find(None, message, lines=lines, key=f"slow-{slowdown.of}-undecided{whose}", size=slowdown.lost)


def _median_of_boots(side: Side, case: SpeedCase) -> float | None:
    """None if no boot got as far as this case."""
    values = [sample[case] for sample in side.samples if case in sample.rounds]
    return median(values) if values else None


def _ratio_row(reference: Side, side: Side, case: SpeedCase, ratio: Ratio, margin: float) -> Row:
    return {
        "metric": str(case),
        "variant": side.name,
        "ratio": ratio.ratio,
        "low": ratio.low,
        "high": ratio.high,
        "not_ruled_out": _loss_not_ruled_out(case, ratio),
        "verdict": ratio.verdict,
        "depth": case.depth,
        "pairs": ratio.pairs,
        "margin": margin,
        "more_boots": ratio.more_boots,
        "reference": _median_of_boots(reference, case),
        "value": _median_of_boots(side, case),
        "unit": "s" if case.kind == "ttft" else "t/s",
    }


def _variant_row(side: Side, cases: Sequence[SpeedCase], ratios: dict[str, Ratio]) -> Row:
    """A side's row of the table `variants`: its first prefill, its first decode and its worst verdict.

    The reference has no `ratios`.
    """
    row: Row = {"variant": side.name, "commit": side.commit, "kv": side.kv_types}
    for kind, column in (("prefill", "pp"), ("decode", "tg")):
        of_this_kind = [case for case in cases if case.kind == kind]
        if not of_this_kind:
            continue
        case = of_this_kind[0]
        ratio = ratios[str(case)].ratio if ratios else 1.0
        row[f"{column}/s"] = round(_median_of_boots(side, case) or 0, 2)
        row[f"{column} ratio"] = None if ratio is None else round(ratio, 3)
    verdicts = [ratio.verdict for ratio in ratios.values()]
    row["verdict"] = min(verdicts, key=_WORST_FIRST.index) if verdicts else "reference"
    return row


def _measure(result: Result, side: Side, case: SpeedCase, ratio: Ratio, suffix: str) -> None:
    """Adds a case's ratio, and the candidate's own rate or time. `suffix` tells several candidates apart."""
    result.measure("speed_ratio", ratio.ratio, of=f"{case}{suffix}")
    result.measure("speed_ratio_low", ratio.low, of=f"{case}{suffix}")
    result.measure("speed_ratio_high", ratio.high, of=f"{case}{suffix}")
    result.measure("speed_loss_not_ruled_out", _loss_not_ruled_out(case, ratio), of=f"{case}{suffix}")
    if case.is_fitted and case.size:  # a bar on the plain rate would cover this one too, which it was not meant for
        return
    name = "ttft" if case.kind == "ttft" else f"{case.kind}_rate"
    of = f"{case.size}{suffix}" or None
    # A value of 0 means that the clock could not tell, which must leave no metric.
    result.measure(name, _median_of_boots(side, case) or None, of=of)
    if case.kind != "ttft" and case in side.samples[0].by_client:
        by_client = [median(sample.by_client[case]) for sample in side.samples if case in sample.by_client]
        result.measure(f"client_{name}", median(by_client) or None, of=of)


def _report_flags(result: Result, sides: Sequence[Side]) -> None:
    """Counts and notes the flagged samples, and notes the launch's flags that llama-bench did not get."""
    flagged = 0
    left_out = []
    for side in sides:
        flags = []
        for sample in side.samples:
            flags += sorted(sample.flags)
            flagged += bool(sample.flags)
        for flag in sorted(set(flags)):
            result.notes.append(f"flagged in {flags.count(flag)} of {len(side.samples)} boots of {side.name}: {flag}")
        left_out += [option.spelling for option in side.left_out]
    result.measure("flagged_samples", flagged)
    if left_out:
        result.notes.append(f"llama-bench ran without {', '.join(dict.fromkeys(left_out))}")


def _add_findings(result: SpeedResult, cases: Sequence[SpeedCase], pairs: int, limit: str) -> None:
    """Fails each ratio that is slower. With none, any undecided ratios together make the result inconclusive."""
    slower = []
    undecided = {}
    for name, ratios in result.ratios.items():
        for case in cases:
            ratio = ratios[str(case)]
            if ratio.verdict is Speed.SLOWER:
                slower.append((name, case, ratio))
            elif ratio.verdict is Speed.INCONCLUSIVE:
                undecided[f"{case} of {name}"] = ratio

    for name, case, ratio in slower:
        assert ratio.ratio is not None  # a verdict always has its figures
        key = f"speed[{case}]" if len(result.ratios) == 1 else f"speed[{case}, {name}]"
        loss = 1 - _share_of_speed(case, ratio.ratio)
        where = f" ({case.depth} tokens)" if case.is_fitted and case.depth else ""
        message = f"{case}{where} of {name} has lost {loss:.0%} of its speed: {ratio.figures}"
        result.find(Cause.SLOWER, message, key=key, size=loss, cut_short=bool(undecided))

    if undecided and not any(finding.cause for finding in result.findings):
        total = len(cases) * len(result.ratios)
        message = f"{len(undecided)} of {total} ratios are undecided after {pairs} pair(s) of boots"
        message += _advice(list(undecided.values()), limit)
        lines = [f"{metric} is {ratio}" for metric, ratio in undecided.items()]
        result.find(None, message, lines=lines, key="speed-undecided", size=len(undecided))


def _advice(undecided: Sequence[Ratio], limit: str) -> str:
    """What would decide these ratios, as the end of a sentence. More boots are advised only where they would."""
    if any(ratio.settled for ratio in undecided):
        return "; more boots alone would not decide them, for the reasons below"
    forecasts = [ratio.more_boots for ratio in undecided if ratio.more_boots]
    if len(forecasts) < len(undecided):
        return f"; they need more boots (raise {limit})"
    return f"; about {max(forecasts)} more boots would decide them (raise {limit})"
