"""llama-server's HTTP interface.

Nothing here is retried, and nothing waits with a deadline: keep-alive comments defeat read time-outs, so the caller
judges a stall by `progress_at`.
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
from urllib.parse import quote, urlencode

from pytest_rig.llama.reply import Reply
from pytest_rig.llama.transport import BROKEN, Pieces, send

GREEDY = {"temperature": 0, "top_k": 1, "seed": 0}
TOP = 10
"""How many of the likeliest tokens are kept at each step, where answers are compared."""

_ABOUT_ALL_MODELS = ("/health", "/models", "/v1/models")


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, path: str, status: int, body: str) -> None:
        error: object = body
        with contextlib.suppress(ValueError, AttributeError):
            error = (answer := json.loads(body)).get("error", answer)
        details = error if isinstance(error, dict) else {"message": str(error)[:300]}
        self.status, self.body, self.kind = status, body, str(details.get("type", ""))
        super().__init__(f"{path} answered {status}: {details.get('message', details)}")

    @property
    def is_context_overflow(self) -> bool:
        return "exceed" in self.kind or "exceeds the available context" in str(self) or "has been exceeded" in str(self)


class Disconnected(Exception):
    """No whole answer came."""


class Client:
    def __init__(self, url: str, api_key: str | None = None, *, host: str | None = None) -> None:
        """`host` is the server's own name and port, where `url` is that of a forward to it."""
        self.url = url.rstrip("/")
        self.api_key = api_key
        self._headers = {"Connection": "close", "Content-Type": "application/json"} | ({"Host": host} if host else {})
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.model: str | None = None
        """What a router or a proxy knows the model under test by."""
        self.has_upstream = False
        self.progress_at = time.monotonic()
        """When a token, a prefill step or a whole answer last came."""
        self.tokens_received = 0
        self.abandoned = False
        """Set it, and open streams hang up when they next hear from the server."""

    def addressed(self, path: str, data: bytes | None) -> tuple[str, bytes | None]:
        """A request that names no model, or names "default", is given the one under test."""
        if not self.model or path in _ABOUT_ALL_MODELS or "model=" in path:
            return path, data
        if self.has_upstream and not path.startswith("/v1/"):
            return f"/upstream/{quote(self.model)}{path}", data
        if data is None:
            return f"{path}{'&' if '?' in path else '?'}{urlencode({'model': self.model}, quote_via=quote)}", data
        with contextlib.suppress(ValueError, AttributeError):  # it is meant to be refused
            if (body := json.loads(data)).get("model", "default") == "default":
                return path, json.dumps(body | {"model": self.model}).encode()
        return path, data

    def models(self) -> dict[str, dict[str, Any]]:
        """A router's, each with its status. Asking for them is no progress."""
        with self._request("/models") as pieces:
            return {each["id"]: each["status"] for each in json.loads(_text_of(pieces))["data"]}

    def load(self, model: str) -> None:
        """Has a router begin to load it. It may begin by itself at any moment, and then refuses to be asked."""
        if self.models().get(model, {}).get("value") != "unloaded":
            return
        try:
            self.call("/models/load", {"model": model})
        except Refused:
            if self.models().get(model, {}).get("value", "unloaded") == "unloaded":
                raise

    @contextlib.contextmanager
    def _request(self, path: str, body: object = None, timeout: float | None = None) -> Iterator[Pieces]:
        target, data = self.addressed(path, None if body is None else json.dumps(body, allow_nan=False).encode())
        try:
            with send(self.url + target, self._headers, data, timeout) as (status, _, pieces):
                if not 200 <= status < 300:
                    raise Refused(path, status, _text_of(pieces))
                yield pieces
        except BROKEN as error:
            raise Disconnected(f"{path}: {_innermost(error)}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise Disconnected(f"{path}: not an answer of llama-server ({error!r})") from None

    def call(self, path: str, body: object = None, *, timeout: float | None = None) -> Any:
        """A body that asks for a stream gets the list of its events."""
        with self._request(path, body, timeout=timeout) as pieces:
            if isinstance(body, Mapping) and body.get("stream"):
                return [_event(path, line) for _, line in self._events(pieces) if line.strip() != b"data: [DONE]"]
            answer = json.loads(_text_of(pieces))
        self.progress_at = time.monotonic()
        return answer

    def hang_up(self, path: str, body: object, events: int) -> None:
        """Leaves a stream after that many."""
        with self._request(path, body) as pieces:
            list(itertools.islice(self._events(pieces), events))

    def relay(self, path: str, headers: Mapping[str, str], data: bytes | None) -> Generator[Any, None, None]:
        """For another client's request: first the status and the content type, and then each piece of the body."""
        ours = {name: value for name, value in self._headers.items() if name in ("Connection", "Host")}
        try:
            with send(self.url + path, {**headers, **ours}, data, None) as (status, kind, pieces):
                yield status, kind
                wanted = itertools.takewhile(lambda _: not self.abandoned, pieces)
                for arrival, piece in _whole_events(wanted) if "event-stream" in kind else wanted:
                    self.progress_at = max(self.progress_at, arrival)
                    self.tokens_received += len(re.findall(rb"(?m)^data: ", piece))
                    yield piece
        except BROKEN as error:
            raise Disconnected(f"{path}: {_innermost(error)}") from None

    def is_healthy(self, timeout: float = 2) -> bool:
        with contextlib.suppress(Refused, Disconnected), self._request("/health", timeout=timeout):
            return True
        return False

    def counters(self) -> dict[str, float]:
        """By the names that the server gives. Prometheus's own parser would rename those that old builds mistype."""
        with self._request("/metrics") as pieces:
            samples = re.findall(r"^llamacpp:(\w+)(?:\{.*\})? (\S+)", _text_of(pieces), re.M)
            return {name: float(value) for name, value in samples}

    def stream(self, body: Mapping[str, Any]) -> Reply:
        reply, texts = Reply(sent_at=time.monotonic()), []
        body = {**body, "stream": True, "return_tokens": True, "return_progress": True}
        with self._request("/completion", body) as pieces:
            for arrival, line in self._events(pieces):
                event = _event("/completion", line)
                texts.append(event.get("content", ""))
                if event.get("stop"):
                    reply.text, reply.timings = "".join(texts), event["timings"]
                    reply.slot, reply.truncated = event.get("id_slot"), bool(event.get("truncated"))
                    prompt = body["prompt"]
                    reply.prompt_length = event["tokens_evaluated"] if isinstance(prompt, str) else len(prompt)
                    return reply
                if "prompt_progress" not in event:
                    self.tokens_received += 1
                    _add_tokens(reply, event, arrival, bool(body.get("n_probs")))
        raise Disconnected(f"/completion: the stream broke off after {len(reply.tokens)} tokens")

    def _events(self, pieces: Pieces) -> Pieces:
        rest = b""
        for arrival, piece in pieces:
            if self.abandoned:
                return
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith((b"data: ", b"error: ")):
                    self.progress_at = max(self.progress_at, arrival)
                    yield arrival, line


def _whole_events(pieces: Pieces) -> Pieces:
    """Every byte, cut anew at the ends of events. A keep-alive comment is no progress, so it waits for the next."""
    held = b""
    for arrival, piece in pieces:
        held += piece
        if (ended := re.match(rb"(?s).*\n\r?\n", held)) and re.search(rb"(?m)^[^:\r\n]", ended[0]):
            held = held[ended.end() :]
            yield arrival, ended[0]
    if held:
        yield time.monotonic(), held


def _event(path: str, line: bytes) -> Any:
    event = json.loads(text := line.partition(b" ")[2].decode(errors="replace"))
    if "error" in event or line.startswith(b"error"):
        error = event.get("error", event)
        raise Refused(path, error.get("code", 500) if isinstance(error, dict) else 500, text)
    return event


def _add_tokens(reply: Reply, event: dict[str, Any], now: float, with_logprobs: bool) -> None:
    reply.tokens += event.get("tokens", ())
    reply.arrivals.append(now)
    for step in event.get("completion_probabilities") or [{}]:
        reply.pieces.append(step.get("content", step.get("token", event.get("content", ""))))
        if step or with_logprobs:
            likeliest = _likeliest(step)[::-1]  # of tokens that read alike, the likelier one counts
            reply.logprobs.append({token: logprob for token, _, logprob in likeliest[::-1] if token is not None})
            reply.piece_logprobs.append({piece: logprob for _, piece, logprob in likeliest})


def _likeliest(step: dict[str, Any]) -> list[tuple[int | None, str, float]]:
    """Id, text and logprob. Forks of an older server give `probs`, with neither ids nor logarithms."""
    if "probs" in step:
        return [(None, each["tok_str"], math.log(each["prob"])) for each in step["probs"] if each["prob"]]
    top = (each for each in step.get("top_logprobs", ()) if each["logprob"] is not None)
    return [(each["id"], each.get("token", ""), each["logprob"]) for each in top]


def _text_of(pieces: Pieces) -> str:
    return b"".join(piece for _, piece in pieces).decode(errors="replace")


def _innermost(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return str(error) or type(error).__name__
