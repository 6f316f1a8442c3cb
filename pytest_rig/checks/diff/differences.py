"""How the candidate's replies to one case differ from the baseline's, and which of those differences block."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from pytest_rig.checks.diff.cases import Case, Outcome, Request, Validity, View, Work
from pytest_rig.checks.diff.reading import Reading, read
from pytest_rig.checks.diff.requests import table

Path = tuple[str | int, ...]

# fmt: off
_WORK = frozenset({
    "cache_n", "prompt_n", "cached_tokens", "cache_read_input_tokens", "uncached input_tokens", "prompt_progress",
    "n_prompt_tokens_cache", "n_prompt_tokens_processed", "prompt rates fit",
})
_DRAFTS = ("draft_n", "draft_n_accepted")
_SETTINGS = ("generation_settings", "params")
_INTERNAL = frozenset({
    "grammar", "grammar_lazy", "grammar_triggers", "preserved_tokens", "chat_format", "generation_prompt",
    "reasoning_in_content", "thinking_forced_open",
})
"""Among the settings that a reply repeats, these are the server's own workings. Their effect is what is compared."""
_OUTPUT = frozenset({
    "content", "text", "delta", "reasoning_content", "thinking", "arguments", "partial_json", "tool_calls", "output",
    "prompt", "tokens", "prob", "top_probs", "finish_reason", "stop_reason",
})
_PROMPT_LENGTHS = frozenset({
    "prompt_tokens", "input_tokens", "tokens_evaluated", "n_prompt_tokens", "prompt_n + cache_n",
})
# fmt: on
PROMPT_LENGTH = "the prompt's length"
_NOT_SERVED = (404, 501)
_CLOSE = 1e-4
"""How far a number may move. The generated model's logits are exact, but builds take logarithms in their own ways."""
_CLOSE_VECTORS = 0.02
"""The same for an embedding, as a share of its length, and for a rank."""
_NEGLIGIBLE_LOGPROB = -60


class Kind(IntEnum):
    """The kinds of difference, gravest first."""

    DIED = 0
    STATUS = 1
    OUTPUT = 2
    ORDER = 3
    MORE_WORK = 4
    LOST = 5
    TYPE = 6
    VALUE = 7
    # The rest does not block.
    FIXED = 10
    HONOURED = 11
    ACCEPTED = 12
    REFUSED = 13
    NEW = 14
    WORDING = 15
    LESS_WORK = 16
    INTERNAL = 17
    ASKED_FOR = 18
    SPACING = 19

    @property
    def blocks(self) -> bool:
        return self < Kind.FIXED


@dataclass(frozen=True)
class Difference:
    """One way in which one reply differs."""

    kind: Kind
    path: Path
    old: Any
    new: Any
    step: int = 0

    @property
    def field(self) -> str:
        """The end of its path, which is the same on every route and in a stream, as in `usage.total_tokens`."""
        path = self.path[3:] if self.path[:2] == ("stream", "events") else self.path
        names = [name for name in _names(path) if name not in ("body", "__verbose")]
        names = ["settings" if name in _SETTINGS else name for name in names]
        if "embedding" in names:
            return "embedding"
        if self.kind is Kind.VALUE and names and names[-1] in _PROMPT_LENGTHS:
            return PROMPT_LENGTH
        return ".".join(names[-2:]) or "body"

    @property
    def is_of_the_settings(self) -> bool:
        """Whether it lies in the settings that a reply repeats."""
        return bool(set(_SETTINGS).intersection(_names(self.path)))

    def __str__(self) -> str:
        where = ".".join(map(str, self.path)).removeprefix("body.")
        if self.kind is Kind.LOST:
            return f"{where} is gone; it was {_shown(self.old)}"
        if self.kind is Kind.NEW:
            return f"{where} is new"
        old, new = _where_they_differ(self.old, self.new)
        return f"{where} was {old}, and is now {new}"


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:117]}..."


def _where_they_differ(old: object, new: object) -> tuple[str, str]:
    """Both values for a person to read. Long texts are shown from shortly before their first difference."""
    if isinstance(old, str) and isinstance(new, str):
        shared = next((place for place, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), None)
        start = (min(len(old), len(new)) if shared is None else shared) - 30
        if start > 30:
            return _shown(f"...{old[start:]}"), _shown(f"...{new[start:]}")
    return _shown(old), _shown(new)


def differences(case: Case, old: Outcome, new: Outcome, again: Outcome | None = None) -> list[Difference]:
    """How `new` differs from `old`, gravest first.

    `again` is the baseline's second boot. Where that differs from the first, only a field's presence and type count.
    """
    if old.ending or (again and again.ending):
        if new.ending:
            return []
        return [Difference(Kind.FIXED, ("the server",), "dead or hung", "alive")]
    if new.ending:
        return [Difference(Kind.DIED, ("the server",), "alive", "dead or hung", len(new.responses))]

    found = _of_responses(case, old, new)
    if again and found:
        noise = _of_responses(case, old, again) + _of_responses(case, again, old)
        found = [each for each in found if not _is_noise(each, noise)]
    return sorted(found, key=lambda each: each.kind)


def _is_noise(difference: Difference, noise: Sequence[Difference]) -> bool:
    for other in noise:
        if other.step != difference.step:
            continue
        if other.kind in (Kind.STATUS, Kind.FIXED, Kind.ACCEPTED, Kind.REFUSED):
            return True
        is_of_shape = difference.kind in (Kind.LOST, Kind.TYPE, Kind.STATUS)
        if is_of_shape and other.kind not in (Kind.LOST, Kind.TYPE):
            continue
        # With another text come other counts, events and probabilities.
        noisy = _names(other.path)
        if other.kind is Kind.OUTPUT or _names(difference.path)[: len(noisy)] == noisy:
            return True
    return False


def _names(path: Path) -> list[str]:
    """The keys of a path, without its places in lists."""
    return [name.removesuffix(" in every event") for name in path if isinstance(name, str)]


def _of_responses(case: Case, old: Outcome, new: Outcome) -> list[Difference]:
    found: list[Difference] = []
    for step, (before, after) in enumerate(zip(read(case, old.responses), read(case, new.responses), strict=True)):
        if case.steps[step].view is View.LAST_SLOT and step and old.responses[step - 1].status != 200:
            continue  # the slot still shows an earlier case
        found += [replace(each, step=step) for each in _of_readings(case, case.steps[step], before, after)]
        if before.status != after.status:
            break  # the later steps now meet a server in another state
    return found


def _of_readings(case: Case, request: Request, old: Reading, new: Reading) -> Iterator[Difference]:
    if old.status != new.status:
        yield Difference(_kind_of_status(case, request, old, new), ("status",), old.status, new.status)
        return
    if old.is_broken and not new.is_broken:
        yield Difference(Kind.FIXED, ("the stream",), "broken", "whole")
        return

    if case.validity is Validity.INVALID and old.status == 200 and old.is_broken == new.is_broken:
        return
    if json.dumps(old.content) == json.dumps(new.content):  # as for nearly all, and much quicker than the walk below
        return

    compares_work = case.work is not Work.IGNORED
    if compares_work and old.computed is not None and new.computed is not None and old.computed != new.computed:
        compares_work = False
        kind = Kind.MORE_WORK
        if new.computed < old.computed:
            kind = Kind.VALUE if case.work is Work.EXACT else Kind.LESS_WORK
        yield Difference(kind, ("prompt tokens computed",), old.computed, new.computed)

    for difference in _of_values((), old.content, new.content):
        judged = _judged(difference, compares_work)
        if judged is not None:
            yield replace(difference, kind=judged)


def _kind_of_status(case: Case, request: Request, old: Reading, new: Reading) -> Kind:
    if old.status in _NOT_SERVED:
        route = f"{request.method} {request.path.partition('?')[0]}"
        has_lost_a_guard = route in table.OFF_BY_DEFAULT and 200 <= new.status < 300
        # A route that is new may fail at our request, which no client has sent it before.
        is_newly_broken = new.is_broken and new.status != 501 and route not in table.ROUTES
        return Kind.STATUS if has_lost_a_guard or is_newly_broken else Kind.ACCEPTED
    if 200 <= new.status < 300 and not 200 <= old.status < 300:
        has_lost_a_check = old.status in (401, 403, 503) or (case.validity is not Validity.VALID and old.status)
        return Kind.STATUS if has_lost_a_check else Kind.ACCEPTED
    if case.validity is Validity.INVALID and old.status == 200 and new.status:
        return Kind.REFUSED
    if old.is_broken and old.status != 503 and 400 <= new.status < 500 and new.status != 404:
        return Kind.FIXED
    return Kind.STATUS


def _judged(difference: Difference, compares_work: bool) -> Kind | None:
    """The kind that a plain difference has in its place in the reply. None if it means nothing there."""
    kind = difference.kind
    names = _names(difference.path)
    last = names[-1] if names else ""
    is_value = kind is Kind.VALUE

    if names[:2] == ["stream", "counts"]:
        has_stopped_streaming = is_value and difference.old >= 4 and difference.new <= difference.old / 2
        return Kind.VALUE if has_stopped_streaming else None
    if names[:2] == ["stream", "order"]:
        return Kind.ORDER
    if names[:2] == ["stream", "events"] and len(names) == 3 and not is_value:
        return None  # a kind of event that came or went shows in the order
    if kind is Kind.NEW:
        return _kind_of_new_field(difference, names)
    if not compares_work and _WORK.intersection(names) and (is_value or last == "prompt rates fit"):
        return None
    if is_value and last == "top_logprobs" and not difference.old:
        return Kind.NEW  # older builds leave those of drafted tokens out
    if is_value and (last in _DRAFTS or "spec_decode" in ".".join(names)):
        return Kind.VALUE if difference.old and not difference.new else Kind.INTERNAL
    if _INTERNAL.intersection(names) and set(_SETTINGS).intersection(names):
        return Kind.INTERNAL
    if is_value and ("next_token" in names or last == "generated"):
        return None  # what an idle slot still holds of its last reply
    if is_value and last == "message" and difference.new:
        return Kind.WORDING
    if is_value and last in _OUTPUT and not set(_SETTINGS).intersection(names):
        return Kind.OUTPUT
    return kind


def _kind_of_new_field(difference: Difference, names: Sequence[str]) -> Kind | None:
    """A new field is only listed, unless it shows a text or undoes what the request has asked for."""
    last = names[-1]
    if str(difference.path[-1]).endswith(" in every event") or "implied" in names:
        return None
    is_in_settings = bool(set(_SETTINGS).intersection(names))
    if last in ("prompt", "generated", "__verbose", "completion_probabilities") and not is_in_settings:
        return Kind.VALUE
    if last in ("reasoning_content", "tool_calls") and difference.new:
        return Kind.OUTPUT
    return Kind.NEW


def _of_values(path: Path, old: Any, new: Any) -> Iterator[Difference]:
    """The plain differences between two JSON values: LOST, NEW, TYPE and VALUE."""
    if type(old) is not type(new) and not (type(old) is float and type(new) is int):
        yield Difference(Kind.TYPE, path, old, new)
    elif isinstance(old, dict):
        for key, value in old.items():
            if key in new:
                yield from _of_values((*path, key), value, new[key])
            else:
                yield Difference(Kind.LOST, (*path, key), value, None)
        for key in new:
            if key not in old:
                yield Difference(Kind.NEW, (*path, key), None, new[key])
    elif isinstance(old, list):
        yield from _of_lists(path, old, new)
    elif old != new and not (isinstance(old, float) and _are_close(path, old, new)):
        yield Difference(Kind.VALUE, path, old, new)


def _of_lists(path: Path, old: list[Any], new: list[Any]) -> Iterator[Difference]:
    if path[-1:] == ("top_probs",):
        old, new = _possible(old), _possible(new)
    if len(old) != len(new):
        yield Difference(Kind.VALUE, path, old, new)
    elif "embedding" in path and old and all(isinstance(number, int | float) for number in (*old, *new)):
        if not math.dist(old, new) <= _CLOSE_VECTORS * math.hypot(*old):
            yield Difference(Kind.VALUE, path, old, new)
    else:
        for place, (one, other) in enumerate(zip(old, new, strict=True)):
            yield from _of_values((*path, place), one, other)


def _possible(tokens: list[Any]) -> list[Any]:
    """The tokens that could be drawn. Some builds fill the list up with others, in an order that means nothing."""
    return [token for token in tokens if not isinstance(token, dict) or token.get("prob") != 0]


def _are_close(path: Path, old: float, new: float) -> bool:
    name = str(path[-1])
    if name == "logprob" and max(old, new) < _NEGLIGIBLE_LOGPROB:
        return True
    closeness = _CLOSE_VECTORS / 4 if re.search("score$", name) else _CLOSE
    return math.isclose(old, new, rel_tol=closeness, abs_tol=closeness)
