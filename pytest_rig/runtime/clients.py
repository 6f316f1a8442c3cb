"""Connects the official clients of OpenAI and Anthropic to a deployment. This module is slow to import."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import httpx2

from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime import watch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment

_FORWARDED_HEADERS = ("authorization", "x-api-key", "content-type", "accept", "anthropic-version")


class _WatchedTransport(httpx2.BaseTransport):
    """Sends requests through our own client, so that they are recorded, and end when the server stalls or dies."""

    def __init__(self, deployment: Deployment, test: TestContext) -> None:
        self._deployment = deployment
        self._test = test

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        client = self._deployment.client
        headers = {name: value for name, value in request.headers.items() if name in _FORWARDED_HEADERS}
        has_key = bool(client.api_key) and any(str(client.api_key) in value for value in headers.values())
        data = request.read() if request.method == "POST" else None
        path, data = client.addressed(request.url.raw_path.decode(), data)
        exchange = Exchange(client.url, path, data or b"", has_key)
        self._test.exchanges.append(exchange)

        answer = client.relay(path, headers, data)
        status, content_type = watch.supervise(self._deployment, lambda: next(answer))
        exchange.status = status
        body = _WatchedBody(self._deployment, self._test, answer, exchange)
        return httpx2.Response(status, headers={"content-type": content_type}, stream=body)


class _WatchedBody(httpx2.SyncByteStream):
    """A reply's body. Each piece is awaited under the deployment's watch, and added to the exchange."""

    def __init__(
        self, deployment: Deployment, test: TestContext, answer: Generator[Any, None, None], exchange: Exchange
    ) -> None:
        self._deployment = deployment
        self._test = test
        self._answer = answer
        self._exchange = exchange

    def __iter__(self) -> Iterator[bytes]:
        while piece := watch.supervise(self._deployment, lambda: next(self._answer, b"")):
            self._exchange.add(piece)
            yield piece

    def close(self) -> None:
        """Counts the reply's tokens, and closes the connection."""
        self._test.tokens += self._exchange.generated
        with contextlib.suppress(ValueError):  # another thread still waits on a server that has stalled
            self._answer.close()


def client_options(deployment: Deployment, test: TestContext, prefix: str = "") -> dict[str, Any]:
    """The keywords for `OpenAI(...)` or `Anthropic(...)`. `prefix` is the path that the client expects in its URL.

    The URL's host is never looked up: the transport sends every request to the deployment.
    """
    return {
        "base_url": f"http://llama-server.invalid{prefix}",
        "api_key": deployment.client.api_key or "none",
        "max_retries": 0,
        "http_client": httpx2.Client(transport=_WatchedTransport(deployment, test), trust_env=False),
    }
