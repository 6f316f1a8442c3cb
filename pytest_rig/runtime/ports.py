"""Where our processes listen: on a port that is not production's, and on the narrowest address that works."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.plan.commands import fixed_port
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.listening import may_listen_everywhere, production_port, production_ports
from pytest_rig.runtime import builds
from pytest_rig.runtime.preflight import Check, attempt

_TRIES = 20
_USUAL_WORKER_PORT = 50052
"""Production may use it without naming it, and it lies in the range from which systems hand out free ports."""
_CONNECT_SECONDS = 5
FIREWALL_FIX = (
    "give the worker an `address` that the server can reach; behind a firewall, "
    "open a port that production does not use, and name it in the worker's `test_port`"
)


@dataclass(frozen=True)
class Listener:
    """Where one of our processes is to listen."""

    address: str
    """What it binds."""
    port: int
    endpoint: str
    """The HOST:PORT at which the server's host finds it."""


def choose_listeners(hosts: Hosts, launch: Launch) -> dict[str, Listener]:
    """A free address and port for each process that the launch starts, by name."""
    listeners = {}
    taken: dict[str | None, set[int]] = {}
    for process in launch.owned:
        taken_on_host = taken.setdefault(process.host, set())
        listener = _choose_listener(hosts, launch, process, taken_on_host)
        taken_on_host.add(listener.port)
        listeners[process.name] = listener
    return listeners


def _choose_listener(hosts: Hosts, launch: Launch, process: ProcessPlan, taken: set[int]) -> Listener:
    """`taken` are the ports that other processes of the launch have been given on the same host."""
    reserved = production_ports(launch, process.host)
    table = hosts.rig.where(hosts.rig.key_of(process.config))
    fixed = fixed_port(process)
    if fixed in reserved:
        problem = f"{table}.test_port: {fixed} is production's port, so its clients would reach the build under test"
        raise unfit(Cause.PORT_IN_USE, problem, process.name, fix="choose another, or leave `test_port` out")

    if not fixed:
        reserved.add(_USUAL_WORKER_PORT)

    found_at = hosts.programs.binding(process).address
    try:
        address = _address_to_bind(hosts, process, found_at)
        for _ in range(_TRIES):
            port = hosts.links[process.host].agent.free_port(address=address, port=fixed or 0)
            if port not in reserved and port not in taken:
                return Listener(address, port, f"{found_at}:{port}")
    except RigFault as fault:
        cause = fault.finding.cause or Cause.RIG_UNFIT
        fix = "free it, or leave `test_port` out" if cause is Cause.PORT_IN_USE else None
        raise unfit(cause, f"{table}: {fault.finding.message}", process.name, fix=fix) from None
    raise unfit(Cause.PORT_IN_USE, f"{process.name} is given the port of another process", process.name)


def _address_to_bind(hosts: Hosts, process: ProcessPlan, found_at: str) -> str:
    """The address that a process must bind, so that the server's host finds it at `found_at`."""
    try:
        address = str(ipaddress.ip_address(found_at))
    except ValueError:
        # A worker takes no names. And a host often resolves its own name to loopback, so the server's host is asked.
        address = hosts.links[hosts.rig.server.host].agent.ipv4_of(found_at)
    if may_listen_everywhere(process):
        try:
            hosts.links[process.host].agent.free_port(address=address, port=0)
        except RigFault:  # the address is not the host's own, as behind NAT
            return "0.0.0.0"
    return address


def port_checks(hosts: Hosts, launches: Sequence[Launch]) -> list[Check]:
    """Whether fixed ports are free and reachable, and attached workers are idle.

    Call it once the locks are ours: until then a port may belong to the run ahead of us.
    """
    to_check = {}
    attached: dict[str, ProcessPlan] = {}
    for launch in launches:
        for process in launch.owned:
            if fixed_port(process) or _may_be_firewalled(process):
                to_check[process.name] = partial(_check_port, hosts, launch, process)
        if not launch.server.attached:
            attached |= {worker.name: worker for worker in launch.workers if worker.attached}

    checks = [attempt(f"port of {name}", check) for name, check in to_check.items()]
    production = hosts.rig.production
    # A production that we are about to stop may be their client. They are asked again before each boot.
    if not (production and production.stop):
        for name, worker in attached.items():
            checks.append(attempt(f"attached {name}", partial(require_idle_worker, hosts, worker)))
    return checks


def _may_be_firewalled(process: ProcessPlan) -> bool:
    """Whether it is a worker on another host for which the rig names a port, perhaps the only one that is open."""
    return process.is_away_from_server and bool(fixed_port(process) or production_port(process))


def _check_port(hosts: Hosts, launch: Launch, process: ProcessPlan) -> str:
    listener = _choose_listener(hosts, launch, process, taken=set())
    if not _may_be_firewalled(process):
        return f"{listener.port} is free"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(builds.empty_worker(hosts, process, listener.address, listener.port))
        except RigFault:  # its boot will say what is wrong with it
            return f"{listener.port} is free"
        round_trip(hosts, process.name, listener.endpoint)
    return f"the server's host reaches {listener.endpoint}"


def round_trip(hosts: Hosts, worker: str, endpoint: str) -> float:
    """The seconds that a TCP handshake with an idle worker takes from the server's host. Raises if there is none."""
    try:
        return hosts.links[hosts.rig.server.host].agent.round_trip(endpoint, _CONNECT_SECONDS)
    except RigFault as fault:
        problem = f"the server's host cannot reach {endpoint} ({fault.finding.message})"
        raise unfit(Cause.RIG_UNFIT, problem, worker, fix=FIREWALL_FIX) from None


def require_idle_worker(hosts: Hosts, worker: ProcessPlan) -> str:
    """Raise unless the server's host finds an attached worker idle. Returns a line for `pytest-rig check`."""
    seconds = min(_CONNECT_SECONDS, hosts.rig.timeouts.stall)
    state = hosts.links[hosts.rig.server.host].agent.worker_state(endpoint=worker.endpoint, seconds=seconds)
    if state == "busy":
        message = f"{worker.endpoint} takes no connection; a worker serves one server at a time, so stop the other one"
        raise unfit(Cause.RIG_BUSY, message, worker.name)
    if state != "idle":
        where = hosts.rig.where(f"{hosts.rig.key_of(worker.config)}.endpoint")
        problem = f"{where}: {worker.endpoint} cannot be reached ({state})"
        raise unfit(Cause.RIG_UNFIT, problem, worker.name, fix="start it first")
    return f"{worker.endpoint} is idle"
