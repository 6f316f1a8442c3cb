"""llama-server's HTTP interface.

Nothing here is retried, and nothing waits with a deadline: keep-alive comments defeat read time-outs, so the caller
judges a stall by `progress_at`.

A retry would hide a fault, or warm a cache. Every token is read and timed as it comes: reading in bursts is cheaper,
but makes conversations that ran one after another look as if they overlapped.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qs, quote, urlencode

from pytest_rig.llama.reply import Reply
from pytest_rig.llama.traffic import Response, Traffic
from pytest_rig.llama.transport import CONNECTION_ERRORS, Pieces, send

GREEDY = {"temperature": 0, "top_k": 1, "seed": 0}
TOP_TOKENS = 10
"""How many of the likeliest tokens are kept at each step, where answers are compared."""

_PATHS_WITHOUT_A_MODEL = ("/health", "/models", "/v1/models")
_WITHHELD = "(the details are withheld, because they may quote a private request)"


def route_of(path: str) -> str:
    """A request's path without its slot number or model name, for use in a finding's key."""
    route, _, query = path.partition("?")
    route = re.sub(r"^/upstream/[^/]+", "", route)
    route = re.sub(r"/\d+$", "", route)
    actions = parse_qs(query).get("action")
    return f"{route}/{actions[0]}" if actions else route


class Refused(Exception):
    """The server answered with an error status, or with an error event in a stream."""

    def __init__(self, path: str, status: int, body: str, *, is_private: bool = False) -> None:
        """With `is_private`, the exception's text leaves out the server's message, and `body` is empty."""
        self.status = status
        self.body = "" if is_private else body
        self.key = f"status[{route_of(path)}]={status}"
        details = _error_details(body)
        self.kind = str(details.get("type", ""))
        self._message = str(details.get("message", details))
        super().__init__(f"{path} answered {status}: {_WITHHELD if is_private else self._message}")

    @property
    def is_context_overflow(self) -> bool:
        """Whether the request did not fit in the context, in any of the wordings that builds have for that."""
        wordings = ("exceeds the available context", "has been exceeded")
        return "exceed" in self.kind or any(wording in self._message for wording in wordings)


def _error_details(body: str) -> dict[str, Any]:
    """The error object in a reply's body. A body that has none becomes its message."""
    error: object = body
    with contextlib.suppress(ValueError, AttributeError):
        answer = json.loads(body)
        error = answer.get("error", answer)
    if isinstance(error, dict):
        return error
    return {"message": str(error)[:300]}


class Disconnected(Exception):
    """No complete answer came."""

    def __init__(self, path: str, reason: str, *, is_private: bool = False) -> None:
        """With `is_private`, the exception's text leaves out the reason, which may quote the reply."""
        self.key = f"no-answer[{route_of(path)}]"
        if is_private:
            reason = f"no complete answer came {_WITHHELD}"
        super().__init__(f"{path}: {reason}")


class Client:
    """Sends requests to one server, and notes when it last made progress."""

    def __init__(self, url: str, api_key: str | None = None, *, host: str | None = None) -> None:
        """`host` is the server's own name and port, where `url` is that of a port forward to it."""
        self.url = url.rstrip("/")
        self.api_key = api_key
        self._headers = {"Connection": "close", "Content-Type": "application/json"}
        if host:
            self._headers["Host"] = host
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.model: str | None = None
        """The name by which a router or a proxy knows the model under test."""
        self.has_upstream = False
        """The server is llama-swap, which has a model's own endpoints under /upstream/NAME."""
        self.progress_at = time.monotonic()
        """When a token, a prefill step or a whole answer last came."""
        self.tokens_received = 0
        self.abandoned = False
        """Set it, and open streams hang up when they next hear from the server."""
        self.is_private = False
        """Set it, and no exception's text quotes the server."""
        self.traffic = Traffic()

    def addressed(self, path: str, data: bytes | None) -> tuple[str, bytes | None]:
        """The path and body with which a request reaches the model under test behind a router or a proxy.

        A request that names a model other than "default" is left as it is.
        """
        if not self.model or path in _PATHS_WITHOUT_A_MODEL or "model=" in path:
            return path, data
        if self.has_upstream and not path.startswith("/v1/"):
            return f"/upstream/{quote(self.model)}{path}", data
        if data is None:
            separator = "&" if "?" in path else "?"
            return path + separator + urlencode({"model": self.model}, quote_via=quote), data
        with contextlib.suppress(ValueError, AttributeError):  # a body that is no JSON object is meant to be refused
            body = json.loads(data)
            if body.get("model", "default") == "default":
                return path, json.dumps(body | {"model": self.model}).encode()
        return path, data

    def models(self) -> dict[str, dict[str, Any]]:
        """The status of each of a router's models, by name. Asking for it does not count as progress."""
        with self._request("/models") as pieces:
            listed = json.loads(_text_of(pieces))["data"]
            return {model["id"]: model["status"] for model in listed}

    def load(self, model: str) -> None:
        """Asks a router to begin loading a model, unless it has begun already."""
        if self.models().get(model, {}).get("value") != "unloaded":
            return
        try:
            self.call("/models/load", {"model": model})
        except Refused:
            # The router may begin by itself at any moment, and then refuses to be asked.
            if self.models().get(model, {}).get("value", "unloaded") == "unloaded":
                raise

    def _send(
        self, path: str, headers: Mapping[str, str], data: bytes | None, timeout: float | None
    ) -> contextlib.AbstractContextManager[Response]:
        """Sends a request, and keeps it and its reply in `traffic`."""
        sending = send(self.url + path, headers, data, timeout)
        return self.traffic.watch(sending, path, headers, data, api_key=self.api_key, is_private=self.is_private)

    @contextlib.contextmanager
    def _request(self, path: str, body: object = None, timeout: float | None = None) -> Iterator[Pieces]:
        """Sends a request and yields the reply's body. An error in reading or parsing that becomes Disconnected."""
        data = None if body is None else json.dumps(body, allow_nan=False).encode()
        target, data = self.addressed(path, data)
        try:
            with self._send(target, self._headers, data, timeout) as (status, _, pieces):
                if not 200 <= status < 300:
                    raise Refused(path, status, _text_of(pieces), is_private=self.is_private)
                yield pieces
        except CONNECTION_ERRORS as error:
            raise Disconnected(path, _root_cause(error), is_private=self.is_private) from None
        except (ValueError, KeyError, TypeError) as error:
            raise Disconnected(path, f"not an answer of llama-server ({error!r})", is_private=self.is_private) from None

    def call(self, path: str, body: object = None, *, timeout: float | None = None) -> Any:
        """The parsed reply to a GET, or to a POST of `body`. If that asks for a stream, the list of its events."""
        with self._request(path, body, timeout=timeout) as pieces:
            if isinstance(body, Mapping) and body.get("stream"):
                lines = (line for _, line in self._event_lines(pieces))
                return [self._parse_event(path, line) for line in lines if line.strip() != b"data: [DONE]"]
            answer = json.loads(_text_of(pieces))
        self.progress_at = time.monotonic()
        return answer

    def hang_up(self, path: str, body: object, events: int) -> None:
        """Starts a stream, and closes the connection after that many events."""
        with self._request(path, body) as pieces:
            list(itertools.islice(self._event_lines(pieces), events))

    def relay(self, path: str, headers: Mapping[str, str], data: bytes | None) -> Generator[Any, None, None]:
        """Sends another client's request. Yields the status and the content type, and then each piece of the body."""
        ours = {name: value for name, value in self._headers.items() if name in ("Connection", "Host")}
        try:
            with self._send(path, {**headers, **ours}, data, None) as (status, content_type, pieces):
                yield status, content_type
                wanted: Pieces = itertools.takewhile(lambda _: not self.abandoned, pieces)
                if "event-stream" in content_type:
                    wanted = _whole_events(wanted)
                for arrival, piece in wanted:
                    self.progress_at = max(self.progress_at, arrival)
                    self.tokens_received += len(re.findall(rb"(?m)^data: ", piece))
                    yield piece
        except CONNECTION_ERRORS as error:
            raise Disconnected(path, _root_cause(error), is_private=self.is_private) from None

    def is_healthy(self, timeout: float = 2) -> bool:
        """Whether /health answers with success."""
        with contextlib.suppress(Refused, Disconnected), self._request("/health", timeout=timeout):
            return True
        return False

    def counters(self) -> dict[str, float]:
        """The samples of /metrics, by the server's own names for them."""
        with self._request("/metrics") as pieces:
            # Prometheus's own parser would rename the counters that old builds give the wrong type.
            samples = re.findall(r"^llamacpp:(\w+)(?:\{.*\})? (\S+)", _text_of(pieces), re.M)
            return {name: float(value) for name, value in samples}

    def stream(self, body: Mapping[str, Any]) -> Reply:
        """Streams a request to /completion, and returns the reply with the time at which each token came."""
        reply = Reply(sent_at=time.monotonic())
        texts = []
        body = {**body, "stream": True, "return_tokens": True, "return_progress": True}
        with self._request("/completion", body) as pieces:
            for arrival, line in self._event_lines(pieces):
                event = self._parse_event("/completion", line)
                texts.append(event.get("content", ""))
                if event.get("stop"):
                    reply.text = "".join(texts)
                    _add_summary(reply, event, body["prompt"])
                    return reply
                if "prompt_progress" not in event:
                    self.tokens_received += 1
                    _add_tokens(reply, event, arrival, with_logprobs=bool(body.get("n_probs")))
        raise Disconnected("/completion", f"the stream broke off after {len(reply.tokens)} tokens")

    def _event_lines(self, pieces: Pieces) -> Pieces:
        """The data and error lines of a stream, each with its time. Each counts as progress."""
        unfinished = b""
        for arrival, piece in pieces:
            if self.abandoned:
                return
            *lines, unfinished = (unfinished + piece).split(b"\n")
            for line in lines:
                if line.startswith((b"data: ", b"error: ")):
                    self.progress_at = max(self.progress_at, arrival)
                    yield arrival, line

    def _parse_event(self, path: str, line: bytes) -> Any:
        """The JSON of one line of a stream. Raises Refused if the line reports an error."""
        text = line.partition(b" ")[2].decode(errors="replace")
        event = json.loads(text)
        if "error" in event or line.startswith(b"error"):
            error = event.get("error", event)
            code = error.get("code") if isinstance(error, dict) else None
            raise Refused(path, code if isinstance(code, int) else 500, text, is_private=self.is_private)
        return event


def _whole_events(pieces: Pieces) -> Pieces:
    """The same bytes, regrouped so that each piece ends where an event does.

    A keep-alive comment is no progress, so it is held back until the next real event.
    """
    held = b""
    for arrival, piece in pieces:
        held += piece
        ended = re.match(rb"(?s).*\n\r?\n", held)
        if ended and re.search(rb"(?m)^[^:\r\n]", ended[0]):  # a comment's line starts with a colon
            held = held[ended.end() :]
            yield arrival, ended[0]
    if held:
        yield time.monotonic(), held


def _add_summary(reply: Reply, event: dict[str, Any], prompt: str | list[int]) -> None:
    """Fills in what the last event of a stream says about the whole reply."""
    reply.timings = event["timings"]
    reply.slot = event.get("id_slot")
    reply.truncated = bool(event.get("truncated"))
    reply.prompt_length = event["tokens_evaluated"] if isinstance(prompt, str) else len(prompt)


def _add_tokens(reply: Reply, event: dict[str, Any], arrival: float, *, with_logprobs: bool) -> None:
    """Adds the tokens of one event to the reply, with their logprobs if there are any."""
    reply.tokens += event.get("tokens", ())
    reply.arrivals.append(arrival)
    for step in event.get("completion_probabilities") or [{}]:
        reply.pieces.append(step.get("content", step.get("token", event.get("content", ""))))
        if step or with_logprobs:
            likeliest = _likeliest(step)
            reply.logprobs.append({token: logprob for token, _, logprob in likeliest if token is not None})
            # Reversed, so that of two tokens with the same text the likelier one is kept.
            reply.piece_logprobs.append({piece: logprob for _, piece, logprob in reversed(likeliest)})


def _likeliest(step: dict[str, Any]) -> list[tuple[int | None, str, float]]:
    """The id, text and logprob of each of a step's likeliest tokens."""
    if "probs" in step:  # forks of an older server give neither ids nor logarithms
        return [(None, each["tok_str"], math.log(each["prob"])) for each in step["probs"] if each["prob"]]
    top = [each for each in step.get("top_logprobs", ()) if each["logprob"] is not None]
    return [(each["id"], each.get("token", ""), each["logprob"]) for each in top]


def _text_of(pieces: Pieces) -> str:
    """Reads a whole body."""
    return b"".join(piece for _, piece in pieces).decode(errors="replace")


def _root_cause(error: BaseException) -> str:
    """The message of the first exception in a chain, which says more than the HTTP library's wrappers do."""
    while error.__context__:
        error = error.__context__
    return str(error) or type(error).__name__
