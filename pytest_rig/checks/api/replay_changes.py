"""Compares what the baseline and the candidate made of the same recorded requests.

A refusal of what the baseline answers, a 5xx for its 4xx, other tool calls, and more calls that do not fit their
schemas always fail. Another text, finish reason or length of prompt fails where the builds must agree exactly. An
answer to what the baseline refuses is only noted.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Measure, Result, measures

measures(replayed=Measure(), changed=Measure(), longest_reply=Measure("tokens"))

NO_ANSWER = 0
"""The status of a reply that broke off, or that no client could read."""
_MOST_LISTED = 20

# The ways in which a reply can change, as the findings name them.
_STATUS = "status"
_TOOLS = "tools called"
_VALIDITY = "validity of the arguments"
_FINISH = "finish reason"
_TEXT = "text"
_PROMPT = "length of the prompt"
_ONLY_IF_EXACT = (_FINISH, _TEXT, _PROMPT)
"""Changes in these are only noted if the candidate need not be exact."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one server answered one request. The reply's tools, finish reason and text are kept as digests."""

    line: int
    status: int
    tools: bytes = b""
    invalid_calls: int = 0
    finish: bytes = b""
    text: bytes = b""
    prompt_tokens: int = 0
    """0 if the reply does not say."""
    generated: int = 0
    shown: str = ""
    """The reply, for a person to read. Empty if it is private."""

    @property
    def is_answered(self) -> bool:
        return self.status == 200


def _gravest_change(old: Outcome, new: Outcome) -> str | None:
    """The gravest way in which the candidate's outcome is worse than the baseline's or differs from it, if any."""
    if not old.is_answered:
        # A refused request may now be answered, or be refused in another way. It may not make the server fail.
        was_refused_properly = 400 <= old.status < 500
        now_fails = new.status >= 500 or new.status == NO_ANSWER
        return _STATUS if was_refused_properly and now_fails else None
    if not new.is_answered:
        return _STATUS
    if new.tools != old.tools:
        return _TOOLS
    if new.invalid_calls > old.invalid_calls:
        return _VALIDITY
    if new.finish != old.finish:
        return _FINISH
    if new.text != old.text:
        return _TEXT
    if _has_another_prompt(old, new):
        return _PROMPT
    return None


def _has_another_prompt(old: Outcome, new: Outcome) -> bool:
    return bool(old.prompt_tokens and new.prompt_tokens) and new.prompt_tokens != old.prompt_tokens


def compare_outcomes(
    baseline: Sequence[Outcome],
    candidate: Sequence[Outcome],
    *,
    exact: bool,
    hint: str,
    same_prompts: bool = False,
    request_on: Callable[[int], str] | None = None,
) -> Result:
    """A finding for each kind of change, with the lines of the requests that have it.

    `hint` tells the user how to accept a change of text. `request_on` gives the request on a line, for a person to
    read. Without it the requests are private. With `same_prompts`, the text may differ by rounding, but a request must
    still become a prompt of the same length.
    """
    result = Result("Replay")
    pairs = list(zip(baseline, candidate, strict=True))
    result.measure("replayed", len(pairs))
    result.measure("longest_reply", max(outcome.generated for outcome in (*baseline, *candidate)))

    changes = collections.defaultdict(list)
    for old, new in pairs:
        aspect = _gravest_change(old, new)
        if aspect is None:
            continue
        changes[aspect].append((old, new))
        if request_on and len(result.texts) < _MOST_LISTED:
            result.texts[f"line {new.line}"] = "\n".join(_evidence(old, new, request_on))

    for aspect, changed in changes.items():
        result.measure("changed", len(changed), of=aspect)
        message = f"the {aspect} changed for {_which([new for _, new in changed], len(pairs))}"
        if aspect in _ONLY_IF_EXACT and not exact:
            result.notes.append(f"not exact: {message}")
            continue
        cause = Cause.API_BROKEN
        if aspect in (_TEXT, _PROMPT):
            cause = Cause.PARITY_BROKEN
            message += f"; {hint}"
        key = f"replay/{aspect.replace(' ', '-')}"
        result.find(cause, message, lines=_evidence(*changed[0], request_on), key=key, size=len(changed))

    other_prompts = [(old, new) for old, new in pairs if _has_another_prompt(old, new)]
    if same_prompts and other_prompts:
        which = _which([new for _, new in other_prompts], len(pairs))
        message = f"the {_PROMPT} changed for {which}, which rounding cannot do"
        lines = _evidence(*other_prompts[0], request_on)
        result.find(Cause.API_BROKEN, message, lines=lines, key="replay/other-prompt", size=len(other_prompts))

    _account_for_refusals(result, pairs)
    return result


def _account_for_refusals(result: Result, pairs: Sequence[tuple[Outcome, Outcome]]) -> None:
    """Notes the requests that the baseline refused. If too few are left to compare, the result is inconclusive."""
    newly_answered = [new for old, new in pairs if new.is_answered and not old.is_answered]
    never_answered = [new for old, new in pairs if not new.is_answered and not old.is_answered]
    if newly_answered:
        result.notes.append(f"only the candidate answers {_which(newly_answered, len(pairs))}")
    if len(newly_answered) + len(never_answered) == len(pairs):
        message = "the baseline answered none of the requests, so nothing was compared"
        message += f"; the first got status {pairs[0][0].status}"
        result.find(None, message, key="replay/nothing-compared")
    elif len(never_answered) > len(pairs) / 2:
        message = f"most of the file was not tested: both builds refuse {_which(never_answered, len(pairs))}"
        result.find(None, message, key="replay/mostly-refused", size=len(never_answered))
    elif never_answered:
        result.notes.append(f"both builds refuse {_which(never_answered, len(pairs))}")


def _which(outcomes: Sequence[Outcome], total: int) -> str:
    """Names requests by their lines, as in "2 of 50 requests, on line 3, 17"."""
    lines = [str(outcome.line) for outcome in outcomes[:_MOST_LISTED]]
    if len(outcomes) > _MOST_LISTED:
        lines.append("...")
    return f"{len(outcomes)} of {total} requests, on line {', '.join(lines)}"


def _evidence(old: Outcome, new: Outcome, request_on: Callable[[int], str] | None) -> list[str]:
    """A line for each side's outcome of one request, and the request itself unless it is private."""
    lines = []
    for side, outcome in (("baseline", old), ("candidate", new)):
        facts = "no usable answer" if outcome.status == NO_ANSWER else f"status {outcome.status}"
        if outcome.is_answered:
            facts += f", {outcome.prompt_tokens} tokens in, {outcome.generated} out"
        lines.append(f"line {outcome.line}, {side}: {facts} {outcome.shown}".rstrip())
    if request_on:
        lines.append(request_on(new.line))
    else:
        lines.append("requests and replies are private; to see them, set `show = true` under `replay`")
    return lines
