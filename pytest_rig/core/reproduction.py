"""The requests that show a fault, as plain data. A report turns them into a script that needs only curl."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

STATUS = "@status"
CONTENT_TYPE = "@content-type"
BODY = "@body"
SECONDS = "@seconds"
"""These four name what is no field of a reply's JSON. SECONDS is how long the whole reply took."""
MEMORY = "@memory"
DESCRIPTORS = "@descriptors"
"""What the server's process gains with each request of the later rounds: KiB of resident memory, and open files."""
API_KEY = "$LLAMA_API_KEY"
"""Stands for the key in a header's value."""
_LARGEST = 1e30


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    """With its query."""
    body: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    """Beyond the API key. A body is sent as application/json unless one of these says otherwise."""
    encoding: str = "utf-8"
    """How `body` becomes bytes: latin-1 for a body that is no valid UTF-8."""
    with_key: bool = True
    """It carries the launch's API key, if the launch has one."""
    with_previous: bool = False
    """It is sent while the one before it is still being answered."""
    hangs_up: bool = False
    """The client closes the connection once the reply has begun."""

    @classmethod
    def of(cls, path: str, body: bytes | Mapping[str, Any] | None = None, **details: Any) -> Request:
        """A GET, or a POST of `body`. The keywords are the other fields."""
        method = details.pop("method", "GET" if body is None else "POST")
        if body is None:
            return cls(method, path, **details)
        if not isinstance(body, bytes):
            return cls(method, path, json.dumps(body), **details)
        try:
            return cls(method, path, body.decode(), **details)
        except UnicodeDecodeError:
            return cls(method, path, body.decode("latin-1"), encoding="latin-1", **details)


@dataclass(frozen=True)
class Answer:
    """A reply as it came over the wire."""

    status: int | None
    """None if no whole reply came."""
    body: str = ""
    content_type: str = ""


class Rule(StrEnum):
    """What a good build's reply is like at a field. A field with `*` in it may match several values."""

    EQUALS = "equals"
    """The last value equals `value`: a string, number, boolean or None."""
    PRESENT = "present"
    ABSENT = "absent"
    TYPE = "type"
    """Some value has the JSON type `value`: object, array, string, number, boolean or null."""
    NEVER_TYPE = "never-type"
    """No value has that type."""
    COUNT = "count"
    """There are `value` values."""
    TEXT = "text"
    """The values, joined as a client joins a stream's pieces, are the string `value`."""
    CONTAINS = "contains"
    """The joined values contain the string `value`."""
    LACKS = "lacks"
    NOT_EMPTY = "not-empty"
    """The joined values are not the empty string."""
    AT_LEAST = "at-least"
    """The last value is a number of at least `value`."""
    AT_MOST = "at-most"
    NEAR = "near"
    """The first values differ from the numbers in `value` by at most `limit` on average."""
    SAME_AS = "same-as"
    """The joined values equal those in the reply to the request whose index is `value`."""
    DIFFERS_FROM = "differs-from"


@dataclass(frozen=True)
class Expectation:
    """Something that holds for a good build's reply, and not for the bad one's."""

    field: str
    """A path into the reply's JSON with dots between its parts, such as `choices.0.message.content`.

    `*` matches any one index or key. A stream is an array of its events, in which `[DONE]` is a string and an
    event's name is at `@event`: `*.choices.0.delta.content`, `*.@event`. Several paths may be joined by `|`.
    Or it is one of the names at the top of this module.
    """
    rule: Rule
    value: bool | int | float | str | tuple[float, ...] | None = None
    limit: float = 0.0
    request: int = -1
    """The index of the request whose reply is meant."""

    def __post_init__(self) -> None:
        # A record is JSON, which has no infinity. A logprob may be one.
        if isinstance(self.value, tuple | list):
            object.__setattr__(self, "value", tuple(map(_finite, self.value)))
        elif isinstance(self.value, float):
            object.__setattr__(self, "value", _finite(self.value))
        object.__setattr__(self, "limit", _finite(self.limit))


def _finite(number: float) -> float:
    return number if math.isfinite(number) else math.copysign(_LARGEST, number)


@dataclass(frozen=True)
class Reproduction:
    """Requests to a freshly started server, and how to tell a good build's replies from a bad one's."""

    requests: tuple[Request, ...]
    expectations: tuple[Expectation, ...] = ()
    """With none, they are derived from the difference between `good` and `bad`. A crash or a hang needs none."""
    good: Answer | None = None
    """The baseline's reply to the request that shows the fault."""
    bad: Answer | None = None
    """The candidate's."""
    launch: tuple[str, ...] = ()
    """The server's arguments, if they are not those of the test's last boot of the candidate."""
    rounds: int = 1
    """How often all the requests are sent."""
    boot: int | None = None
    """The number of the boot on which the fault showed. The record fills it in, as it does the next two."""
    timeout: float | None = None
    """Seconds after which a request that is still unanswered counts as a hang."""
    obstacle: str = ""
    """Why no reply can show the fault, if that is so. The requests are then only those that led to it."""
