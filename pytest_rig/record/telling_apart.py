"""Finds what tells a good build's reply from a bad one's, in a form that a script can check. It is all pure."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import fmean

from pytest_rig.core.reproduction import CONTENT_TYPE, STATUS, Answer, Expectation, Request, Rule

Fields = dict[str, list[object]]
"""A reply's values by their path, with `*` for each index."""

_VOLATILE = re.compile(
    r"(^|[._])(id|ids|created|at|ms|second|model|alias|path|fingerprint|info|slot|task|seed|marker|filename)$"
    r"|prompt_progress"
)
"""The fields whose values differ between two boots of one build, or name the build or its files."""
_CACHE_COUNTS = {"cache_n": Rule.AT_LEAST, "cached_tokens": Rule.AT_LEAST, "prompt_n": Rule.AT_MOST}
_GENERATED = re.compile(
    r"(\*\.)?(content|choices\.\*\.(text|(message|delta)\.(content|reasoning_content))"
    r"|content\.\*\.text|delta\.text|output\.\*\.content\.\*\.text)"
)
"""The fields in which the server's routes give the generated text."""
_TYPES = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


class Weight(IntEnum):
    """How little a difference says. Two healthy builds may round differently, and so write different texts."""

    STATUS = 0
    STRUCTURE = 1
    RELATION = 2
    VALUE = 3
    TEXT = 5
    FOLLOWS_FROM_TEXT = 7
    ADDITION = 8


@dataclass(frozen=True)
class Difference:
    expectation: Expectation
    weight: Weight


def fields_of(answer: Answer) -> Fields:
    """Every value in the reply's JSON, objects and arrays included. Empty if it holds none."""
    fields: Fields = collections.defaultdict(list)
    try:
        _add_values(fields, "", _events(answer.body) if is_stream(answer) else json.loads(answer.body))
    except (ValueError, RecursionError):
        return {}
    return dict(fields)


def is_stream(answer: Answer) -> bool:
    return answer.body.startswith(("data:", "event:", "error:", ":"))


def _events(body: str) -> list[object]:
    """The events of a stream, as `Expectation.field` describes them."""
    events: list[object] = []
    name = None
    for line in body.split("\n"):
        kind, _, text = line.rstrip("\r").partition(": ")
        if kind == "event":
            name = text
        elif kind in ("data", "error"):
            event = text if text == "[DONE]" else json.loads(text)
            if kind == "error":
                event = {"error": event}
            if name and isinstance(event, dict):
                event["@event"] = name
            events.append(event)
            name = None
    return events


def _add_values(fields: Fields, path: str, value: object) -> None:
    if path:
        fields[path].append(value)
        path += "."
    if isinstance(value, dict):
        for key, item in value.items():
            _add_values(fields, path + key, item)
    elif isinstance(value, list):
        for item in value:
            _add_values(fields, path + "*", item)


def text_fields(fields: Fields) -> list[str]:
    """The paths at which the reply has generated text."""
    return [path for path, values in fields.items() if _GENERATED.fullmatch(path) and _joined(values)]


def generated_text(fields: Fields) -> str:
    return "".join(_joined(fields[path]) for path in text_fields(fields))


def is_repeatable(request: Request) -> bool:
    """Whether one build gives the same text each time: the request is greedy, has a seed, or generates nothing."""
    try:
        body = json.loads(request.body)
    except (ValueError, RecursionError):
        return True
    if not isinstance(body, dict) or not re.search(r"completion|messages$|responses|infill", request.path):
        return True
    return body.get("temperature") == 0 or body.get("top_k") == 1 or body.get("seed") not in (None, -1)


def differences(good: Answer, bad: Answer, *, with_values: bool = True) -> list[Difference]:
    """Expectations that the good reply meets and the bad one does not, the most telling first.

    Without `with_values` only the replies' forms are compared, as for a request whose text is drawn at random.
    """
    if good.status != bad.status:
        return [Difference(Expectation(STATUS, Rule.EQUALS, good.status), Weight.STATUS)]
    found = []
    media_type = good.content_type.partition(";")[0]
    if media_type not in bad.content_type:
        found.append(Difference(Expectation(CONTENT_TYPE, Rule.CONTAINS, media_type), Weight.STRUCTURE))
    old, new = fields_of(good), fields_of(bad)
    found += _in_form(old, new)
    if with_values:
        found += _in_values(old, new)
    return sorted(found, key=lambda difference: difference.weight)


def _in_form(old: Fields, new: Fields) -> Iterator[Difference]:
    """Fields that were lost or added, that have another type, or that have become empty."""
    for path, values in old.items():
        if path not in new:
            if _has_parent(path, new) and "prompt_progress" not in path:
                yield Difference(Expectation(path, Rule.PRESENT), Weight.STRUCTURE)
            continue
        old_types, new_types = set(map(_type_of, values)), set(map(_type_of, new[path]))
        for lost in sorted(old_types - new_types):
            yield Difference(Expectation(path, Rule.TYPE, lost), Weight.STRUCTURE)
        for gained in sorted(new_types - old_types):
            yield Difference(Expectation(path, Rule.NEVER_TYPE, gained), Weight.VALUE)
        if _joined(values) and all(value == "" for value in new[path]):
            yield Difference(Expectation(path, Rule.NOT_EMPTY), Weight.STRUCTURE)
    for path in new:
        if path not in old and _has_parent(path, old):
            weight = Weight.STATUS if path in ("error", "*.error") else Weight.ADDITION
            yield Difference(Expectation(path, Rule.ABSENT), weight)


def _in_values(old: Fields, new: Fields) -> Iterator[Difference]:
    is_same_text = generated_text(old) == generated_text(new)
    weight = Weight.VALUE if is_same_text else Weight.FOLLOWS_FROM_TEXT
    for path, values in old.items():
        others = new.get(path)
        if not others or values == others or _VOLATILE.search(path):
            continue
        name = path.rpartition(".")[2]
        numbers, other_numbers = numbers_in(values), numbers_in(others)
        if _joined(values) != _joined(others) and _holds_only_text(values):
            text_weight = Weight.TEXT if _GENERATED.fullmatch(path) else weight
            yield Difference(Expectation(path, Rule.TEXT, _joined(values)), text_weight)
        elif name in _CACHE_COUNTS and numbers and other_numbers:
            yield from _in_cache_use(path, _CACHE_COUNTS[name], numbers[-1], other_numbers[-1])
        elif any(isinstance(number, float) for number in numbers):
            yield from _in_numbers(path, numbers, other_numbers)
        elif isinstance(values[-1], int) and values[-1] != others[-1]:
            yield Difference(Expectation(path, Rule.EQUALS, values[-1]), weight)


def _in_cache_use(path: str, rule: Rule, good: float, bad: float) -> Iterator[Difference]:
    """A limit halfway between the two counts, if the bad reply took less from the cache."""
    is_worse = bad < good if rule is Rule.AT_LEAST else bad > good
    if is_worse:
        yield Difference(Expectation(path, rule, (good + bad) / 2), Weight.VALUE)


def _in_numbers(path: str, good: Sequence[float], bad: Sequence[float]) -> Iterator[Difference]:
    """For logprobs, an embedding or a setting: the good reply's numbers, with half the distance as the limit."""
    gaps = [abs(ours - theirs) for ours, theirs in zip(good, bad, strict=False)]
    if not any(gaps):
        return
    weight = Weight.TEXT
    if not re.search("prob|embedding|score", path):  # a setting, which rounding does not touch
        weight = Weight.VALUE
        gaps = gaps[: next(index for index, gap in enumerate(gaps) if gap) + 1]
    yield Difference(Expectation(path, Rule.NEAR, tuple(good[: len(gaps)]), fmean(gaps) / 2), weight)


def relations(good: Sequence[str], bad: Sequence[str]) -> Iterator[tuple[int, Rule, int]]:
    """Two replies whose texts are equal on one build only, as (later index, what holds on the good build, earlier).

    Unlike a text itself, such a relation holds on any hardware. An empty text is related to none.
    """
    for rule, equal, unequal in ((Rule.SAME_AS, good, bad), (Rule.DIFFERS_FROM, bad, good)):
        latest: dict[str, int] = {}
        for index, text in enumerate(equal):
            if not text or not unequal[index]:
                continue
            if text in latest and unequal[latest[text]] != unequal[index]:
                yield index, rule, latest[text]
            latest[text] = index


def numbers_in(values: Sequence[object]) -> list[float]:
    return [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]


def _has_parent(path: str, fields: Fields) -> bool:
    parent = path.rpartition(".")[0]
    return not parent or parent in fields


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _holds_only_text(values: Sequence[object]) -> bool:
    return all(value is None or isinstance(value, str) for value in values)


def _joined(values: Sequence[object]) -> str:
    return "".join(value for value in values if isinstance(value, str))
