"""The last screen of a release: the verdict, why, and what to do next, for someone who has read nothing else."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.style import Style

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Release, Verdict
from pytest_rig.decision.release import Decision, decide, unexcused
from pytest_rig.record.contents import BUG_REPORT
from pytest_rig.record.model import RunRecord
from pytest_rig.report import digest, measured, release
from pytest_rig.report.layout import LABEL_WIDTH, Section, fit, rows_taken
from pytest_rig.report.next_step import next_step, shown_path
from pytest_rig.runtime.changes import UNUSED_FLAGS

HEIGHT = 23
"""A terminal has 24 lines, and the shell's prompt takes one."""
_WIDEST = 100
_NEXT = "next"
_STYLES = {Release.DEPLOY: "bold green", Release.DO_NOT_DEPLOY: "bold red", Release.NOT_SHOWN: "bold yellow"}
_PLAIN_CAUSES = {
    Cause.SERVER_DIED: "crash",
    Cause.WORKER_DIED: "crash",
    Cause.STALLED: "hang",
    Cause.OUT_OF_MEMORY: "out of memory",
    Cause.FLOOR_BREACHED: "too little memory left",
    Cause.BAD_ARGUMENT: "refuses a flag",
    Cause.BAD_MODEL: "refuses the model",
    Cause.UNSUPPORTED: "lost ability",
    Cause.CPU_FALLBACK: "runs on the CPU",
    Cause.CONFIG_DRIFT: "ignores a setting",
    Cause.FEATURE_INACTIVE: "feature not active",
    Cause.PARITY_BROKEN: "different output",
    Cause.KV_LOST: "forgets its context",
    Cause.LEAK: "mixes up conversations",
    Cause.DEGENERATE_OUTPUT: "garbled output",
    Cause.NO_OVERLAP: "serves one at a time",
    Cause.CACHE_NOT_REUSED: "prompt cache not used",
    Cause.API_BROKEN: "API",
    Cause.API_CHANGED: "another reply",
    Cause.KEY_NOT_CHECKED: "open to anyone",
    Cause.REQUEST_FAILED: "failed request",
    Cause.COSTLIER: "needs more",
    Cause.MEMORY_GROWTH: "leak",
    Cause.BAR_MISSED: "misses a limit",
}
_FAILED_ASSERTION = re.compile(r"[\w.-]+\.(c|cpp|cu|cuh|h|m):\d+: .*")
"""What llama.cpp logs as it aborts, without the file's folder."""
_ROUTE = re.compile(r"(^|\bon )/\w")
_LIMITS_THIS_LAUNCH = re.compile(
    r"the (chat )?template|the model|the build|neither build|a request with tools|the launch runs without|"
    r"the two models|needs ownership"
)
"""Matches why a test was skipped, if that is about something which the launch's users may well be using."""


def screen(
    record: RunRecord,
    rig: str,
    folder: Path,
    *,
    width: int = 80,
    height: int = HEIGHT,
    colour: bool = False,
    steps: Sequence[tuple[str, str]] = (),
    names: Mapping[str, str] | None = None,
    with_alarms: bool = True,
) -> str:
    """The screen of one rig's release, in at most `height` lines.

    `steps` are the caller's own rows, each a short label and a text, and are never shortened. One that is labelled
    "next" replaces the usual advice. `names` has the user's names for the builds of "baseline" and "candidate".
    """
    width = min(max(width, 60), _WIDEST)
    decision = decide(record, rig)
    verdict = record.rigs[rig].release or decision.verdict

    def styled(text: str, style: str) -> str:
        return Style.parse(style).render(text) if colour else text

    sections = _sections(record, rig, folder, decision, names)
    sections += [Section(label, [text]) for label, text in steps]
    if all(label != _NEXT for label, _ in steps):
        sections.append(Section(_NEXT, next_step(record, rig, folder)))
    for alarm in digest.alarms(record) if with_alarms else ():  # last, where the eye is
        sections.append(Section("!!!", [alarm.title, digest.first_line(alarm.message, 300), alarm.remedy]))

    title = digest.printable(f"rig {rig}: {verdict.replace('-', ' ').upper()}")
    meaning = f" - {_meaning(record, rig, decision)}"
    if rows_taken(title + meaning, width) > 1:
        meaning = ""
    lines = [styled(title, _STYLES[verdict]) + meaning]
    for label, text in fit(sections, width, height - rows_taken(title, width)):
        style = "bold red" if label == "!!!" else "bold"
        lines.append(styled(label, style) + " " * max(LABEL_WIDTH - len(label), 1) + text)
    return "".join(f"{line}\n" for line in lines)


def _meaning(record: RunRecord, rig: str, decision: Decision) -> str:
    """The verdict in other words."""
    facts = record.rigs[rig]
    if facts.release is Release.DEPLOY:
        is_accepted = release.known(decision, record.tests_of(rig), is_shared=False)
        return "nothing got worse, but what you have accepted" if is_accepted else "nothing was found to be worse"
    causes = {finding.cause for test in decision.worse for finding in unexcused(test)}
    if causes == {Cause.API_CHANGED}:
        return "clients would get other answers"
    if decision.worse:
        return "the build has a fault" if facts.lacks_baseline else "the candidate is worse than the baseline"
    if facts.lacks_baseline:
        return "there is no older build to compare with"
    return "nothing was found to be worse, but not all is known"


def _sections(
    record: RunRecord, rig: str, folder: Path, decision: Decision, names: Mapping[str, str] | None
) -> list[Section]:
    facts = record.rigs[rig]
    tests = record.tests_of(rig)
    differs = list(facts.differences)
    if facts.twins and not differs:
        differs = ["nothing: both have the same files and launch"]
    # A run that has gone on past its findings is decided by accepting them, so what else is unknown matters.
    has_ended_at_a_no = bool(decision.worse) and any(test.verdict is Verdict.BLOCKED for test in decision.undecided)
    unknown = [] if has_ended_at_a_no else [item.text for item in release.not_shown(decision)]
    if facts.lacks_baseline:
        unknown = [text for text in unknown if "--rig-baseline" not in text]  # the title says so
    notes = [note for note in record.notes if note not in unknown]
    changes = [change for change in facts.upgrade.get("changes", ()) if not change.startswith(UNUSED_FLAGS)]
    shared = release.known(decision, tests, is_shared=True)
    accepted = release.known(decision, tests, is_shared=False)
    speed = measured.speed(record, rig, folder)
    if not speed:
        speed = ["not measured, as the answer was already no" if has_ended_at_a_no else "not measured"]
    reports = [shown_path(folder / "summary.md")]
    if decision.worse and (folder / BUG_REPORT).is_file():
        reports = [f"{reports[0]}, and {BUG_REPORT} beside it"]

    return [
        Section("builds", [release.commits(record, rig, names)]),
        Section("differs", differs, rank=3, separator=";", most_lines=2),
        Section("fails" if facts.lacks_baseline else "worse", list(map(_plainly, release.worse(decision))), 1, None, 9),
        Section("first bad", release.first_bad(record, rig)),
        Section("not shown", unknown + notes, rank=2),
        Section("works", measured.what_works(record, rig) if facts.lacks_baseline else [], 3, ","),
        Section("better", release.better(folder, tests), rank=5, most_lines=3),
        Section("old faults", list(map(_plainly, shared)), rank=7, most_lines=3),
        Section("accepted", list(map(_plainly, accepted)), rank=6, most_lines=3),
        Section("changes", changes + release.changes(tests), rank=6, most_lines=4),
        # A release has at most six ratios. Only a user's own comparisons can add more than fit.
        Section("speed", speed, rank=0 if len(speed) <= 7 else 2, separator=";"),
        Section("memory", measured.memory(record, rig, folder), rank=4, separator=";", most_lines=2),
        Section("tested", measured.extent(record, rig), rank=4, separator=";", most_lines=3),
        Section("not tested", _limits(record, rig, decision), rank=6, separator=";", most_lines=2),
        Section("downtime", measured.downtime(record, rig), rank=3, separator=";", most_lines=2),
        Section("details", reports),
    ]


def _plainly(item: release.Item) -> str:
    """A fault in ordinary words, without its key. Only a plain `assert` needs its test's name to be understood."""
    finding = item.finding
    if finding is None:
        return item.text
    kind = next((words for cause, words in _PLAIN_CAUSES.items() if cause == finding.cause), finding.cause)
    message = finding.message.partition("\n")[0]
    if finding.process not in (None, SERVER) and str(finding.process) not in message:
        kind = f"{kind} ({finding.process})"
    if failed := _FAILED_ASSERTION.search("\n".join(finding.lines)):
        message += f" ({failed[0]})"
    elif finding.cause == Cause.ASSERTION:
        message += f" ({digest.name_of(item.tests[0])})"
    elif finding.cause in (Cause.API_BROKEN, Cause.REQUEST_FAILED) and (check := _check_to_name(item)):
        kind = f"{kind}, {check}"
    return f"{kind or finding.verdict}: {message}"


def _check_to_name(item: release.Item) -> str | None:
    """The title of the check that made the finding, such as "chat streaming", unless its message names a route."""
    if item.finding and _ROUTE.search(item.finding.message):
        return None
    for step in item.tests[0].steps:
        if item.finding and any(finding.key == item.finding.key for finding in step.findings):
            return step.title[:1].lower() + step.title[1:]
    return None


def _limits(record: RunRecord, rig: str, decision: Decision) -> list[str]:
    """What could not be tested although this launch may be used for it."""
    skipped = release.not_applicable(decision, record.tests_of(rig))
    reasons = [digest.reason(test) for test in skipped if not test.stand_in]
    return list(dict.fromkeys(filter(_LIMITS_THIS_LAUNCH.match, reasons)))
