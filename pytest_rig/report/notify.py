"""Tells somebody that a run went wrong."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Verdict
from pytest_rig.record.model import RunRecord
from pytest_rig.report.markdown import summary

_PATIENCE = 60


def notify(rig: RigConfig, record: RunRecord, folder: Path) -> list[str]:
    """The rig's `notify` command gets summary.md on stdin, never in its command line. Returns what went wrong."""
    others_fault = any(other.verdict in (Verdict.FAIL, Verdict.ERROR) for other in record.rigs.values())
    if not rig.notify or record.succeeded or (record.rigs[rig.name].verdict is Verdict.PASS and others_fault):
        return []
    env = os.environ | {
        "PYTEST_RIG_NAME": rig.name,
        "PYTEST_RIG_VERDICT": record.verdict,
        "PYTEST_RIG_RUN": str(folder),
    }
    try:
        text = summary(record, folder).encode()
        done = subprocess.run(rig.notify, shell=True, input=text, env=env, cwd=rig.file.parent, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return [f"{rig.where('notify')}: did not end in {_PATIENCE} s"]
    return [f"{rig.where('notify')}: exited with status {done.returncode}"] if done.returncode else []
