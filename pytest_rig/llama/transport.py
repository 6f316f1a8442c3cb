"""Two ways to send one HTTP request, on a connection of its own: kept-alive ones lose streams.

Both give the status, and the body in pieces, each with the time at which it came. They raise OSError or HTTPException
when the connection fails.
"""

from __future__ import annotations

import collections
import contextlib
import http.client
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

_CONNECT_TIMEOUT = 10
_PIECE = 1 << 16

Pieces = Iterator[tuple[float, bytes]]
Listener = Callable[[bytes], bool]
"""Hears bytes at once, maybe still in HTTP's framing. True: more will follow, and these can wait to be given out."""


@dataclass(frozen=True)
class Request:
    url: str
    headers: dict[str, str]
    body: bytes | None = None
    timeout: float | None = None
    """For each read."""
    listener: Listener = lambda _: False

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"


Transport = Callable[[Request], contextlib.AbstractContextManager[tuple[int, Pieces]]]


class _ReadAhead(socket.socket):
    """Notes what comes and when, and leaves the parsing for later. Parsing between reads costs far more CPU time.

    The reads themselves must not be put off: a reader that falls behind makes conversations that ran one after another
    look as if they overlapped.
    """

    def __init__(self, connected: socket.socket, request: Request) -> None:
        super().__init__(fileno=connected.detach())
        self.settimeout(request.timeout)
        self._listener = request.listener
        self._held: collections.deque[tuple[float, bytes]] = collections.deque()
        self.arrival = 0.0
        """Of the bytes that were last given out."""

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        if not self._held:
            self._fill()
        self.arrival, data = self._held.popleft()
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        if size < len(data):
            self._held.appendleft((self.arrival, data[size:]))
        return size

    def _fill(self) -> None:
        try:
            while True:
                data = self.recv(_PIECE)
                self._held.append((time.monotonic(), data))
                if not (data and self._listener(data)):
                    return
        except OSError:
            if not self._held:  # else what came is given out first, and the next read finds the connection gone
                raise


@contextlib.contextmanager
def direct(request: Request) -> Iterator[tuple[int, Pieces]]:
    """To a server that we started: plain HTTP, at the least cost in CPU, which the server may need."""
    host = urlsplit(request.url).netloc
    target = quote(request.url.partition(host)[2], safe="/?&=%:;,+@")
    with contextlib.closing(http.client.HTTPConnection(host, timeout=_CONNECT_TIMEOUT)) as connection:
        connection.connect()
        connection.sock = line = _ReadAhead(connection.sock, request)
        connection.request(request.method, target, request.body, request.headers)
        with connection.getresponse() as response:
            yield response.status, _pieces(response, line)


def _pieces(response: http.client.HTTPResponse, line: _ReadAhead) -> Pieces:
    while piece := response.read1(_PIECE):
        yield line.arrival, piece
    if response.length:
        raise ConnectionError(f"the answer ended {response.length} bytes early")


@contextlib.contextmanager
def through_gateways(request: Request) -> Iterator[tuple[int, Pieces]]:
    """To any server. An attached one may be behind TLS, a proxy, a password in its URL or a redirect."""
    import requests

    def pieces(response: requests.Response) -> Pieces:
        for piece in response.iter_content(None):
            arrival = time.monotonic()
            request.listener(piece)
            yield arrival, piece

    with requests.Session() as session:
        session.trust_env = request.url.startswith("https:")  # plain HTTP is for the user's own network: no proxy
        options: dict[str, Any] = {"data": request.body, "timeout": (_CONNECT_TIMEOUT, request.timeout)}
        with session.request(request.method, request.url, headers=request.headers, stream=True, **options) as response:
            yield response.status_code, pieces(response)
