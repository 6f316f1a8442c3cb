"""Put two runs side by side: the verdicts that changed, and the metrics that both measured in the same way.

One run of each gives no interval, so no change here is called faster or slower. gate_perf does that.
"""

from __future__ import annotations

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from pytest_rig.cli.tables import print_table, relative_change
from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord, TestRecord
from pytest_rig.record.series import SeriesKey, values_in
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import number

Json = dict[str, Any]

_ASPECTS = {"cell": "cell", "model": "model", "launch": "arguments or environment", "work": "workload"}
"""The fields of a SeriesKey that can differ for one metric of one test, and the user's words for each."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a run's folder, or its run.json")
    parser.add_argument("new", type=Path, metavar="NEW", help="the run to compare with it")
    parser.add_argument("--all", action="store_true", help="every metric, not only the headline ones")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    comparison = _compare(read_record(args.old), read_record(args.new), every_metric=args.all or args.json)
    if args.json:
        print(json.dumps(comparison, indent=2))
    else:
        _print_verdicts(comparison, args.old, args.new)
        _print_metrics(comparison)
    return 0


def _compare(old: RunRecord, new: RunRecord, *, every_metric: bool) -> Json:
    """All that differs between two runs, in the form that --json prints."""
    before = dict(values_in(old))
    after = dict(values_in(new))
    shared = [key for key in after if key in before]
    if not every_metric:
        shared = [key for key in shared if key.is_headline] or shared
    metrics = []
    for key in shared:
        metrics.append({**key._asdict(), "unit": after[key].unit, "old": before[key].value, "new": after[key].value})
    only_old = [key for key in before if key not in after]
    only_new = [key for key in after if key not in before]
    return {
        "verdict": {"old": old.verdict, "new": new.verdict},
        "changed": _changed_tests(old, new),
        "metrics": metrics,
        "unlike": _reasons_not_compared(only_old, only_new),
    }


def _changed_tests(old: RunRecord, new: RunRecord) -> list[Json]:
    """The tests that ended differently, or that only one run has, each with how it ended in both."""
    old_tests = {test.id: test for test in old.tests}
    new_tests = {test.id: test for test in new.tests}
    changes = []
    for test_id in old_tests | new_tests:
        old_test = old_tests.get(test_id)
        new_test = new_tests.get(test_id)
        if old_test is None or new_test is None or _ended_differently(old_test, new_test):
            changes.append({"test": test_id, "old": _ending(old_test), "new": _ending(new_test)})
    return changes


def _ended_differently(old: TestRecord, new: TestRecord) -> bool:
    """Whether the verdict, the cause or the findings' keys differ. Keys count only where both records have some."""
    if (old.verdict, old.cause) != (new.verdict, new.cause):
        return True
    old_keys = _keys(old)
    new_keys = _keys(new)
    return bool(old_keys and new_keys) and old_keys != new_keys


def _keys(test: TestRecord) -> list[str]:
    """The keys of the test's findings, sorted. A finding that was given none has its cause or verdict there."""
    return sorted({each.key for each in test.findings if each.key not in ("", each.cause, each.verdict)})


def _ending(test: TestRecord | None) -> str:
    """The verdict, with the cause and the keys where there are any: "fail (api-broken: stream-has-no-end)"."""
    if test is None:
        return Verdict.NOT_RUN
    details = [part for part in (test.cause, ", ".join(_keys(test))) if part]
    return f"{test.verdict} ({': '.join(details)})" if details else test.verdict


def _reasons_not_compared(only_old: list[SeriesKey], only_new: list[SeriesKey]) -> dict[str, list[str]]:
    """For each test with a metric that both runs have under different keys: the aspects in which the keys differ."""
    old_by_name = {(key.rig, key.test, key.metric): key for key in only_old}
    reasons: dict[str, list[str]] = {}
    for new_key in only_new:
        old_key = old_by_name.get((new_key.rig, new_key.test, new_key.metric))
        if old_key is None:
            continue
        aspects = reasons.setdefault(new_key.test, [])
        for field, words in _ASPECTS.items():
            if getattr(old_key, field) != getattr(new_key, field) and words not in aspects:
                aspects.append(words)
    return reasons


def _print_verdicts(comparison: Json, old: Path, new: Path) -> None:
    """Print both runs' verdicts, and a table of the tests that changed."""
    print(printable(f"old: {old}: {comparison['verdict']['old']}"))
    print(printable(f"new: {new}: {comparison['verdict']['new']}"))
    print()
    if comparison["changed"]:
        print("verdicts that changed")
        print_table(["test", "old", "new"], [[row["test"], row["old"], row["new"]] for row in comparison["changed"]])
    else:
        print("no verdict changed")


def _print_metrics(comparison: Json) -> None:
    """Print a table of metrics for each test, and then what could not be compared."""
    for test, metrics in itertools.groupby(comparison["metrics"], key=lambda metric: metric["test"]):
        rows = []
        for metric in metrics:
            change = relative_change(metric["old"], metric["new"])
            rows.append([metric["metric"], number(metric["old"]), number(metric["new"]), metric["unit"], change])
        print(printable(f"\n{test}"))
        print_table(["metric", "old", "new", "unit", "change"], rows)
    print()
    for test, aspects in comparison["unlike"].items():
        print(printable(f"not compared: {test} has another {' and '.join(aspects)}"))
    if comparison["metrics"]:
        print("One run of each has no interval: a change in speed may be noise. gate_perf can tell.")
    else:
        print("The runs measured nothing in the same way.")
