"""Runs a rig's `notify` command after a run that did not succeed."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Release, Verdict
from pytest_rig.record.model import RunRecord
from pytest_rig.report.markdown import summary

_TIMEOUT = 60
"""Seconds."""


def notify(rig: RigConfig, record: RunRecord, folder: Path) -> list[str]:
    """Run the rig's `notify` command, if it has one and there is bad news. Returns a message if the command fails."""
    if not rig.notify or record.succeeded or _only_other_rigs_failed(record, rig.name):
        return []
    env = os.environ | {
        "PYTEST_RIG_NAME": rig.name,
        "PYTEST_RIG_VERDICT": record.verdict,
        "PYTEST_RIG_RUN": str(folder),
    }
    # The summary quotes models and logs, so it goes to stdin and never into the command line.
    text = summary(record, folder).encode()
    try:
        done = subprocess.run(rig.notify, shell=True, input=text, env=env, cwd=rig.file.parent, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return [f"{rig.where('notify')}: did not end in {_TIMEOUT} s"]
    if done.returncode:
        return [f"{rig.where('notify')}: exited with status {done.returncode}"]
    return []


def _only_other_rigs_failed(record: RunRecord, name: str) -> bool:
    """Whether all is well with this rig, and another rig of the same run has a failure or an error."""
    own = record.rigs[name]
    is_fine = own.verdict is Verdict.PASS and own.release in (None, Release.DEPLOY)
    return is_fine and any(other.verdict in (Verdict.FAIL, Verdict.ERROR) for other in record.rigs.values())
