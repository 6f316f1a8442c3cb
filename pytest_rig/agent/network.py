"""Ports and connections, as this host sees them."""

from __future__ import annotations

import collections
import errno
import socket
import time

from . import system
from .wire import Json, Refusal


class Ports:
    """Hands out free ports, and avoids the last few that it gave: their processes may not have bound them yet."""

    def __init__(self) -> None:
        self._given: collections.deque[int] = collections.deque(maxlen=256)

    def find(self, address: str, port: int) -> int:
        """Return `port` if a server can listen there, or any free port if it is 0. Raises Refusal otherwise."""
        found = _try_to_bind(address, port)
        for _ in range(20):  # a host with few ports must give one again in the end
            if port or found not in self._given:
                break
            found = _try_to_bind(address, port)
        self._given.append(found)
        return found


def _try_to_bind(address: str, port: int) -> int:
    """Bind a socket and close it again. Returns the port that it got."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            system.bind_as_a_server(probe, target)
            return int(probe.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Refusal("port-in-use", f"{address}:{port} is taken by a process that is not ours") from None
        raise Refusal("rig-unfit", f"nothing can listen on {address}:{port} here: {error.strerror}") from None


def _split(endpoint: str) -> tuple[str, int]:
    """Split "HOST:PORT", where an IPv6 address stands in brackets."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def ipv4_of(name: str) -> str:
    """Return the IPv4 address of a name. Raises Refusal if it has none."""
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise Refusal("rig-unfit", f"the name {name} cannot be resolved: {error.strerror}") from None


def round_trip(endpoint: str, timeout: float) -> float:
    """Return the seconds that a TCP handshake takes. Closing the connection at once does an idle worker no harm."""
    host, port = _split(endpoint)
    address = socket.gethostbyname(host)
    started = time.perf_counter()
    socket.create_connection((address, port), timeout).close()
    return time.perf_counter() - started


def worker_state(endpoint: str, timeout: float) -> str:
    """Return "idle", "busy", or why an RPC worker cannot be reached.

    An idle worker accepts, finds the end of the stream and hangs up. A busy one accepts nobody. Nothing is sent,
    because a worker dies if it answers a client that has left.
    """
    try:
        with socket.create_connection(_split(endpoint), timeout) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
    except socket.timeout:
        return "busy"
    except (OSError, ValueError, OverflowError) as error:
        return str(error)
    return "idle"


def connections_to(endpoints: list[str], connections: list[Json]) -> list[Json]:
    """Return those of the connections whose peer is one of the endpoints, each with that `endpoint` added."""
    endpoint_by_peer = {}
    for endpoint in endpoints:
        for *_, address in socket.getaddrinfo(*_split(endpoint)):
            endpoint_by_peer[address[:2]] = endpoint
    found = []
    for connection in connections:
        peer = (connection["address"], connection["port"])
        if peer in endpoint_by_peer:
            found.append({**connection, "endpoint": endpoint_by_peer[peer]})
    return found
