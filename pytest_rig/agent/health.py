"""Asks the user's production service how it is."""

from __future__ import annotations

import base64
import contextlib
import socket
import time
import urllib.error
import urllib.request
from urllib.parse import unquote, urlsplit

from .wire import Json, Refusal


def health(url: str) -> tuple[str, str]:
    """Ask a health URL once. Returns the state, and what was seen in words.

    The state is "up", "loading" (it says so), "silent" (it did not answer in time) or "down".
    """
    try:
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(_request(url), timeout=10) as response:
            return "up", f"status {response.status}"
    except urllib.error.HTTPError as error:
        with error:
            state = "loading" if b"loading" in error.read(1024).lower() else "down"
        return state, f"status {error.code}"
    except Exception as error:
        reason = str(getattr(error, "reason", error))
        state = "silent" if "timed out" in reason else "down"
        return state, reason


def _request(url: str) -> urllib.request.Request:
    """Return a request for the URL, with any user and password moved to a header, since urllib does not do that."""
    parts = urlsplit(url)
    host_and_port = parts.netloc.rpartition("@")[2]
    request = urllib.request.Request(parts._replace(netloc=host_and_port).geturl())
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials.encode()).decode()}")
    return request


def is_up(spec: Json) -> bool:
    """Tell whether production's health URL answers with success now."""
    state, _ = health(spec["health"])
    return state == "up"


def settled_health(spec: Json) -> tuple[bool, str]:
    """Wait until production is clearly up or down. Returns whether it is up, and what was seen.

    A service that is loading or too busy to answer is not down. Raises Refusal if it stays so past the time-out.
    """
    deadline = time.monotonic() + spec["timeout"]
    while True:
        state, seen = health(spec["health"])
        if state in ("up", "down"):
            return state == "up", seen
        if time.monotonic() > deadline:
            raise Refusal("production-unhealthy", f"production is neither up nor down ({seen}); nothing was stopped")
        time.sleep(0.2)


def port_of(url: str) -> int:
    """Return the URL's port, or its scheme's if it names none."""
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def place_of(url: str) -> str:
    """Return a name for a service that is the same however its address is spelt.

    For a service on this host that is its port. For any other it is "ADDRESS-PORT".
    """
    name = urlsplit(url).hostname
    port = port_of(url)
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except OSError:
        return f"{name}-{port}"
    for family, kind, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)  # which works only for an address of this host
            return str(port)
    lowest_address = min(str(address[0]) for *_, address in found)
    return f"{lowest_address}-{port}"
