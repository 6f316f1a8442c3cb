"""Read saved logs: where the model was placed, and what went wrong.

Give the server's log and its workers' together. With --rig, each of that rig's patterns is shown with what it matched.

If a process was killed, add the journal or dmesg. Newer builds log their placement only with -lv 4. One cause is given,
and those of other processes are notes. In a router's log each child is read apart.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.agent.wire import Json
from pytest_rig.cli.rig_options import add_rig_options, rigs_of
from pytest_rig.core.outcomes import Finding
from pytest_rig.llama.explain import findings, sources
from pytest_rig.llama.log_files import Matches, own_patterns, read_log
from pytest_rig.llama.placement import Placement
from pytest_rig.llama.router_log import RouterLog
from pytest_rig.report.digest import plural, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="a saved log")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_rig_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print what the logs show. The exit status is 0 whether or not they show a fault."""
    own = None
    matches: dict[str, Matches] = {}
    if args.rig:
        rig = rigs_of(args)[0]
        own = rig.logs
        matches = {key: Matches(pattern) for key, pattern in own_patterns(rig).items()}
    logs = {str(path): read_log(path, own, matches.values()) for path in args.logs}

    placement: Placement = {}
    for log in logs.values():
        placement |= log.placement
    found = findings(logs)
    first = found[0] if found else None
    notes = list(_notes(logs, found[1:]))

    if args.json:
        print(json.dumps(Secrets().hide_in(_as_json(placement, first, notes, matches)), indent=2))
    else:
        lines = [*_placement_table(placement), *_match_lines(matches), *notes, str(first or "no cause found")]
        print(printable(Secrets().hide("\n".join(lines))))
    return 0


def _notes(logs: Mapping[str, RouterLog], further_findings: Sequence[Finding]) -> Iterator[str]:
    """Yield what is worth knowing beside the first cause."""
    for source in sources(logs):
        reading = source.reading
        for pair in reading.f16_fallbacks:
            yield f"{source}: attention mode F16 for {pair.replace('-', '/')}: K and V are converted"
        if reading.lost_pipeline:
            yield f"{source}: went on without pipeline parallelism"
        if mib := reading.tally.unplaced_mib:
            yield f"{source}: {mib:.2f} MiB more are split among the GPUs, in parts that the log does not give"
    for name, log in logs.items():
        if not log.own.tail and not log.children:
            yield f"{name}: is empty"
    for finding in further_findings:
        yield f"{finding.process}: also {finding.cause}: {finding.message}"


def _as_json(placement: Placement, finding: Finding | None, notes: list[str], matches: Mapping[str, Matches]) -> Json:
    return {
        "placement": {place: dataclasses.asdict(buffers) for place, buffers in placement.items()},
        "cause": finding.cause if finding else None,
        "log": finding.process if finding else None,
        "message": finding.message if finding else None,
        "lines": finding.lines if finding else [],
        "notes": notes,
        "patterns": {key: dataclasses.asdict(found) for key, found in matches.items()},
    }


def _placement_table(placement: Placement) -> Iterator[str]:
    if not placement:
        yield "placement unknown (log with -lv 4)"
        return
    yield f"{'MiB':<28}{'model':>10}{'KV':>10}{'compute':>10}"
    for place, buffers in placement.items():
        yield f"{place:<28}{buffers.model_mib:>10.2f}{buffers.kv_mib:>10.2f}{buffers.compute_mib:>10.2f}"


def _match_lines(matches: Mapping[str, Matches]) -> Iterator[str]:
    for key, found in matches.items():
        if found.count:
            yield f"{key}: {plural(found.count, 'line')}, first {found.first}"
        else:
            yield f"{key}: NO LINE matches {found.pattern}"
