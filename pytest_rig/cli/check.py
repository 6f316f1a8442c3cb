"""Show everything that would stop a run, each with its fix.

It looks at hosts, binaries, flags, models, devices, production, locks, ports, links and predicted memory. A free rig
is locked for a moment and its workers are started, without a model. Production is never stopped.

What cannot be checked, as on a busy rig, is marked `not checked`. A test's own overrides, matrix switches and modes are
checked only by a run. Any problem makes the exit status 1.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from pytest_rig.cli.examination import NOT_CHECKED, OK, PROBLEM, WARNING, examine
from pytest_rig.cli.rig_options import add_rig_options, hosts_of, rigs_of
from pytest_rig.cli.tables import print_table
from pytest_rig.report.digest import printable

_STYLES = {OK: "green", WARNING: "yellow", NOT_CHECKED: "yellow", PROBLEM: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", help="only this variant")
    parser.add_argument("--cell", help="only this cell")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    """Examine each rig, and print its table or JSON. Returns 1 if any has a problem."""
    rows_by_rig = {}
    has_problem = False
    for rig in rigs_of(args):
        with hosts_of(rig) as hosts:
            rows = examine(hosts, args.variant, args.cell)
        has_problem = has_problem or any(row.cause for row in rows)
        rows_by_rig[rig.name] = hosts.secrets.hide_in([vars(row) for row in rows])
        if not args.json:
            _show(rig.name, rows_by_rig[rig.name])
    if args.json:
        print(json.dumps(rows_by_rig, indent=2))
    return 1 if has_problem else 0


def _show(name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Print one rig's table, and a line that sums it up."""
    print_table(["", "check", "finding"], [_table_cells(row) for row in rows])
    states = [row["state"] for row in rows]
    if PROBLEM in states:
        summary = f"{states.count(PROBLEM)} problem(s) would stop a run"
    else:
        summary = "nothing was found that would stop a run"
    if NOT_CHECKED in states:
        summary += ", but not everything could be checked"
    print(f"\nrig {name}: {summary}\n")


def _table_cells(row: dict[str, Any]) -> list[str | Text]:
    """A row's state, its subject, and its detail with the evidence and the fix below it."""
    lines = [f"{row['cause']}: {row['detail']}" if row["cause"] else row["detail"]]
    lines += [f"  {line}" for line in row["lines"]]
    if row["cause"]:
        lines.append(f"fix: {row['fix']}")
    return [Text(row["state"], _STYLES[row["state"]]), row["subject"], Text(printable("\n".join(lines)))]
