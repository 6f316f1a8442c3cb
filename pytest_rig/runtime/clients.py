"""The official clients of OpenAI and Anthropic, under our watch and on our record. Slow to import."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import httpx2

from pytest_rig.llama.exchange import Exchange
from pytest_rig.runtime import watch
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.deployment import Deployment

_PASSED_ON = ("authorization", "x-api-key", "content-type", "accept", "anthropic-version")


class _Watched(httpx2.BaseTransport):
    def __init__(self, deployment: Deployment, test: TestContext) -> None:
        self._deployment, self._test = deployment, test

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        client, path = self._deployment.client, request.url.raw_path.decode()
        headers = {name: value for name, value in request.headers.items() if name in _PASSED_ON}
        has_key = bool(client.api_key) and any(str(client.api_key) in value for value in headers.values())
        path, data = client.addressed(path, request.read() if request.method == "POST" else None)
        self._test.exchanges.append(exchange := Exchange(client.url, path, data or b"", has_key))
        answer = client.relay(path, headers, data)
        exchange.status, kind = watch.supervise(self._deployment, lambda: next(answer))
        return httpx2.Response(
            exchange.status or 0, headers={"content-type": kind}, stream=_Body(self, answer, exchange)
        )

    def pieces(self, answer: Iterator[bytes], exchange: Exchange) -> Iterator[bytes]:
        while piece := watch.supervise(self._deployment, lambda: next(answer, b"")):
            exchange.add(piece)
            yield piece

    def count(self, exchange: Exchange) -> None:
        self._test.tokens += exchange.generated


class _Body(httpx2.SyncByteStream):
    def __init__(self, transport: _Watched, answer: Generator[Any, None, None], exchange: Exchange) -> None:
        self._transport, self._answer, self._exchange = transport, answer, exchange

    def __iter__(self) -> Iterator[bytes]:
        return self._transport.pieces(self._answer, self._exchange)

    def close(self) -> None:
        """Hangs up."""
        self._transport.count(self._exchange)
        with contextlib.suppress(ValueError):  # another thread still waits on a server that has stalled
            self._answer.close()


def client_options(deployment: Deployment, test: TestContext, prefix: str = "") -> dict[str, Any]:
    """The host is never looked up: every request goes to the deployment's own URL."""
    return {
        "base_url": f"http://llama-server.invalid{prefix}",
        "api_key": deployment.client.api_key or "none",
        "max_retries": 0,
        "http_client": httpx2.Client(transport=_Watched(deployment, test), trust_env=False),
    }
