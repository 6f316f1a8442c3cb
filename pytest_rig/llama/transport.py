"""One HTTP request, on a connection of its own: kept-alive ones lose streams."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import requests
import requests.adapters
import urllib3

_CONNECT_TIMEOUT = 10
_PIECE_BYTES = 64 * 1024

Pieces = Iterator[tuple[float, bytes]]
"""A body, with the time at which each piece came."""
CONNECTION_ERRORS = (OSError, urllib3.exceptions.HTTPError)


class _PortForwardAdapter(requests.adapters.HTTPAdapter):
    """Checks the TLS certificate against the name of the host at the far end of a port forward."""

    def __init__(self, host: str) -> None:
        self._name = urlsplit(f"//{host}").hostname
        super().__init__()

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, **options, server_hostname=self._name, assert_hostname=self._name)


@contextlib.contextmanager
def send(
    url: str, headers: Mapping[str, str], body: bytes | None, timeout: float | None
) -> Iterator[tuple[int, str, Pieces]]:
    """Sends a POST of `body`, or a GET if it is None, and yields the status, the content type and the reply's body.

    Raises one of CONNECTION_ERRORS. `timeout` applies to each read.
    """

    def pieces(response: requests.Response) -> Pieces:
        while piece := response.raw.read1(_PIECE_BYTES, decode_content=True):
            yield time.monotonic(), piece

    with requests.Session() as session:
        session.trust_env = url.startswith("https:")  # plain HTTP is for the user's own network: no proxy
        options: dict[str, Any] = {"data": body, "timeout": (_CONNECT_TIMEOUT, timeout), "stream": True}
        if "Host" in headers:  # the URL is that of a port forward
            session.mount("https://", _PortForwardAdapter(headers["Host"]))
            options["proxies"] = {"no_proxy": urlsplit(url).hostname}
        method = "GET" if body is None else "POST"
        with session.request(method, url, headers=headers, **options) as response:
            yield response.status_code, response.headers.get("Content-Type", ""), pieces(response)
