"""Formats numbers, bars and ratios for a reader, and chooses the few figures that head a report."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_rig.judge.bars import kind_of
from pytest_rig.record.model import BarRecord, MetricRecord, TestRecord
from pytest_rig.record.series import metric_kind
from pytest_rig.report.digest import clipped
from pytest_rig.report.files import Row, tables_of

_HEADLINES = {
    "differences": "differences",
    "compared_tokens": "compared",
    "round_trips": "round trips",
    "requests": "requests",
    "kld": "KLD",
    "perplexity": "perplexity",
    "recall": "recall",
    "decode_per_slot": "decode per slot",
    "decode_rate": "decode",
    "prefill_rate": "prefill",
    "depth": "depth",
    "overlap": "overlap",
    "leaks": "leaks",
    "ttft": "first token",
}
"""The kinds of metric that head a report, the most important first, each with the words under which it is shown."""
_UNIT_SUFFIXES = {"": "", "share": "", "ratio": "x", "%": "%"}
"""The units that are not written as a word after the number. A share gets its percent sign with the number."""
_OF_ANOTHER_VARIANT = re.compile(r"\[.*\b(reference|baseline|control)\b")
_RATIO_RANKS = {"slower": 0, "inconclusive": 1}
"""The verdicts of a ratio that are shown before all others."""
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")


def is_number(value: object) -> bool:
    """Whether a value from a table is a finite number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: float, digits: int = 3) -> str:
    """The value to so many significant digits. A larger one is written out whole, as "12,345", not as "1.23e+04"."""
    if 10**digits - 0.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def _amount(value: float, unit: str, digits: int = 3) -> str:
    """The value without its unit's suffix. A share is given as a percentage."""
    if unit == "share":
        return f"{number(100 * value, digits)}%"
    return number(value, digits)


def _suffix(unit: str) -> str:
    return _UNIT_SUFFIXES.get(unit, f" {unit}")


def value_text(metric: MetricRecord) -> str:
    """The metric's value with its unit: "31.3 t/s"."""
    if metric.value is None:
        return "not a number"
    unit = metric.unit
    if unit == "tokens" and metric.value == 1:
        unit = "token"
    # Rounding must not make a value that missed its bar look as if it had met it.
    is_narrow_miss = isinstance(metric, BarRecord) and not metric.holds and _is_near_a_limit(metric.value, metric.bar)
    digits = 7 if is_narrow_miss else 3
    return _amount(metric.value, unit, digits) + _suffix(unit)


def _is_near_a_limit(value: float, bar: str) -> bool:
    """Whether the value is within 1% of a number in the bar's text."""
    limits = [float(match[0]) for match in _NUMBER.finditer(bar)]
    return any(abs(value - limit) <= abs(limit) / 100 for limit in limits)


def limit_text(bar: BarRecord) -> str:
    """The bar's text, with its numbers in the form in which its value is shown: "at least 50%" for a share."""
    return _NUMBER.sub(lambda match: _amount(float(match[0]), bar.unit, 6), bar.bar)


def outcome_text(bar: BarRecord) -> str:
    """Whether the bar was met, and whether that counts towards the verdict."""
    if bar.gating:
        return "holds" if bar.holds else "MISSED"
    return "recorded" if bar.holds else "missed, not gating"


def cell_text(value: object) -> str:
    """A value in a table that a check recorded, as short text."""
    if value is None:
        return ""
    if isinstance(value, float) and math.isfinite(value):
        return number(value, 4)
    return clipped(str(value), 300)


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Every key of the rows, in the order in which they first appear."""
    columns: dict[str, None] = {}
    for row in rows:
        columns.update(dict.fromkeys(row))
    return list(columns)


def interval(row: Row, digits: int = 3) -> str:
    """The ratio in a row of a `ratios` table, with its interval: "0.900x (0.850 to 0.950)"."""
    if not is_number(row.get("ratio")):
        return "no ratio"
    if is_number(row.get("low")) and is_number(row.get("high")):
        return f"{row['ratio']:.{digits}f}x ({row['low']:.{digits}f} to {row['high']:.{digits}f})"
    return f"{row['ratio']:.{digits}f}x (no interval)"


def ratios_of(folder: Path, tests: Iterable[TestRecord]) -> list[Row]:
    """The rows of all the tests' `ratios` tables, which are read from the run's folder."""
    ratios = []
    for test in tests:
        for _, rows in tables_of(folder, test, "ratios"):
            ratios += rows
    return ratios


def headlines(folder: Path, tests: Sequence[TestRecord], limit: int) -> list[str]:
    """The tests' most important figures, up to `limit`: missed bars, then A/B ratios, then the main metrics' ranges."""
    bars: list[BarRecord] = []
    ratios: list[Row] = []
    tests_without_ratios = []
    for test in tests:
        for step in test.steps:
            bars += step.bars
        own_ratios = ratios_of(folder, [test])
        ratios += own_ratios
        if not own_ratios:
            tests_without_ratios.append(test)

    missed = _first_miss_of_each_kind(bars)
    lines = [f"{bar.metric} {value_text(bar)} (missed the bar: {limit_text(bar)})" for bar in missed.values()]
    lines += _ratio_lines(ratios)

    metrics = _metrics_by_kind(tests_without_ratios)
    has_headline = bool(lines) or any(kind in _HEADLINES for kind in metrics)
    wanted = _HEADLINES if has_headline else _fallback_headlines(bars)
    for kind, words in wanted.items():
        if kind in metrics and kind not in missed:
            lines.append(f"{words} {_range_text(metrics[kind])}")
    return lines[:limit]


def _first_miss_of_each_kind(bars: Sequence[BarRecord]) -> dict[str, BarRecord]:
    """One missed bar for each kind of metric. Those that count towards the verdict are preferred, and come first."""
    missed: dict[str, BarRecord] = {}
    for bar in sorted(bars, key=lambda bar: not bar.gating):
        if not bar.holds:
            missed.setdefault(kind_of(bar.metric), bar)
    return missed


def _ratio_lines(ratios: Sequence[Row]) -> list[str]:
    """A line for each ratio, the worst verdicts first. A line names its variant only if there are several."""
    has_several_variants = len({str(row.get("variant")) for row in ratios}) > 1
    lines = []
    for row in sorted(ratios, key=lambda row: _RATIO_RANKS.get(str(row.get("verdict")), len(_RATIO_RANKS))):
        name = str(row.get("metric"))
        if has_several_variants:
            name += f" of {row.get('variant')}"
        lines.append(f"{name}: {interval(row)} {row.get('verdict')}")
    return lines


def _metrics_by_kind(tests: Iterable[TestRecord]) -> dict[str, list[MetricRecord]]:
    """The tests' metrics that may head a report, by kind.

    The baseline's figures may not. Nor may the speed at which a comparison of outputs happened to run.
    """
    metrics = collections.defaultdict(list)
    for test in tests:
        compares_outputs = "differences" in test.metrics
        for name, metric in test.metrics.items():
            is_incidental_speed = compares_outputs and metric.unit in ("t/s", "s")
            if not is_incidental_speed and not _OF_ANOTHER_VARIANT.search(name):
                metrics[metric_kind(name)].append(metric)
    return metrics


def _fallback_headlines(bars: Sequence[BarRecord]) -> dict[str, str]:
    """In place of _HEADLINES, for tests that measure none of those: whatever has a bar, and the model's placement."""
    kinds = [kind_of(bar.metric) for bar in bars]
    wanted = {kind: kind for kind in kinds if kind != "context_shifts"}  # a precondition, and no result
    wanted["model_mib"] = "model per device"
    return wanted


def _range_text(metrics: Sequence[MetricRecord]) -> str:
    """The range of metrics of one kind: "28 to 31.3 t/s", or one number if both ends look alike."""
    values = [metric.value for metric in metrics if metric.value is not None]
    if len(values) < len(metrics):
        return "not a number"
    unit = metrics[0].unit
    low = _amount(min(values), unit)
    high = _amount(max(values), unit)
    text = low if low == high else f"{low} to {high}"
    return text + _suffix(unit)


def least_free(tests: Iterable[TestRecord]) -> str:
    """The least free memory that each device had during these tests: "gpu0 1,200 MiB, host 9,000 MiB"."""
    readings = collections.defaultdict(list)
    for test in tests:
        if test.carried_from:
            continue
        for name, metric in test.metrics.items():
            match = re.fullmatch(r"least_free_mib\[(?P<device>.*)\]", name)
            if match and metric.value is not None:
                readings[match["device"]].append(metric.value)
    return ", ".join(f"{device} {min(values):,.0f} MiB" for device, values in readings.items())
