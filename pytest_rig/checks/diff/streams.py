"""Reads a stream of server-sent events as a client would: their order, and what the events of each kind add up to."""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Sequence
from typing import Any

from pytest_rig.agent.wire import Json

MALFORMED = "malformed"
_JOINED = ("content", "text", "delta", "reasoning_content", "thinking", "arguments", "partial_json", "name")
"""A client joins the strings under these keys."""
_TELLING = ("role", "reasoning_content", "tool_calls", "finish_reason", "stop", "usage", "prompt_progress", "error")
"""An event without a name is known by which of these it has."""

Event = tuple[str, Any]
"""Its name, which may be empty, and its data."""


def events_of(text: str) -> list[Event]:
    """The stream's events, without comments. One that no client could read has the name MALFORMED."""
    events: list[Event] = []
    for block in text.split("\n\n"):
        lines = [line for line in block.split("\n") if line and not line.startswith(":")]
        if not lines:
            continue
        name = ""
        if lines[0].startswith("event: "):
            name = lines.pop(0).removeprefix("event: ")
        if lines == ["data: [DONE]"]:
            events.append(("[DONE]", {}))
            continue
        data = None
        if len(lines) == 1 and lines[0].startswith("data: "):
            try:
                data = json.loads(lines[0].removeprefix("data: "))
            except ValueError:
                data = None
        events.append((name, data) if isinstance(data, dict) else (MALFORMED, {}))
    return events


def summary_of(events: Sequence[Event]) -> Json:
    """The order of the kinds of event, how many each kind has, and what those say together.

    Several choices share a stream in any order, so each has an order of its own.
    """
    orders = collections.defaultdict(list)
    by_kind = collections.defaultdict(list)
    has_several = any(_choice_of(name, data) for name, data in events)
    for name, data in events:
        choice = _choice_of(name, data)
        if has_several and data.get("choices") == []:  # a choice's usage does not say whose it is
            choice = "any"
        kind = _kind_of(name, data)
        if choice:
            kind += f" of choice {choice}"
        orders[choice].append(kind)
        by_kind[kind].append(data)
    order = [kind for choice in sorted(orders) for kind, _ in itertools.groupby(orders[choice])]
    return {
        "order": ", ".join(order),
        "last event": events[-1][0] if events else "",
        "counts": {kind: len(found) for kind, found in by_kind.items()},
        "events": {kind: _merged("", found) for kind, found in by_kind.items()},
    }


def _first_choice(data: Json) -> Json:
    choices = data.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return choices[0]
    return {}


def _choice_of(name: str, data: Json) -> str:
    """The number of the choice that an event belongs to. Empty for the first."""
    if name:
        return ""
    return str(_first_choice(data).get("index") or data.get("index") or "")


def _kind_of(name: str, data: Json) -> str:
    if name:
        block = data.get("index")
        return name if block is None else f"{name} {block}"
    choice = _first_choice(data)
    delta = choice.get("delta")
    fields = data | choice | (delta if isinstance(delta, dict) else {})
    return " and ".join(key for key in _TELLING if fields.get(key)) or "text"


def _merged(key: str, values: Sequence[Any]) -> Any:
    """What the values that successive events have under one key add up to."""
    values = [value for value in values if value is not None] or [None]
    if len(values) == 1 and not isinstance(values[0], dict | list):
        return values[0]
    if all(isinstance(value, dict) for value in values):
        return _merged_objects(values)
    if all(isinstance(value, list) for value in values):
        return _merged_lists(values)
    if key in _JOINED and all(isinstance(value, str) for value in values):
        return "".join(values)
    distinct = [value for value, _ in itertools.groupby(values)]
    return distinct[0] if len(distinct) == 1 else distinct


def _merged_objects(objects: Sequence[Json]) -> Json:
    merged = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
        values = [each[key] for each in objects if key in each]
        merged[key] = _merged(key, values)
        if len(values) == len(objects) and key not in _JOINED:
            merged[f"{key} in every event"] = True
    return merged


def _merged_lists(lists: Sequence[list[Any]]) -> list[Any]:
    """Items that have an index, as calls and choices do, are merged by it. Others follow one another."""
    items = list(itertools.chain.from_iterable(lists))
    if not all(isinstance(item, dict) and "index" in item for item in items):
        return items
    by_index = collections.defaultdict(list)
    for item in items:
        by_index[str(item["index"])].append(item)
    return [_merged_objects(found) for found in by_index.values()]
