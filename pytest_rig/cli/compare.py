"""Put two runs side by side: the verdicts that changed, and the metrics that both measured alike.

One run of each has no interval, so no change here is called faster or slower. gate_perf does that.
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_rig.cli.tables import change, print_table
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import RunRecord
from pytest_rig.record.series import Key, values_in
from pytest_rig.report.digest import printable
from pytest_rig.report.figures import number

Json = dict[str, Any]

_ASPECTS = {"cell": "cell", "model": "model", "launch": "arguments or environment", "work": "workload"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="RUN", help="a run's folder, or its run.json")
    parser.add_argument("new", type=Path, metavar="RUN", help="the run to hold against it")
    parser.add_argument("--all", action="store_true", help="every metric, not only the headline ones")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    old, new = read_record(args.old), read_record(args.new)
    before, after = dict(values_in(old)), dict(values_in(new))
    shared = [key for key in after if key in before]
    shown = shared if args.all or args.json else [key for key in shared if key.is_headline] or shared
    found = {
        "verdict": {"old": old.verdict, "new": new.verdict},
        "changed": list(_changed(old, new)),
        "metrics": [
            {**key._asdict(), "unit": after[key].unit, "old": before[key].value, "new": after[key].value}
            for key in shown
        ],
        "unlike": _unlike([key for key in before if key not in after], [key for key in after if key not in before]),
    }
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        _show(found, args.old, args.new)
    return 0


def _changed(old: RunRecord, new: RunRecord) -> Iterator[Json]:
    def endings(record: RunRecord) -> dict[str, str]:
        return {test.id: test.verdict + (f" ({test.cause})" if test.cause else "") for test in record.tests}

    before, after = endings(old), endings(new)
    for test in before | after:
        if before.get(test) != after.get(test):
            yield {"test": test, "old": before.get(test, "not-run"), "new": after.get(test, "not-run")}


def _unlike(before: list[Key], after: list[Key]) -> dict[str, list[str]]:
    """By test: what differs between the runs, where both have a metric and yet it cannot be compared."""
    earlier = {(key.rig, key.test, key.metric): key for key in before}
    found: dict[str, dict[str, None]] = {}
    for key in after:
        if other := earlier.get((key.rig, key.test, key.metric)):
            differing = (words for name, words in _ASPECTS.items() if getattr(key, name) != getattr(other, name))
            found.setdefault(key.test, {}).update(dict.fromkeys(differing))
    return {test: list(aspects) for test, aspects in found.items()}


def _show(found: Json, old: Path, new: Path) -> None:
    print(printable(f"old: {old}: {found['verdict']['old']}\nnew: {new}: {found['verdict']['new']}\n"))
    if found["changed"]:
        print("verdicts that changed")
        print_table(["test", "old", "new"], [list(row.values()) for row in found["changed"]])
    else:
        print("no verdict changed")
    for test, rows in itertools.groupby(found["metrics"], key=lambda row: row["test"]):
        print(printable(f"\n{test}"))
        cells = [[r["metric"], number(r["old"]), number(r["new"]), r["unit"], change(r["old"], r["new"])] for r in rows]
        print_table(["metric", "old", "new", "unit", "change"], cells)
    print()
    for test, aspects in found["unlike"].items():
        print(printable(f"not compared: {test} has another {' and '.join(aspects)}"))
    if found["metrics"]:
        print("One run of each has no interval: a change in speed may be noise. gate_perf can tell.")
    else:
        print("The runs measured nothing alike.")
