"""Words the groups of differences as findings, and the rest as changes and notes."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence

from pytest_rig.checks.diff.blame import KEY_NOT_CHECKED
from pytest_rig.checks.diff.cases import Case, Outcome
from pytest_rig.checks.diff.causes import Compared, Group, grouped
from pytest_rig.checks.diff.differences import Difference, Kind
from pytest_rig.checks.diff.requests import table
from pytest_rig.checks.diff.showing import reproduction_of
from pytest_rig.checks.diff.wire import body_of
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Result
from pytest_rig.llama.exchange import Exchange

OWN_FAULTS = "Faults of both builds"
"""The title of the text that lists them."""
_CHANGES = {
    Kind.FIXED: "now answered rightly",
    Kind.HONOURED: "no longer ignored",
    Kind.ACCEPTED: "now answered",
    Kind.REFUSED: "invalid values that are now refused",
    Kind.NEW: "new fields",
    Kind.WORDING: "errors in other words",
    Kind.LESS_WORK: "less work",
    Kind.INTERNAL: "other inner settings",
    Kind.SPACING: "other white space in JSON or around calls",
    Kind.ASKED_FOR: "other replies, as the launch has changed",
}
_MOST_NAMED = 8
_LONGEST_CURL = 2000
_PRIVATE = "requests and replies are private; to see them, set `show = true` under `replay`"


def result_of(title: str, compared: Sequence[Compared]) -> Result:
    """A finding for each cause that blocks, a change for each other kind of difference, and what was covered."""
    result = Result(title)
    result.findings += [_finding_of(group) for group in grouped(compared)]
    result.changes += _changes(compared)
    _note_own_faults(result, compared)

    answered = [each for each in compared if any(response.status == 200 for response in each.old.responses)]
    if len(answered) < len(compared) / 4:
        message = f"the baseline answered only {len(answered)} of {len(compared)} cases, so little was compared"
        result.find(None, message, key="diff/mostly-refused")
    cases = [each.case for each in compared if not each.case.is_private]
    result.measure("routes_covered", len(routes_in(cases).intersection(table.ROUTES)))
    result.measure("fields_covered", len(fields_in(cases)))
    result.measure("requests_compared", sum(len(each.new.responses) for each in compared))
    return result


def routes_in(cases: Sequence[Case]) -> set[str]:
    """The routes that the cases ask, as the table spells them."""
    routes = {f"{step.method} {step.path.partition('?')[0]}" for case in cases for step in case.steps}
    return {re.sub(r"/slots/\w+$", "/slots/:id_slot", route) for route in routes}


def fields_in(cases: Sequence[Case]) -> set[str]:
    """The fields at the top of the cases' bodies, and those of `stream_options`."""
    found: set[str] = set()
    for case in cases:
        for step in case.steps:
            if isinstance(step.body, dict):
                options = step.body.get("stream_options")
                found.update(step.body, options if isinstance(options, dict) else ())
    return found - {"padding"}


def _finding_of(group: Group) -> Finding:
    example = group.example
    case = example.case
    difference = group.difference
    ending = example.new.ending
    if ending:
        what = ending.message
    elif case.is_private:
        what = f"its reply differs in {difference.kind.name.lower().replace('_', ' ')}"
    else:
        what = str(difference)
    message = f"{case.name}: {what}"
    if example.fault and not ending:
        message = f"{example.fault}, as in {message}"
    elif group.subject not in message and not case.is_private:
        message = f"{group.subject} has changed, as in {message}"
    if len(group.members) > 1:
        message += f" ({len(group.members)} cases)"

    lines = [_PRIVATE] if case.is_private else list(_evidence(example, difference))
    topics = sorted({each.case.traits[0] for each in group.members} - {case.traits[0]})
    if topics and not case.is_private:
        lines.append(f"also with: {_some_of(topics)}")
    key = f"diff/{group.key}"
    if case.is_private and group.subject not in case.traits:  # a field's name may come from a private schema
        key = f"diff/{group.key.partition('[')[0]}[{case.traits[0]}]"
    shown = None if case.is_private else reproduction_of(example, difference)
    size = len(group.members)
    if ending:
        lines += ending.lines
        return dataclasses.replace(ending, message=message, lines=tuple(lines), key=key, size=size, reproduction=shown)
    cause = Cause.API_CHANGED
    if example.fault == KEY_NOT_CHECKED:
        cause = Cause.KEY_NOT_CHECKED
    elif example.fault:
        cause = Cause.API_BROKEN
    elif difference.kind is Kind.MORE_WORK:
        cause = Cause.CACHE_NOT_REUSED
    return Finding(cause, message, SERVER, tuple(lines), key=key, size=size, reproduction=shown)


def _exchange(case: Case, outcome: Outcome, step: int) -> Exchange:
    step = min(step, len(case.steps) - 1)
    request = case.steps[step]
    exchange = Exchange("http://127.0.0.1:8080", request.path, body_of(request, list(outcome.responses)) or b"")
    if step < len(outcome.responses):
        exchange.status = outcome.responses[step].status
        exchange.reply = outcome.responses[step].body
    return exchange


def _evidence(example: Compared, difference: Difference) -> Iterator[str]:
    """The requests up to the one that shows the difference, both replies, and what else differs in them."""
    if example.launch:
        yield f"on a launch with {example.launch}"
    case = example.case
    last = min(difference.step, len(case.steps) - 1)
    for step in range(max(0, last - 3), last + 1):
        request = case.steps[step]
        if step == last or "action=erase" not in request.path:
            line = _exchange(case, example.old, step).lines()[0].replace("request:", f"request: {request.method}", 1)
            yield f"{line.rstrip()} with {dict(request.headers)!s:.200}" if request.headers else line
    for side, outcome in (("baseline", example.old), ("candidate", example.new)):
        if last < len(outcome.responses):
            yield f"the {side}'s {_exchange(case, outcome, last).lines()[1]}"
    for other in [each for each in example.blocking if each != difference][:3]:
        yield f"also: {other}"


def _changes(compared: Sequence[Compared]) -> Iterator[str]:
    """A line for each kind of difference that does not block."""
    subjects = collections.defaultdict(list)
    for each in compared:
        for difference in each.differences:
            if not difference.kind.blocks:
                is_of_a_field = difference.kind in (Kind.NEW, Kind.INTERNAL) and not each.case.is_private
                subjects[difference.kind].append(difference.field if is_of_a_field else each.case.traits[0])
    for kind in sorted(subjects):
        yield f"{_CHANGES[kind]}: {_some_of(list(dict.fromkeys(subjects[kind])))}"


def _some_of(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{', '.join(names[:_MOST_NAMED])}{more}"


def _note_own_faults(result: Result, compared: Sequence[Compared]) -> None:
    """Lists the requests that kill or hang both builds, the smallest for each way of ending."""
    by_ending: dict[object, Compared] = {}
    for each in sorted(compared, key=lambda each: each.size):
        if each.old.ending and each.new.ending:
            by_ending.setdefault((each.new.ending.key, each.case.traits[0]), each)
    result.measure("upstream_faults", len(by_ending))
    paragraphs = []
    for each in by_ending.values():
        assert each.new.ending
        launch = f" (on a launch with {each.launch})" if each.launch else ""
        summary = f"both builds fail at {each.case.name}{launch}: {each.new.ending.message}"
        result.notes.append(summary)
        if not each.case.is_private:
            curl = _exchange(each.case, each.old, len(each.new.responses)).curl()
            paragraphs.append("\n".join([summary, *each.new.ending.lines[-1:], curl[:_LONGEST_CURL]]))
    if paragraphs:
        result.texts[OWN_FAULTS] = "\n\n".join(paragraphs)
