"""summary.md."""

from __future__ import annotations

import re

from pytest_rig.record.model import RunRecord
from pytest_rig.report.digest import gate_rows, printable


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>()#+!|&~@$])", r"\\\1", printable(text)).replace("\n", " ")


def summary(record: RunRecord) -> str:
    lines = [f"# Verdict: {record.verdict}"]
    for name, rig in record.rigs.items():
        lines += ["", f"## {escaped(name)}: {rig.verdict}", "", "| gate | verdict | tests |", "|---|---|---|"]
        lines += [f"| {row.marker} | {row.verdict} | {row.extent} |" for row in gate_rows(record, name)]
        lines += ["", *(f"- A/A: {one} and {other} are the same launch" for one, other in rig.twins)]
        lines += [f"- {escaped(t.name)}: {escaped(t.message)}" for t in record.tests_of(name) if t.message]
    return "\n".join(lines) + "\n"
