"""Decides which worker stands behind each endpoint of a server's `--rpc`."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence

from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.process import Process
from pytest_rig.tools.importers.statement import Program
from pytest_rig.tools.importers.words import ALL_INTERFACES, OPEN_VARIABLE, host_and_port, is_loopback, with_defaults

_HOST_AS_SEEN_FROM_A_CONTAINER = ("host.docker.internal", "host.containers.internal", "172.17.0.1")


class _Match(enum.IntEnum):
    """How sure it is that a worker is the one at an endpoint. In all but NONE, the ports agree."""

    NONE = 0
    LISTENS_EVERYWHERE = 1
    """Nothing says on which machine it runs, but it could be reached at any address."""
    LOCAL_IN_ANOTHER_TERMINAL = 2
    """The endpoint is local, but the two commands were pasted with different prompts."""
    SAME_ADDRESS = 3
    SAME_CONTAINER_NETWORK = 4


def endpoints_in(flags: Flags) -> list[str]:
    """Return the endpoints of all `--rpc` flags, in order and each once."""

    def spell_out_lists(variable: re.Match[str]) -> str:
        """One open variable cannot stand for several workers, so a default that is a list replaces it."""
        default = variable["default"] or ""
        return default if "," in default else variable[0]

    endpoints = []
    for flag in flags.all("--rpc"):
        for item in OPEN_VARIABLE.sub(spell_out_lists, flag.value).split(","):
            endpoint = item.strip()
            if endpoint and endpoint not in endpoints:
                endpoints.append(endpoint)
    return endpoints


def match_workers(server: Process, endpoints: Sequence[str], processes: Sequence[Process]) -> dict[str, Process]:
    """Return the worker for each endpoint that has one. `processes` are all of the import, in the order of the text."""
    started_earlier = processes[: processes.index(server)]
    workers = [process for process in processes if process.program.is_worker]
    candidates = []
    for endpoint in endpoints:
        for worker in workers:
            if match := _match(worker, endpoint, server.program):
                rank = (-match, worker not in started_earlier)
                candidates.append((rank, endpoint, worker))

    # The surest first. Among equals, a worker that was started before the server, and then the order of the text.
    candidates.sort(key=lambda candidate: candidate[0])
    matched: dict[str, Process] = {}
    for _, endpoint, worker in candidates:
        if endpoint not in matched and worker not in matched.values():
            matched[endpoint] = worker
    return matched


def is_local(address: str, server: Program) -> bool:
    """Return whether an address, as the server uses it, means the server's own machine."""
    return is_loopback(address) or (server.container is not None and address in _HOST_AS_SEEN_FROM_A_CONTAINER)


def is_in_container_network(worker: Process, endpoint: str, server: Program) -> bool:
    """Return whether the server reaches this worker at this endpoint through the containers' own network."""
    container = worker.program.container
    if not container or not server.container or worker.program.host != server.host:
        return False
    address, port = host_and_port(with_defaults(endpoint))
    ports_agree = port == with_defaults(worker.listen_port)
    if is_loopback(address):
        shares_loopback = container.network == server.container.network and container.network not in ("", "host")
        return shares_loopback and ports_agree

    is_named = address in container.names
    # In Kubernetes, a pod is also POD.SERVICE, SERVICE.NAMESPACE, or either with .svc and more after it.
    if container.network.startswith("pod:") and re.search(r"\.svc\b|^[^.]+\.[^.]+$", address):
        is_named = is_named or address.partition(".")[0] in container.names
    # A worker without arguments gets its port from its image, which we cannot see.
    return is_named and (ports_agree or not worker.program.words)


def _match(worker: Process, endpoint: str, server: Program) -> _Match:
    """Return how sure it is that the server finds this worker at this endpoint."""
    if is_in_container_network(worker, endpoint, server):
        return _Match.SAME_CONTAINER_NETWORK
    program = worker.program
    address, port = host_and_port(with_defaults(endpoint))
    if port != with_defaults(worker.host_port):
        return _Match.NONE
    container_names = server.container.neighbours if server.container else []
    is_unpublished_sibling = container_names and not worker.is_published and program.source is server.source
    if address in container_names or is_unpublished_sibling:
        return _Match.NONE

    listen_address = with_defaults(worker.listen_address or "127.0.0.1")
    if is_local(address, server):
        if program.host != server.host or not is_loopback(listen_address):
            return _Match.NONE
        return _Match.SAME_ADDRESS if program.prompt == server.prompt else _Match.LOCAL_IN_ANOTHER_TERMINAL
    machine = with_defaults(program.host or program.prompt or "").rpartition("@")[2]
    if address in (listen_address, machine) or address.startswith(f"{machine}."):
        return _Match.SAME_ADDRESS
    return _Match.LISTENS_EVERYWHERE if listen_address in ALL_INTERFACES else _Match.NONE
