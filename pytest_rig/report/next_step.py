"""What the user should do after a release, for each verdict."""

from __future__ import annotations

import math
import os
import shlex
from pathlib import Path

from pytest_rig.config.rig import Timeouts
from pytest_rig.core.outcomes import Cause, Release, Verdict
from pytest_rig.decision.acceptance import is_a_trade
from pytest_rig.decision.release import Decision, decide
from pytest_rig.record.contents import BUG_REPORT
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest
from pytest_rig.report.regressions import new_faults, regressions_of

_UPGRADE_PLAN = "upgrade.json"
"""`pytest-rig upgrade` leaves it in the folder of its run, and can switch production from it later."""


def shown_path(path: Path) -> str:
    """The path as the user would type it here."""
    path = path.absolute()
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def next_step(record: RunRecord, rig: str, folder: Path) -> list[str]:
    """A sentence, and on a line of its own the command that it refers to."""
    decision = decide(record, rig)
    if record.rigs[rig].release is Release.DEPLOY:
        return _after_deploy(record, rig, folder)
    if decision.worse:
        return _after_a_fault(record, rig, folder, decision)
    return _after_doubt(record, rig, folder, decision)


def _command(record: RunRecord, *words: str) -> str:
    """A pytest-rig command, with the run's rigs.toml unless that is the one which it would find anyway."""
    config = digest.option_values(record.command, ["--rig-config"]).get("--rig-config")
    if config and Path(config).absolute() != Path("rigs.toml").absolute():
        words += (f"--config={config}",)
    return shlex.join(["pytest-rig", *words])


def _after_deploy(record: RunRecord, rig: str, folder: Path) -> list[str]:
    if (folder / _UPGRADE_PLAN).is_file():
        command = _command(record, "upgrade", shown_path(folder), f"--rig={rig}", "--switch")
        return ["move production to the candidate, with no new test:", command]
    given = digest.option_values(record.command, ["--rig-candidate", "--rig-candidate-args", "--rig-candidate-model"])
    if set(given) != {"--rig-candidate"}:
        return ["start production with the candidate's build and launch"]
    command = _command(record, "upgrade", given["--rig-candidate"].removeprefix("release:"), f"--rig={rig}", "--switch")
    return ["start production from the candidate; or, to test and switch in one:", command]


def _after_a_fault(record: RunRecord, rig: str, folder: Path, decision: Decision) -> list[str]:
    faults = [finding for test in decision.worse for finding in new_faults(test)]
    has_baseline = not record.rigs[rig].lacks_baseline
    if has_baseline and faults and all(map(is_a_trade, faults)):
        is_unfinished = any(test.verdict is Verdict.BLOCKED for test in decision.undecided)
        advice = "accept that, and test again:" if is_unfinished else "accept that, if you can live with it:"
        return [f"keep the baseline; or {advice}", _command(record, "accept", shown_path(folder))]

    advice = "keep the baseline" if has_baseline else "do not serve with this build"
    if any(finding.cause == Cause.BAD_ARGUMENT for finding in faults):
        return [f"{advice}, or change the flag that the candidate refuses and test again"]
    if not (folder / BUG_REPORT).is_file():
        return [advice]
    for regression in regressions_of(record):
        if regression.test.rig == rig and not regression.reproduction.obstacle:
            command = shlex.join(["sh", shown_path(folder / regression.script), "URL"])
            return [f"{advice}, and report the fault; this shows it with curl:", command]
    return [f"{advice}, and report the fault"]


def _after_doubt(record: RunRecord, rig: str, folder: Path, decision: Decision) -> list[str]:
    verdicts = {test.verdict for test in decision.undecided}
    if any(test.cause == Cause.SLOWER for test in decision.undecided):  # accepted, but other speeds are undecided
        verdicts.add(Verdict.INCONCLUSIVE)
    if Verdict.ERROR in verdicts:
        return ["fix what is named above; then see that all is ready, and test again:", _check(record, rig)]
    if record.rigs[rig].lacks_baseline:
        return [
            "to compare the newest release with the build that you run:",
            _command(record, "upgrade", f"--rig={rig}"),
        ]
    if verdicts == {Verdict.BLOCKED} and any(test.accepted_findings for test in record.tests_of(rig)):
        return ["run the same test again; it will now go on past what you have accepted"]
    advice = "keep the baseline for now"
    if not verdicts & {Verdict.INTERRUPTED, Verdict.NOT_RUN, Verdict.INCONCLUSIVE}:
        return [f"{advice}; test again once what is not shown can be tested"]
    if Verdict.INCONCLUSIVE in verdicts:
        advice += f"; test again on an idle machine, or with --rig-deadline={_longer_deadline(record)}min"
    if not any(test.basis for test in record.tests_of(rig)):
        return [advice if Verdict.INCONCLUSIVE in verdicts else f"{advice}, and test again"]
    return [f"{advice}. To keep what has passed, add {shlex.quote(f'--rig-resume={shown_path(folder)}')}"]


def _longer_deadline(record: RunRecord) -> int:
    """The minutes of a deadline that gives the tests twice this run's time, and production its usual restore."""
    minutes = (2 * record.seconds + Timeouts().restore) / 60
    return 5 * math.ceil(minutes / 5)


def _check(record: RunRecord, rig: str) -> str:
    return _command(record, "check", f"--rig={rig}")
