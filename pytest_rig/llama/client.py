"""llama-server's HTTP interface.

Each request has a connection of its own, because kept-alive ones lose streams. Nothing here is retried, and nothing
waits with a deadline: keep-alive comments defeat read time-outs, so the caller judges a stall by `progress_at`.
"""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import requests

from pytest_rig.llama.reply import Reply


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, path: str, status: int, error: object) -> None:
        details = error if isinstance(error, dict) else {"message": str(error)[:300]}
        self.status, self.kind = status, str(details.get("type", ""))
        super().__init__(f"{path} answered {status}: {details.get('message', details)}")

    @property
    def is_context_overflow(self) -> bool:
        return "exceed" in self.kind or "exceeds the available context" in str(self) or "has been exceeded" in str(self)


class Disconnected(Exception):
    """No whole answer came."""


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/")
        self._headers = {"Connection": "close"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self.progress_at = time.monotonic()
        """When a token, a prefill step or a whole answer last came."""
        self.tokens_received = 0
        self.abandoned = False
        """Set it, and open streams hang up at their next line."""

    @contextlib.contextmanager
    def _request(self, path: str, body: object, timeout: float | None) -> Iterator[requests.Response]:
        try:
            with requests.Session() as session:
                session.trust_env = self.url.startswith("https:")  # no proxy between us and our own server
                method = "GET" if body is None else "POST"
                with session.request(
                    method, self.url + path, json=body, headers=self._headers, stream=True, timeout=(10, timeout)
                ) as response:
                    if not response.ok:
                        raise Refused(path, response.status_code, _error_in(response.text))
                    yield response
        except requests.RequestException as error:
            raise Disconnected(f"{path}: {_innermost(error)}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise Disconnected(f"{path}: not an answer of llama-server ({error!r})") from None

    def call(self, path: str, body: object = None, *, timeout: float | None = None) -> Any:
        with self._request(path, body, timeout) as response:
            answer = json.loads(response.content)
        self.progress_at = time.monotonic()
        return answer

    def is_healthy(self, timeout: float = 2) -> bool:
        with contextlib.suppress(Refused, Disconnected), self._request("/health", None, timeout):
            return True
        return False

    def counters(self) -> dict[str, float]:
        """By the names that the server gives. Prometheus's own parser would rename those that old builds mistype."""
        with self._request("/metrics", None, None) as response:
            samples = re.findall(r"^llamacpp:(\w+)(?:\{.*\})? (\S+)", response.text, re.M)
            return {name: float(value) for name, value in samples}

    def stream(self, body: Mapping[str, Any]) -> Reply:
        reply, pieces = Reply(sent_at=time.monotonic()), []
        body = {**body, "stream": True, "return_tokens": True, "return_progress": True}
        with self._request("/completion", body, None) as response:
            for line in self._events(response):
                now = self.progress_at = time.monotonic()
                event = json.loads(line.partition(b" ")[2].decode(errors="replace"))
                if "error" in event or line.startswith(b"error"):
                    error = event.get("error", event)
                    raise Refused("/completion", error.get("code", 500) if isinstance(error, dict) else 500, error)
                pieces.append(event.get("content", ""))
                if event.get("stop"):
                    reply.text, reply.timings = "".join(pieces), event["timings"]
                    reply.slot, reply.truncated = event.get("id_slot"), bool(event.get("truncated"))
                    prompt = body["prompt"]
                    reply.prompt_length = event["tokens_evaluated"] if isinstance(prompt, str) else len(prompt)
                    return reply
                if "prompt_progress" not in event:
                    self.tokens_received += 1
                    _add_tokens(reply, event, now)
        raise Disconnected(f"/completion: the stream broke off after {len(reply.tokens)} tokens")

    def _events(self, response: requests.Response) -> Iterator[bytes]:
        for line in response.iter_lines(chunk_size=None, delimiter=b"\n"):
            if self.abandoned:
                return
            if line.startswith((b"data: ", b"error: ")):
                yield line


def _add_tokens(reply: Reply, event: dict[str, Any], now: float) -> None:
    reply.tokens += event.get("tokens", ())
    reply.arrivals.append(now)
    for step in event.get("completion_probabilities", ()):
        top = (each for each in step["top_logprobs"] if each["logprob"] is not None)
        reply.logprobs.append({each["id"]: each["logprob"] for each in top})


def _error_in(text: str) -> object:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return json.loads(text)["error"]
    return text


def _innermost(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return str(error) or type(error).__name__
