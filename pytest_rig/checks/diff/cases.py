"""What is sent to a server, and what comes back, as plain data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from pytest_rig.core.outcomes import Finding

STATE_FILE = "saved-slot.state"
"""The name of a saved slot. Each server gets a name of its own in its place, since all save in one folder."""


@dataclass(frozen=True)
class Earlier:
    """Stands in a body for a value from an earlier reply of the same case."""

    step: int
    path: tuple[str | int, ...]


class Manner(Enum):
    """How a request is sent."""

    PLAIN = auto()
    TOGETHER = auto()
    """At the same time as the next request."""
    HANG_UP = auto()
    """The connection is closed as soon as the reply has begun, or at once if the reply is no stream."""
    LEAVE_OPEN = auto()
    """The reply begins, and its connection is closed only before a request that waits for an idle server."""
    UNTIL_IDLE = auto()
    """It asks for /slots, and is repeated until none is busy."""


class View(Enum):
    """How much of a reply is compared."""

    WHOLE = auto()
    STATUS = auto()
    SHAPE = auto()
    """Which fields it has, and their types."""
    LAST_SLOT = auto()
    """Of /slots, the slot that served the last request."""
    LOAD = auto()
    """Of /slots or /metrics, whether the server is busy, and whether it wrote until its context was full."""
    LENGTH = auto()
    """Whether it is short."""
    NOVELTY = auto()
    """Whether its text is that of the reply before it."""


@dataclass(frozen=True)
class Request:
    """One HTTP request."""

    path: str
    body: object = None
    """JSON, or bytes that are sent as they are. None makes it a GET, unless `verb` says otherwise."""
    verb: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    with_key: bool = True
    manner: Manner = Manner.PLAIN
    view: View = View.WHOLE
    pause: float = 0
    """Seconds to wait before it is sent."""

    @property
    def method(self) -> str:
        if self.verb:
            return self.verb
        return "GET" if self.body is None else "POST"

    @property
    def identity(self) -> str:
        """The same text for all requests with this route and body."""
        return f"{self.method} {self.path} {json.dumps(self.body, sort_keys=True, default=repr)}"


class Work(Enum):
    """How the tokens that a case's requests found in the cache, or computed, are compared."""

    IGNORED = auto()
    """They depend on the cases before it. Only their sum counts."""
    NO_MORE = auto()
    EXACT = auto()
    """Less work would be wrong too, as when the cache is meant to be bypassed."""


class Validity(Enum):
    """Whether a server has to answer a request."""

    VALID = auto()
    DOUBTFUL = auto()
    """It may refuse it, but some clients send the like. So it must go on doing what it did."""
    INVALID = auto()
    """No client can mean it. It may begin to refuse it, or answer it in any way."""


class Effect(Enum):
    """What a field's value does to the reply of a server that honours it."""

    SOME = auto()
    NONE = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Trial:
    """The one field that a case tries in its first request."""

    field: str
    effect: Effect
    control: Request
    """The same request without it, which another case sends."""
    is_extreme: bool = False
    """The value is a bound, lies beyond one, or has a wrong type."""


@dataclass(frozen=True)
class Case:
    """Requests that are sent in order, and compared as one."""

    name: str
    steps: tuple[Request, ...]
    traits: tuple[str, ...]
    """What it shares with other cases, such as a field or a route. The first is what it is meant to try."""
    validity: Validity = Validity.VALID
    trial: Trial | None = None
    work: Work = Work.IGNORED
    is_racy: bool = False
    """Its replies depend on timing, so a difference that does not show again at once was chance."""
    is_private: bool = False
    """Neither its requests nor its replies may be shown."""


def case(topic: str, detail: str, *steps: Request, traits: tuple[str, ...] = (), **options: object) -> Case:
    """A case that tries `topic`. Its route, and whether it streams, join its traits. `options` are fields of Case."""
    main = max(steps, key=lambda step: len(step.body) if isinstance(step.body, dict) else 0)
    route = main.path.partition("?")[0]
    name = f"{topic}, {detail}" if detail else topic
    if route != topic:
        name += f", on {route}"
    found = [topic, *traits, route]
    if isinstance(main.body, dict) and main.body.get("stream") is True:
        name += ", streamed"
        found += [f"streams on {route}", "streams"]
    return Case(name, steps, tuple(dict.fromkeys(found)), **options)  # type: ignore[arg-type]


def invalid_case(topic: str, detail: str, *steps: Request, traits: tuple[str, ...] = ()) -> Case:
    """A case with a request that no client can mean."""
    return case(topic, detail, *steps, traits=traits, validity=Validity.INVALID)


@dataclass(frozen=True)
class Response:
    """What came back for one request."""

    sent: bytes | None
    """The request's body as it went out."""
    status: int
    """0 if the connection closed before the reply was whole."""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    seconds: float = 0
    """From the start of its case to the end of this reply."""


@dataclass(frozen=True)
class Outcome:
    """What one boot made of one case."""

    responses: tuple[Response, ...]
    ending: Finding | None = None
    """How the server died or hung, if it did. The responses are then those that came before."""
