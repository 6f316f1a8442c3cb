"""A release's figures in plain words: speed, memory, how much was tested, and downtime."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.record.series import metric_kind
from pytest_rig.report import digest, figures
from pytest_rig.report.figures import is_number
from pytest_rig.report.files import Row, tables_of

_RATES = {"prefill_rate": "prefill {} tokens/s", "decode_rate": "decode {} tokens/s", "ttft": "first token after {} s"}


def _on_the_real_launch(record: RunRecord, rig: str) -> list[TestRecord]:
    return [test for test in record.tests_of(rig) if not test.stand_in]


def ratios(folder: Path, tests: Sequence[TestRecord]) -> list[Row]:
    """The speed ratios of the real launch. Two gates may carry the same ones, which are given once."""
    rows: list[Row] = []
    for row in figures.ratios_of(folder, [test for test in tests if not test.stand_in]):
        if row not in rows:
            rows.append(row)
    return rows


def _name(row: Row) -> str:
    name = str(row.get("metric")).replace("ttft", "time to first token")
    if is_number(row.get("depth")) and row["depth"]:
        name = name.replace("at depth", f"at {row['depth']:,.0f} tokens")
    name = re.sub(r" x(\d+)$", r" of \1 at once", name)
    return name if row.get("variant") in (None, CANDIDATE) else f"{name} ({row['variant']})"


def ratio_text(row: Row) -> str:
    """A ratio with its name and its interval: "decode 1.01x (0.94 to 1.08)"."""
    return f"{_name(row)} {figures.interval(row, digits=2)}"


def _possible_loss(row: Row) -> float | None:
    """The largest share of the speed that the row's interval allows to be lost. None if it has no interval."""
    if not (is_number(row.get("low")) and is_number(row.get("high")) and row["high"] > 0):
        return None
    least_speed = 1 / row["high"] if row.get("unit") == "s" else row["low"]
    return max(0.0, 1 - float(least_speed))


def speed(record: RunRecord, rig: str, folder: Path) -> list[str]:
    """Every ratio with its interval, and then what they leave open. With no ratio, the candidate's own rates."""
    tests = _on_the_real_launch(record, rig)
    rows = ratios(folder, tests)
    if not rows:
        return _own_rates(tests) if record.rigs[rig].lacks_baseline else []
    return [*map(ratio_text, rows), *_what_is_open(rows)]


def _what_is_open(rows: Sequence[Row]) -> list[str]:
    """The largest loss that is not ruled out, among the ratios that show none."""
    rows = [row for row in rows if row.get("verdict") != "slower"]
    losses = {_name(row): _possible_loss(row) for row in rows}
    unknown = [name for name, loss in losses.items() if loss is None]
    if unknown:
        return [f"too few samples to rule out a loss in {digest.some_of(unknown, 2)}"]
    if not losses:
        return []
    name = max(losses, key=lambda name: losses[name] or 0)
    percent = math.ceil(round(100 * (losses[name] or 0), 6))
    return [f"not ruled out: a loss of up to {percent}% in {name}"] if percent else []


def _own_rates(tests: Sequence[TestRecord]) -> list[str]:
    lines = []
    for kind, words in _RATES.items():
        values = [value for test in tests if test.verdict is Verdict.PASS for value in _values(test, kind)]
        if values:
            lines.append(words.format(figures.number(median(values))))
    return lines


def _values(test: TestRecord, kind: str) -> list[float]:
    """The test's finite values of one kind of metric."""
    metrics = [metric for name, metric in test.metrics.items() if metric_kind(name) == kind]
    return [metric.value for metric in metrics if metric.value is not None]


def costs(folder: Path, tests: Sequence[TestRecord]) -> dict[str, tuple[Any, Any]]:
    """The baseline's and the candidate's value of each cost that was counted on the real launch, by its name."""
    counted: dict[str, tuple[Any, Any]] = {}
    for test in tests:
        for _, rows in tables_of(folder, test, "costs") if not test.stand_in else ():
            counted |= {str(row.get("counter")): (row.get(BASELINE), row.get(CANDIDATE)) for row in rows}
    return counted


def memory(record: RunRecord, rig: str, folder: Path) -> list[str]:
    """The peaks on each card and in RAM, beside the baseline's where both were counted, and the least that was free."""
    tests = _on_the_real_launch(record, rig)
    counted = costs(folder, tests)
    parts = []
    for kind, place in (("peak_gpu_mib", "on the card"), ("peak_rss_mib", "of RAM")):
        peaks = [pair for name, pair in counted.items() if name.startswith(kind) and all(map(is_number, pair))]
        if peaks:
            old, new = (show_size(round(sum(side) * MIB)) for side in zip(*peaks, strict=True))
            where = "on the cards" if place == "on the card" and len(peaks) > 1 else place
            parts.append(f"{new} {where} (was {old})")
    if not parts:
        resident = [test.metrics[name].value or 0 for test in tests if (name := f"rss_mib[{SERVER}]") in test.metrics]
        if resident:
            parts.append(f"{show_size(round(max(resident) * MIB))} of RAM")
    lines = [f"at most {' and '.join(parts)}"] if parts else []
    if least_free := figures.least_free(tests):
        lines.append(f"least free: {least_free}")
    return lines


def extent(record: RunRecord, rig: str) -> list[str]:
    """How many tests passed and where, how much of the API was compared, and how deep the run went."""
    tests = record.tests_of(rig)
    passed = [test for test in tests if test.verdict is Verdict.PASS]
    rehearsed = sum(test.stand_in for test in passed)
    lines = [f"{digest.plural(len(passed), 'test')} passed"] if passed else []
    if rehearsed:
        lines[0] += f" ({rehearsed} on a small stand-in model)"

    compared = []
    for kind, noun in (("routes_covered", "API route"), ("fields_covered", "request field")):
        counts = [value for test in tests for value in _values(test, kind)]
        if counts:
            compared.append(digest.plural(round(max(counts)), noun))
    if compared:
        lines.append(f"{' and '.join(compared)} compared")
    if depth := record.rigs[rig].depth:
        lines.append(f"contexts of up to {depth:,} tokens")
    return lines


def downtime(record: RunRecord, rig: str) -> list[str]:
    """How long production was stopped, or else the rig's own launch was in use. Empty if the record does not say."""
    facts = record.rigs[rig]
    if facts.downtime is None:
        return []
    whole = f"the whole run took {digest.duration(record.seconds)}"
    if not facts.production.get("was_up"):
        used = "your own model was never loaded"
        if facts.downtime:
            used = f"the tests on your own model took {digest.duration(facts.downtime)}"
        return [f"none, as no service was stopped; {used}", whole]
    if not facts.downtime:
        return ["none: production was never stopped", whole]
    state = "and is up again" if facts.production.get("is_up") else "and has not been seen up again"
    return [f"{digest.duration(facts.downtime)}: production was stopped, {state}", whole]


def what_works(record: RunRecord, rig: str) -> list[str]:
    """The titles of the checks that passed, in lower case. Those that sent requests come first."""
    passed = [test for test in record.tests_of(rig) if test.verdict is Verdict.PASS]
    titles = []
    for test in sorted(passed, key=lambda test: not test.tokens):
        # Every test has a step for its telemetry, which says nothing of what it checked.
        steps = [step for step in test.steps if step.judged and "memory" not in {a.title for a in step.attachments}]
        titles += [step.title[:1].lower() + step.title[1:] for step in steps[:1]]
    return list(dict.fromkeys(titles))
