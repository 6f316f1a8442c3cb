"""Turns a case that differs into the requests and the expectations of a script that shows the difference.

A script cannot show another header, or another name of the generated model.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_rig.checks.diff.cases import Manner, Response
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Difference, Kind
from pytest_rig.checks.diff.rules import Rule
from pytest_rig.checks.diff.wire import body_of
from pytest_rig.core import reproduction

_WHAT_IS_SAID = (
    "choices.*.message.content|*.choices.*.delta.content|choices.*.text|*.choices.*.text",
    "choices.*.message.reasoning_content|*.choices.*.delta.reasoning_content",
    "choices.*.message.tool_calls.*.function.arguments|*.choices.*.delta.tool_calls.*.function.arguments",
)
"""The text, the reasoning and the calls' arguments, each in an unstreamed reply and in a stream."""


def reproduction_of(example: Compared, difference: Difference) -> reproduction.Reproduction:
    """The case's requests up to the one that shows the difference, and what the baseline answers to that."""
    if example.fault == Rule.SAME_STREAMED.value:
        return _with_and_without_stream(example)
    steps = example.case.steps[: difference.step + 1]
    requests = []
    for step, request in enumerate(steps):
        before = steps[step - 1].manner if step else Manner.PLAIN
        requests.append(
            reproduction.Request.of(
                request.path,
                body_of(request, list(example.old.responses)),
                method=request.method,
                headers=tuple(request.headers.items()),
                with_key=request.with_key,
                with_previous=before in (Manner.TOGETHER, Manner.LEAVE_OPEN),
                hangs_up=request.manner in (Manner.HANG_UP, Manner.LEAVE_OPEN),
            )
        )
    good, bad = (_answer(outcome.responses[len(steps) - 1 :]) for outcome in (example.old, example.new))
    expectations = tuple(_expectations(difference, good))
    return reproduction.Reproduction(tuple(requests), expectations, good, bad, example.arguments)


def _with_and_without_stream(example: Compared) -> reproduction.Reproduction:
    """Either of the two replies may be the one that has changed, so the script compares them with each other."""
    streamed = example.case.steps[0]
    assert isinstance(streamed.body, dict)
    bodies = (streamed.body | {"stream": False}, streamed.body)
    requests = tuple(reproduction.Request.of(streamed.path, body) for body in bodies)
    expectations = tuple(reproduction.Expectation(field, reproduction.Rule.SAME_AS, 0) for field in _WHAT_IS_SAID)
    good, bad = (_answer(outcome.responses) for outcome in (example.old, example.new))
    return reproduction.Reproduction(requests, expectations, good, bad, example.arguments)


def _answer(responses: Sequence[Response]) -> reproduction.Answer:
    if not responses:
        return reproduction.Answer(None)
    first = responses[0]
    text = first.body.decode(errors="replace")
    return reproduction.Answer(first.status or None, text, first.headers.get("content-type", ""))


def _expectations(difference: Difference, good: reproduction.Answer) -> Iterator[reproduction.Expectation]:
    """What the baseline's reply has at the field that differs, where that is a plain field of its JSON."""
    rule = reproduction.Rule
    if difference.path == ("status",):
        yield reproduction.Expectation(reproduction.STATUS, rule.EQUALS, difference.old)
    if difference.path[0] == "slot":
        yield from _expectations_of_a_slot(difference)
    if difference.path[0] != "body" or len(difference.path) < 2:
        return
    value: Any = json.loads(good.body)
    try:
        for key in difference.path[1:]:
            value = value[key]
    except (LookupError, TypeError):  # it is one of the fields that are derived for the comparison
        return
    field = ".".join(map(str, difference.path[1:]))
    if difference.kind is Kind.LOST:
        yield reproduction.Expectation(field, rule.PRESENT)
    elif isinstance(value, float) and isinstance(difference.new, float):
        yield reproduction.Expectation(field, rule.NEAR, (value,), limit=abs(value - difference.new) / 2)
    elif value == difference.old and not isinstance(value, dict | list):
        yield reproduction.Expectation(field, rule.EQUALS, value)


def _expectations_of_a_slot(difference: Difference) -> Iterator[reproduction.Expectation]:
    """A fresh server has used only one slot, so the field is taken from whichever slot has it."""
    field = ".".join(map(str, ("*", *difference.path[1:])))
    if difference.kind is Kind.LOST:
        yield reproduction.Expectation(field, reproduction.Rule.PRESENT)
    elif isinstance(difference.old, str | int | float):
        yield reproduction.Expectation(field, reproduction.Rule.EQUALS, difference.old)
