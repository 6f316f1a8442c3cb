"""Turns replies into JSON that two healthy boots give alike: without clocks, random ids and the build's own name."""

from __future__ import annotations

import array
import base64
import functools
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.diff import streams
from pytest_rig.checks.diff.cases import Case, Request, Response, View

_UNSTEADY_HEADERS = ("date", "content-length", "connection", "keep-alive", "etag", "last-modified")
_UNSTEADY = ("build_info", "system_fingerprint", "id_task", "n_written", "n_read", "total_bytes")
"""Of these, only whether they are empty is kept."""
_DATES = ("created", "created_at", "completed_at", "started_at", "process-start-time-unix")
_IDS = ("id", "call_id", "item_id", "tool_call_id")
_RANDOM_PART = re.compile(r"[A-Za-z0-9]{24,}$")
_MEDIA_MARKER = re.compile(r"<__media_\w*__>")
_METRIC = re.compile(r"([^\s#]+) (\S+)")
_A_YEAR = 365 * 86400
_SHORT_REPLY = 4000
_FULL_CONTEXT = 8000
"""Only a reply that nobody stopped fills this much of the generated model's context."""


@dataclass(frozen=True)
class Reading:
    """One reply, ready to be compared."""

    status: int
    content: Json
    """Its `headers`, and its `body`, `stream`, `metrics` or `text`."""
    computed: int | None = None
    """The tokens of its prompt that were not in the cache, if it says."""
    is_broken: bool = False
    """It is a 5xx, broke off, or has an error or an unreadable event in its stream."""


def read(case: Case, responses: Sequence[Response]) -> list[Reading]:
    """The readings of a case's responses."""
    reader = _Reader()
    return [reader.read(request, response) for request, response in zip(case.steps, responses, strict=False)]


class _Reader:
    """Reads the replies of one case. An id becomes its number within the case, so ids that must match still do."""

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}
        self._first_counters: dict[str, float] = {}
        self._last_text: object = None
        self._seconds = 0.0
        self._is_pinned = False
        self._computed: list[int] = []

    def read(self, request: Request, response: Response) -> Reading:
        self._seconds = response.seconds
        self._computed = []
        self._is_pinned = isinstance(request.body, dict) and request.body.get("id_slot") not in (None, -1)
        is_broken = response.status >= 500 or not response.status
        if request.view is View.STATUS:
            return Reading(response.status, {}, is_broken=is_broken)

        headers = {name: value for name, value in response.headers.items() if name not in _UNSTEADY_HEADERS}
        content = {"headers": self._steady("", headers), **self._content(response)}
        if "stream" in content:
            is_broken = is_broken or bool({"error", streams.MALFORMED} & content["stream"]["events"].keys())
        if response.status == 200:
            content = self._viewed(request.view, content)
        return Reading(response.status, content, self._computed[-1] if self._computed else None, is_broken)

    def _content(self, response: Response) -> Json:
        try:
            text = _MEDIA_MARKER.sub("<__media__>", response.body.decode())
        except UnicodeDecodeError:
            return {"bytes": "not UTF-8"}
        kind = response.headers.get("content-type", "")
        if "event-stream" in kind:
            events = [(name, self._steady("", data)) for name, data in streams.events_of(text)]
            return {"stream": streams.summary_of(events) | {"ending": text[-2:]}}
        if text.startswith("# "):
            return {"metrics": self._metrics(text)}
        if "html" in kind:  # the web interface changes with every build
            return {"page": bool(text)}
        try:
            return {"body": self._steady("", json.loads(text))}
        except (ValueError, RecursionError):
            return {"message": text}

    def _viewed(self, view: View, content: Json) -> Json:
        body = content.get("body")
        if view is View.SHAPE:
            return dict(_shape_of(content))
        if view is View.LENGTH:
            return {"is short": len(str(body)) < _SHORT_REPLY}
        if view is View.NOVELTY and isinstance(body, dict):
            text = body.get("content", body.get("choices"))
            is_repeated = text == self._last_text
            self._last_text = text
            return {"repeats the last reply": is_repeated}
        if view is View.LOAD and "metrics" in content:
            gauges = {name: metric.get("value") for name, metric in content["metrics"].items() if "requests_" in name}
            return {"metrics": {name: bool(value) for name, value in gauges.items()}}
        if not isinstance(body, list) or not all(isinstance(slot, dict) for slot in body):
            return content
        if view is View.LOAD:
            is_full = any(slot.get("n_prompt_tokens", 0) > _FULL_CONTEXT for slot in body)
            return {"busy slots": sum(bool(slot.get("is_processing")) for slot in body), "context is full": is_full}
        if view is View.LAST_SLOT:
            last: Json = next((slot for slot in body if slot.get("served last")), {})
            return {"slot": last | {"id": isinstance(last.get("id"), int)}}
        return content

    def _steady(self, key: str, value: Any) -> Any:
        """The value that a reply has under this key, without what changes from boot to boot."""
        if isinstance(value, dict):
            return self._steady_object(value)
        if isinstance(value, list):
            if value and not isinstance(value[0], dict | list):
                return value
            return [self._steady(key, item) for item in _with_last_slot_marked(value)]
        if key in _UNSTEADY:
            return type(value)(bool(value)) if value is not None else None
        if key == "id_slot" and isinstance(value, int) and not self._is_pinned:
            return min(value, 0)  # the server may choose any slot
        if key in _DATES:
            return _kind_of_date(value)
        if key in _IDS and isinstance(value, str) and _RANDOM_PART.search(value):
            number = self._ids.setdefault(value, len(self._ids) + 1)
            return _RANDOM_PART.sub(f"<id {number}>", value)
        if key == "embedding" and isinstance(value, str):
            return {"base64": _floats_of(value)}
        if isinstance(value, int | float) and key.endswith(("_ms", "_per_second")) and not key.startswith("t_max"):
            return "a time" if value >= 0 else "a negative time"
        return value

    def _steady_object(self, found: Json) -> Json:
        steady = dict(found)
        for key, value in found.items():
            if _may_be_unsteady(key) or type(value) in (dict, list):
                steady[key] = self._steady(key, value)
        if _are_numbers(found, "prompt_n", "prompt_ms", "predicted_n", "predicted_ms"):
            self._computed.append(found["prompt_n"])
            steady |= self._what_timings_imply(found)
        elif _are_numbers(found, "input_tokens", "cache_read_input_tokens"):  # Anthropic's leaves the cached ones out
            self._computed.append(found["input_tokens"])
            steady["uncached input_tokens"] = steady.pop("input_tokens")
            steady["input_tokens"] = found["input_tokens"] + found["cache_read_input_tokens"]
        return steady

    def _what_timings_imply(self, timings: Json) -> Json:
        """Times differ from boot to boot, but how they fit the counts and the clock does not."""
        implied: Json = {"within the request's time": timings["prompt_ms"] + timings["predicted_ms"] <= self._limit_ms}
        if _are_numbers(timings, "cache_n"):
            implied["prompt_n + cache_n"] = timings["prompt_n"] + timings["cache_n"]
        for phase in ("prompt", "predicted"):
            count, milliseconds = timings[f"{phase}_n"], timings[f"{phase}_ms"]
            rate, each = timings.get(f"{phase}_per_second"), timings.get(f"{phase}_per_token_ms")
            if count < 2 or not isinstance(rate, float) or not isinstance(each, float):
                continue
            # Some builds leave the first token out of a rate, so one token more or less is no fault.
            fits = abs(rate * milliseconds / 1000 - count) < 1.5 and abs(rate * each - 1000) < 1
            implied[f"{phase} rates fit"] = fits and milliseconds > 0
        return {"implied": implied}

    @property
    def _limit_ms(self) -> float:
        # The server's clock may run a little faster than ours, and the two phases may share a step.
        return 2000 * self._seconds + 5

    def _metrics(self, text: str) -> Json:
        """Prometheus's text format, by name. A counter is given as its rise since the case first read it."""
        metrics: dict[str, Json] = {}
        for line in text.splitlines():
            words = line.split(" ", 3)
            sample = _METRIC.fullmatch(line)
            if line.startswith("# ") and len(words) == 4:
                metrics.setdefault(words[2], {})["message" if words[1] == "HELP" else words[1]] = words[3]
            elif sample and re.fullmatch(r"[-+.\de]+", sample[2]):
                metrics.setdefault(sample[1], {})["value"] = self._metric(sample[1], float(sample[2]))
            elif line:
                metrics.setdefault("format", {})["unreadable line"] = True
        metrics["format"] = {"is readable": "format" not in metrics and text.endswith("\n")}
        return metrics

    def _metric(self, name: str, value: float) -> object:
        if name.endswith("_total"):
            value -= self._first_counters.setdefault(name, value)
        if name.endswith("_seconds_total"):
            return "a time" if 0 < value * 1000 <= self._limit_ms else f"{'too long' if value else 'no'} time"
        if name.endswith("_seconds"):
            return "a rate" if value > 0 else "no rate"
        return value


@functools.cache
def _may_be_unsteady(key: str) -> bool:
    """Whether a plain value under this key needs a look. Most need none, and a run has millions."""
    return key in (*_UNSTEADY, *_DATES, *_IDS, "id_slot", "embedding") or key.endswith(("_ms", "_per_second"))


def _are_numbers(found: Json, *keys: str) -> bool:
    return all(isinstance(found.get(key), int | float) for key in keys)


def _with_last_slot_marked(items: list[Any]) -> list[Any]:
    """In the list of /slots, marks the slot with the latest task, whose number itself is not compared."""
    used = [item for item in items if isinstance(item, dict) and _are_numbers(item, "id_task")]
    if used:
        max(used, key=lambda slot: slot["id_task"])["served last"] = True
    return items


def _kind_of_date(value: object) -> object:
    if not value or not str(value).isdigit():
        return value
    unit = "seconds" if abs(int(str(value)) - time.time()) < _A_YEAR else "something other than seconds since 1970"
    return f"{unit}, as {type(value).__name__}"


def _floats_of(text: str) -> object:
    try:
        return list(array.array("f", base64.b64decode(text, validate=True)))
    except ValueError:
        return "unreadable"


def _shape_of(value: Any) -> Any:
    """The value with each string and number replaced by the empty one of its type, and each list by its first item."""
    if isinstance(value, dict):
        return {key: _shape_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shape_of(item) for item in value[:1]]
    return type(value)()
