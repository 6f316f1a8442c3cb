"""Show everything that would stop a run, each with its fix.

Hosts, binaries, flags, model, devices, production, locks, ports, links and predicted memory. If the rig is free,
it is locked for a moment and its workers are started, without a model. Production is never stopped.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from pytest_rig.checks.api.recording import check_recording
from pytest_rig.cli.rig_options import add_rig_options, hosts_of, rigs_of
from pytest_rig.cli.tables import print_table
from pytest_rig.config.rig import CANDIDATE, RigConfig
from pytest_rig.config.units import show_size
from pytest_rig.core.outcomes import Cause, Finding, InputError, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.plan.launch import Launch, Request, resolve, variants_of
from pytest_rig.plan.requirements import lack
from pytest_rig.report.digest import printable
from pytest_rig.runtime import boot, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.lease import Lease, lock_keys
from pytest_rig.runtime.predict import predict
from pytest_rig.runtime.preflight import Check, port_checks, preflight, resolve_with_model
from pytest_rig.runtime.stop import stop

_PATIENCE = 5
"""Seconds, for a worker's port and for a production service that is still loading."""

_FIXES = {
    Cause.HOST_LOST: "see that `ssh HOST python3 -V` works without a prompt",
    Cause.FLOOR_BREACHED: "free that memory, or lower the context, the offload or the floor",
    Cause.FLOOR_UNMEASURABLE: "set `gpu` to a card of that host",
    Cause.RIG_BUSY: "wait until it is free; --rig-wait queues a run behind a lock",
    Cause.PRODUCTION_UNHEALTHY: "wait until it has loaded, or mend it",
    Cause.WRONG_BUILD: "rebuild it, or name another folder in `bin`",
    Cause.BAD_ARGUMENT: "correct the arguments in rigs.toml",
    Cause.PORT_IN_USE: "free the port, or leave `port` out",
}
_STYLES = {"ok": "green", "warning": "yellow", "not checked": "yellow", "PROBLEM": "bold red"}


@dataclass(frozen=True)
class Row:
    state: str
    subject: str
    detail: str
    cause: Cause | None = None
    fix: str | None = None
    lines: tuple[str, ...] = ()

    @classmethod
    def of(cls, check: Check) -> Row:
        return cls.problem(check.subject, check.problem) if check.problem else cls("ok", check.subject, check.detail)

    @classmethod
    def problem(cls, subject: str, finding: Finding) -> Row:
        cause = finding.cause or Cause.RIG_UNFIT
        detail = finding.message.removesuffix(f"; {finding.fix}")
        return cls("PROBLEM", subject, detail, cause, finding.fix or _FIXES.get(cause, "correct it"), finding.lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", help="only this variant")
    parser.add_argument("--cell", help="only this cell")
    parser.add_argument("--json", action="store_true")


def _launches(rig: RigConfig, variant: str | None, cell: str | None) -> tuple[list[Launch], list[Row]]:
    """Those that resolve, and what is wrong with the others."""
    launches: dict[str, Launch] = {}
    rows: dict[str, Row] = {}
    for each in [cell] if cell else [None, *rig.cells]:
        for request in (Request(name, each) for name in ([variant] if variant else variants_of(rig))):
            if rig.server.attached and not (variant or cell) and lack(rig, request):
                continue  # a run skips it
            try:
                launch = resolve_with_model(rig, request)
                is_swept = each and rig.cells[each].sweep
                launches.setdefault(launch.key + (str(each) if is_swept else ""), launch)
            except InputError as error:
                rows[str(error)] = Row.problem("rigs.toml", Finding(Cause.RIG_UNFIT, str(error)))
    return list(launches.values()), list(rows.values())


def _production(hosts: Hosts) -> tuple[list[Row], bool]:
    """Also whether a run would stop it first."""
    production = hosts.rig.production
    if production is None:
        return [], False
    spec = {"health": production.health, "timeout": min(_PATIENCE, hosts.rig.timeouts.restore)}
    try:
        is_up, seen = hosts.links[production.host].agent.production_health(spec=spec)
    except RigFault as fault:
        return [Row.problem("production", fault.finding)], True
    if not is_up:
        return [Row("warning", "production", f"is down ({seen}); a run would leave it down")], False
    plan = "would stop and restore it" if production.stop else "would leave it running"
    return [Row("ok", "production", f"is healthy; a run {plan}")], bool(production.stop)


def _locks(hosts: Hosts) -> Iterator[Row]:
    for host, link in hosts.links.items():
        for lock in link.agent.status(keys=lock_keys(hosts, host)):
            subject = f"lock {lock['key']}" + (f" on {host}" if host else "")
            if lock["state"] == "free":
                yield Row("ok", subject, "free")
            elif lock["state"] == "held":
                yield Row.problem(subject, Finding(Cause.RIG_BUSY, f"held by {lock['holder']}"))
            else:
                fix = "run `pytest-rig recover` as that user"
                yield Row("PROBLEM", subject, f"left unfinished by {lock['holder']}", Cause.RIG_BUSY, fix)


def _link(hosts: Hosts, worker: str, endpoint: str) -> Row:
    """From the server's host, whose route to a worker is the one that matters."""
    try:
        seconds = hosts.links[hosts.rig.server.host].agent.round_trip(endpoint, _PATIENCE)
    except RigFault as fault:
        problem = f"the server's host cannot reach {endpoint} ({fault.finding.message})"
        fix = "give the worker an `address` that the server can reach, and open the firewall to its port"
        return Row("PROBLEM", f"link to {worker}", problem, Cause.RIG_UNFIT, fix)
    return Row("ok", f"link to {worker}", f"{endpoint}, round trip {seconds * 1000:.1f} ms")


def _attached_workers(hosts: Hosts, checks: Sequence[Check]) -> Iterator[Row]:
    """Only an idle one is timed: connections to a busy one fill its queue."""
    idle = {check.subject for check in checks if not check.problem}
    for worker in (worker for worker in hosts.rig.workers if worker.endpoint):
        if f"attached {worker.name}" in idle:
            yield _link(hosts, worker.name, str(worker.endpoint))
        else:
            yield Row("not checked", f"link to {worker.name}", "it is attached, and not known to be idle")


def _memory(deployment: Deployment, launch: Launch, free: dict[str, int], subject: str) -> Iterator[Row]:
    hosts, floors = deployment.hosts, deployment.hosts.devices.floors(launch)
    room = {name: f"{show_size(free[name])} free, floor {show_size(floor)}" for name, floor in floors.items()}
    prediction, why = None, "llama-fit-params is not in the build, or has no answer"
    if not hosts.rig.predict:
        why = "the rig says predict = false"
    else:
        try:
            prediction = predict(hosts, launch, deployment.endpoints)
        except RigFault as fault:
            watch.sync(deployment)
            why = fault.finding.message
    if prediction is None:
        rooms = "; ".join(f"{name}: {text}" for name, text in room.items())
        yield Row("not checked", subject, f"not predicted: {why} ({rooms})")
        return
    refusals, warnings = prediction.against(free, floors)
    yield from (Row.problem(subject, refusal) for refusal in refusals)
    yield from (Row("warning", subject, warning) for warning in warnings)
    yield from (Row("not checked", subject, f"the prediction leaves out {what}") for what in prediction.left_out)
    if not refusals and not warnings:
        need = {name: show_size(prediction.certain[name] + prediction.compute[name]) for name in floors}
        yield Row("ok", subject, "; ".join(f"{name}: takes {need[name]} of {room[name]}" for name in floors))


def _swept_memory(deployment: Deployment, free: dict[str, int]) -> list[Row]:
    """A value that does not fit is a point of the sweep. It stops a run only if none fits."""
    launch = deployment.launch
    sweep = launch.rig.cells[launch.cell].sweep if launch.cell and launch.variant == CANDIDATE else None
    if not sweep or not sweep.flag:
        return []
    points = []
    for value in sweep.values:
        point = resolve(launch.rig, Request.of(cell=launch.cell, args=[sweep.flag, value]))
        points.append(list(_memory(deployment, point, free, f"memory of {launch}, {sweep.flag} {value}")))
    rows = [row for found in points for row in found]
    if all(any(row.cause for row in found) for found in points):
        return rows
    return [Row("warning", r.subject, f"will be recorded as not fitting: {r.detail}") if r.cause else r for r in rows]


def _rehearse(lease: Lease, launches: Sequence[Launch]) -> Iterator[Row]:
    """Each launch, up to the point where its model would load."""
    hosts, reached = lease.hosts, set[str]()
    for number, launch in enumerate(launches, 1):
        deployment = boot.prepare(lease, launch, number)
        try:
            boot.start_workers(deployment)
            free = deployment.free_at_start
            for name in [w.name for w in launch.workers if not w.attached and w.name not in reached]:
                reached.add(name)
                yield (row := _link(hosts, name, deployment.endpoints[name]))
                if row.cause:
                    raise _Blocked(f"{name} cannot be reached")
            yield from _swept_memory(deployment, free) or _memory(deployment, launch, free, f"memory of {launch}")
        except RigFault as fault:
            yield Row.problem(f"start of {launch}", fault.finding)
            if hosts.alarm.finding:
                raise _Blocked("the floor or a link has given way") from None
        finally:
            stop(deployment)


class _Blocked(Exception):
    """Why the remaining checks cannot be made."""


def _examine(hosts: Hosts, variant: str | None, cell: str | None) -> list[Row]:
    launches, rows = _launches(hosts.rig, variant, cell)
    rows += map(Row.of, preflight(hosts, launches, compares_builds=True).checks)
    rows += [Row("warning", "model", why) for why in dict.fromkeys(launch.stand_in for launch in launches) if why]
    try:
        rows += (
            [Row("ok", "replay", "{} has {} requests".format(*check_recording(hosts.rig)))] if hosts.rig.replay else []
        )
    except InputError as error:
        rows.append(Row.problem("replay", Finding(Cause.RIG_UNFIT, str(error))))
    lease, left = Lease(hosts), "locks, ports, links and memory"

    def go_on_if_sound() -> None:
        if any(row.cause for row in rows):
            raise _Blocked("mend the problems above first")

    try:
        if len(hosts.reachable) < len(hosts.rig.hosts) or any(row.cause is Cause.FLOOR_UNMEASURABLE for row in rows):
            raise _Blocked("not every host and GPU was found")
        production, is_in_the_way = _production(hosts)
        locks = list(_locks(hosts))
        rows += [*production, *locks]
        left = "ports, links and memory"
        if any(row.cause for row in locks):
            raise _Blocked("the rig cannot be locked")
        lease.lock()
        ports = port_checks(hosts, launches)
        rows += [*map(Row.of, ports), *_attached_workers(hosts, ports)]
        left = "our workers' links, and memory"
        if not hosts.rig.server.attached:
            go_on_if_sound()
            if is_in_the_way:
                raise _Blocked("production is using the rig, and only a run stops it")
            lease.watch()
            rows.extend(_rehearse(lease, launches))
    except _Blocked as reason:
        rows.append(Row("not checked", left, str(reason)))
    except RigFault as fault:
        rows += [Row.problem("rig", fault.finding), Row("not checked", left, "mend the problem above first")]
    finally:
        lease.release()
    return rows + [Row.problem("giving back", problem) for problem in lease.problems]


def _show(name: str, rows: Sequence[dict[str, str]]) -> None:
    def cells(row: dict[str, str]) -> list[str | Text]:
        lines = [row["detail"], *(f"  {line}" for line in row["lines"])]
        if row["cause"]:
            lines = [f"{row['cause']}: {lines[0]}", *lines[1:], f"fix: {row['fix']}"]
        return [Text(row["state"], _STYLES[row["state"]]), row["subject"], Text(printable("\n".join(lines)))]

    print_table(["", "check", "finding"], map(cells, rows))
    problems, open_ends = (sum(row["state"] == state for row in rows) for state in ("PROBLEM", "not checked"))
    ending = f"{problems} problem(s) would stop a run" if problems else "nothing was found that would stop a run"
    print(f"\nrig {name}: {ending}{', but not everything could be checked' if open_ends else ''}\n")


def run(args: argparse.Namespace) -> int:
    found = {}
    for rig in rigs_of(args):
        with hosts_of(rig) as hosts:
            rows = _examine(hosts, args.variant, args.cell)
        found[rig.name] = hosts.secrets.hide_in([vars(row) for row in rows])
        if not args.json:
            _show(rig.name, found[rig.name])
    if args.json:
        print(json.dumps(found, indent=2))
    return int(any(row["cause"] for rows in found.values() for row in rows))
