"""The verdict at the end of a run."""

from __future__ import annotations

from pathlib import Path

from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import first_problem, gate_rows, printable, replay


def summary(record: RunRecord, folder: Path, *, width: int = 80, colour: bool = False) -> str:
    lines = []
    for name, rig in record.rigs.items():
        lines.append(f"rig {name}: {rig.verdict}, {rig.boots} boot(s)")
        lines += [f"  {row.marker:<14}{row.verdict:<15}{row.extent:<22}{row.title}" for row in gate_rows(record, name)]
        lines += [f"  A/A: {one} and {other} are the same launch" for one, other in rig.twins]
        lines += [f"  {note}" for note in rig.notes]
    lines += record.notes
    if problem := first_problem(record):
        lines += [f"first cause: {problem.message.splitlines()[0]}", f"replay: {replay(record, problem)}"]
    lines += [f"verdict: {record.verdict}", f"report: {folder / 'summary.md'}"]
    return printable("\n".join(lines)) + "\n"
