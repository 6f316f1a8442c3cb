"""What `pytest-rig check` looks at, as rows for its table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.checks.api.recording import check_recording
from pytest_rig.config.rig import CANDIDATE, RigConfig
from pytest_rig.config.units import show_size
from pytest_rig.core.outcomes import Cause, Finding, InputError, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.plan.launch import Launch, Request, resolve, variants_of
from pytest_rig.plan.requirements import why_rig_cannot_run
from pytest_rig.runtime import boot, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.lease import Lease, lock_keys
from pytest_rig.runtime.ports import port_checks, round_trip
from pytest_rig.runtime.predict import predict
from pytest_rig.runtime.preflight import Check, preflight, resolve_with_model
from pytest_rig.runtime.stop import stop

OK = "ok"
WARNING = "warning"
NOT_CHECKED = "not checked"
PROBLEM = "PROBLEM"

_LOADING_SECONDS = 5
"""How long to wait for a production service that is still loading."""
_USUAL_FIXES = {
    Cause.HOST_LOST: "see that `ssh HOST python3 -V` works without a prompt",
    Cause.FLOOR_BREACHED: "free that memory, or lower the context, the offload or the floor",
    Cause.FLOOR_UNMEASURABLE: "set `gpu` to a card of that host",
    Cause.RIG_BUSY: "wait until it is free; --rig-wait queues a run behind a lock",
    Cause.PRODUCTION_UNHEALTHY: "wait until it has loaded, or fix it",
    Cause.WRONG_BUILD: "rebuild it, or name another folder in `bin`",
    Cause.BAD_ARGUMENT: "correct the arguments in rigs.toml",
    Cause.PORT_IN_USE: "free the port, or leave `test_port` out",
}


@dataclass(frozen=True)
class Row:
    """One line of the table. Only a problem has a `cause` and a `fix`."""

    state: str
    subject: str
    detail: str
    cause: Cause | None = None
    fix: str | None = None
    lines: tuple[str, ...] = ()

    @classmethod
    def of(cls, check: Check) -> Row:
        return cls.problem(check.subject, check.problem) if check.problem else cls(OK, check.subject, check.detail)

    @classmethod
    def problem(cls, subject: str, finding: Finding) -> Row:
        cause = finding.cause or Cause.RIG_UNFIT
        detail = finding.message.removesuffix(f"; {finding.fix}")
        fix = finding.fix or _USUAL_FIXES.get(cause, "correct it")
        return cls(PROBLEM, subject, detail, cause, fix, finding.lines)


class _CannotGoOn(Exception):
    """Its text says why the remaining checks cannot be made."""


def examine(hosts: Hosts, variant: str | None, cell: str | None) -> list[Row]:
    """Check a rig as far as is possible without stopping production. `variant` and `cell` narrow it to one."""
    launches, rows = _resolve_launches(hosts.rig, variant, cell)
    rows += [Row.of(check) for check in preflight(hosts, launches, compares_builds=True).checks]
    stand_ins = dict.fromkeys(launch.stand_in for launch in launches if launch.stand_in)
    rows += [Row(WARNING, "model", reason) for reason in stand_ins]
    if hosts.rig.replay:
        rows.append(_replay_row(hosts.rig))

    lease = Lease(hosts)
    remaining = "locks, ports, links and memory"
    try:
        if len(hosts.reachable) < len(hosts.rig.hosts) or any(row.cause is Cause.FLOOR_UNMEASURABLE for row in rows):
            raise _CannotGoOn("not every host and GPU was found")
        production_rows, production_is_in_the_way = _production_rows(hosts)
        lock_rows = list(_lock_rows(hosts))
        rows += production_rows + lock_rows

        remaining = "ports, links and memory"
        if any(row.cause for row in lock_rows):
            raise _CannotGoOn("the rig cannot be locked")
        lease.lock()
        ports = port_checks(hosts, launches)
        rows += [Row.of(check) for check in ports]
        rows += _attached_worker_rows(hosts, ports)

        remaining = "our workers' links, and memory" if hosts.rig.workers else "memory"
        if not hosts.rig.server.attached:
            if any(row.cause for row in rows):
                raise _CannotGoOn("fix the problems above first")
            if production_is_in_the_way:
                raise _CannotGoOn("production is using the rig, and only a run stops it")
            lease.watch()
            for row in _rehearse(lease, launches):  # one by one, to keep those that come before a _CannotGoOn
                rows.append(row)
    except _CannotGoOn as reason:
        rows.append(Row(NOT_CHECKED, remaining, str(reason)))
    except RigFault as fault:
        rows.append(Row.problem("rig", fault.finding))
        rows.append(Row(NOT_CHECKED, remaining, "fix the problem above first"))
    finally:
        lease.release()
    return rows + [Row.problem("giving back", problem) for problem in lease.problems]


def _resolve_launches(rig: RigConfig, variant: str | None, cell: str | None) -> tuple[list[Launch], list[Row]]:
    """The distinct launches of every variant in every cell, and a row for each mistake in rigs.toml."""
    variants = [variant] if variant else variants_of(rig)
    cells = [cell] if cell else [None, *rig.cells]
    requests = [Request(name, cell_name) for cell_name in cells for name in variants]
    if rig.server.attached and not (variant or cell):
        requests = [request for request in requests if not why_rig_cannot_run(rig, request)]  # a run skips the others

    launches: dict[tuple[str, str | None], Launch] = {}
    rows: dict[str, Row] = {}
    for request in requests:
        try:
            launch = resolve_with_model(rig, request)
        except InputError as error:
            rows[str(error)] = Row.problem("rigs.toml", Finding(Cause.RIG_UNFIT, str(error)))
            continue
        # A cell with a sweep has more to check than an equal launch without one.
        swept_cell = request.cell if request.cell and rig.cells[request.cell].sweep else None
        launches.setdefault((launch.key, swept_cell), launch)
    return list(launches.values()), list(rows.values())


def _replay_row(rig: RigConfig) -> Row:
    """Whether the rig's file of recorded requests can be read."""
    try:
        path, count = check_recording(rig)
    except InputError as error:
        return Row.problem("replay", Finding(Cause.RIG_UNFIT, str(error)))
    return Row(OK, "replay", f"{path} has {count} requests")


def _production_rows(hosts: Hosts) -> tuple[list[Row], bool]:
    """A row on production's health, and whether a run would have to stop it first."""
    production = hosts.rig.production
    if production is None:
        return [Row(OK, "production", "is not described; a run stops nothing, and needs room beside it")], False
    spec = {"health": production.health, "timeout": min(_LOADING_SECONDS, hosts.rig.timeouts.restore)}
    try:
        is_up, seen = hosts.links[production.host].agent.production_health(spec=spec)
    except RigFault as fault:
        return [Row.problem("production", fault.finding)], True
    if not is_up:
        return [Row(WARNING, "production", f"is down ({seen}); a run would leave it down")], False
    plan = "would stop and restore it" if production.stop else "would leave it running"
    return [Row(OK, "production", f"is healthy; a run {plan}")], bool(production.stop)


def _lock_rows(hosts: Hosts) -> Iterator[Row]:
    """Yield the state of each lock that a run would take."""
    for host, link in hosts.links.items():
        for lock in link.agent.status(keys=lock_keys(hosts, host)):
            subject = f"lock {lock['key']} on {host}" if host else f"lock {lock['key']}"
            if lock["state"] == "free":
                yield Row(OK, subject, "free")
            elif lock["state"] == "held":
                yield Row.problem(subject, Finding(Cause.RIG_BUSY, f"held by {lock['holder']}"))
            else:
                fix = "run `pytest-rig recover` as that user"
                yield Row(PROBLEM, subject, f"left unfinished by {lock['holder']}", Cause.RIG_BUSY, fix)


def _link_row(hosts: Hosts, worker: str, endpoint: str) -> Row:
    """Whether the server's host reaches an idle worker, and how fast."""
    try:
        seconds = round_trip(hosts, worker, endpoint)
    except RigFault as fault:
        return Row.problem(f"link to {worker}", fault.finding)
    return Row(OK, f"link to {worker}", f"{endpoint}, round trip {seconds * 1000:.1f} ms")


def _attached_worker_rows(hosts: Hosts, checks: Sequence[Check]) -> Iterator[Row]:
    """Yield the link to each attached worker that `checks` found idle. Connections to a busy one fill its queue."""
    passed = {check.subject for check in checks if not check.problem}
    for worker in hosts.rig.workers:
        if not worker.endpoint:
            continue
        if f"attached {worker.name}" in passed:
            yield _link_row(hosts, worker.name, worker.endpoint)
        else:
            yield Row(NOT_CHECKED, f"link to {worker.name}", "it is attached, and not known to be idle")


def _rehearse(lease: Lease, launches: Sequence[Launch]) -> Iterator[Row]:
    """Take each launch up to the point where its model would load, and yield rows on its links and its memory."""
    hosts = lease.hosts
    reached: set[str] = set()
    for number, launch in enumerate(launches, 1):
        deployment = boot.prepare(lease, launch, number)
        try:
            boot.start_workers(deployment)
            for worker in launch.workers:
                if worker.attached or worker.name in reached:
                    continue
                reached.add(worker.name)
                row = _link_row(hosts, worker.name, deployment.endpoints[worker.name])
                yield row
                if row.cause:
                    raise _CannotGoOn(f"{worker.name} cannot be reached")
            yield from _swept_memory_rows(deployment) or _memory_rows(deployment, launch, f"memory of {launch}")
        except RigFault as fault:
            yield Row.problem(f"start of {launch}", fault.finding)
            if hosts.alarm.finding:
                raise _CannotGoOn("the floor was breached, or a host was lost") from None
        finally:
            stop(deployment)


def _memory_rows(deployment: Deployment, launch: Launch, subject: str) -> list[Row]:
    """Whether `launch` is predicted to fit. The deployment lends its idle workers."""
    hosts = deployment.hosts
    free = deployment.free_at_start
    floors = hosts.devices.floors(launch)
    room = {name: f"{show_size(free[name])} free, floor {show_size(floor)}" for name, floor in floors.items()}

    def not_predicted(reason: str) -> list[Row]:
        rooms = "; ".join(f"{name}: {text}" for name, text in room.items())
        return [Row(NOT_CHECKED, subject, f"not predicted: {reason} ({rooms})")]

    if not hosts.rig.predict:
        return not_predicted("the rig says predict = false")
    try:
        prediction = predict(hosts, launch, deployment.endpoints)
    except RigFault as fault:
        watch.sync(deployment)  # which raises if a worker has died
        return not_predicted(fault.finding.message)
    if prediction is None:
        return not_predicted("llama-fit-params is not in the build, or has no answer")

    refusals, warnings = prediction.against(free, floors)
    rows = [Row.problem(subject, refusal) for refusal in refusals]
    rows += [Row(WARNING, subject, warning) for warning in warnings]
    rows += [Row(NOT_CHECKED, subject, f"the prediction leaves out {what}") for what in prediction.left_out]
    if not refusals and not warnings:
        need = {name: show_size(prediction.certain[name] + prediction.compute[name]) for name in floors}
        rows.append(Row(OK, subject, "; ".join(f"{name}: takes {need[name]} of {room[name]}" for name in floors)))
    return rows


def _swept_memory_rows(deployment: Deployment) -> list[Row]:
    """The predicted memory at each value of the cell's swept flag; no rows if it sweeps none.

    A value that does not fit is a result of the sweep, so it only warns, unless no value fits.
    """
    launch = deployment.launch
    sweep = launch.rig.cells[launch.cell].sweep if launch.cell else None
    if not sweep or not sweep.flag or launch.variant != CANDIDATE:
        return []
    rows = []
    some_value_fits = False
    for value in sweep.values:
        point = resolve(launch.rig, Request.of(cell=launch.cell, args=[sweep.flag, value]))
        found = _memory_rows(deployment, point, f"memory of {launch}, {sweep.flag} {value}")
        rows += found
        if not any(row.cause for row in found):
            some_value_fits = True
    if some_value_fits:
        for index, row in enumerate(rows):
            if row.cause:
                rows[index] = Row(WARNING, row.subject, f"will be recorded as not fitting: {row.detail}")
    return rows
