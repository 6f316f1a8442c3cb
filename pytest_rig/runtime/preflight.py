"""Everything that would stop a run and can be known beforehand. It changes nothing on any host."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_rig import provision
from pytest_rig.agent.health import port_of
from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.llama import paths
from pytest_rig.llama.client import Client
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.commands import wanted_port
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve
from pytest_rig.runtime import builds, inputs

LEAST_DISK = 256 * MIB


@dataclass(frozen=True)
class Check:
    subject: str
    detail: str
    problem: Finding | None = None


@dataclass(frozen=True)
class Preflight:
    launches: Sequence[Launch]
    checks: list[Check]

    def passed(self) -> Preflight:
        raise_problems(self.checks)
        return self


def resolve_with_model(rig: RigConfig, request: Request) -> Launch:
    """Whether a model has a stand-in is known only once its download has been tried."""
    if (launch := resolve(rig, request)).builtin_model and not launch.server.attached:
        provision.try_download(launch.builtin_model)
    return resolve(rig, request) if launch.builtin_model else launch


def attempt(subject: str, check: Callable[[], str]) -> Check:
    try:
        return Check(subject, check())
    except RigFault as fault:
        return Check(subject, fault.finding.message, fault.finding)


def make_builtins(launches: Iterable[Launch]) -> None:
    for launch in launches:
        if any(process.is_builtin for process in launch.owned):
            provision.builtin_bin()
        for spec in [] if launch.server.attached else launch.builtin_models:
            provision.builtin_model(spec)


def connect(hosts: Hosts) -> list[Check]:
    def reach(host: str | None) -> str:
        link = hosts.links.get(host) or hosts.connect(host)
        about = link.facts["about"]
        return f"Python {about['python']} on {about['machine']}, round trip {link.round_trip * 1000:.1f} ms"

    return side_by_side(lambda host: attempt(f"host {host or 'here'}", partial(reach, host)), hosts.rig.hosts)


def preflight(hosts: Hosts, launches: Sequence[Launch], *, compares_builds: bool = False) -> Preflight:
    """Each problem is named once, and what depends on a missing thing is not asked."""
    make_builtins(launches)
    checks = [attempt("disk of the run folder", partial(_run_folder, hosts)), *connect(hosts)]
    reached = {link.host for link in hosts.reachable}
    checks += [attempt(f"disk of {host or 'this machine'}", partial(_disk, hosts, host)) for host in reached]
    owned = [process for process in hosts.rig.processes if not process.attached and process.host in reached]
    checks += [attempt(f"devices of {process.name}", partial(_devices, hosts, process)) for process in owned]

    def check_host(host: str | None) -> list[Check]:
        if host is None and hosts.rig.server.host not in reached:
            return []  # a worker here gets its address from the link to the server
        found = []
        for launch in launches:
            for process in (process for process in launch.owned if process.host == host):
                found.append(attempt(f"{launch.variant} {process.name}", partial(_program, hosts, launch, process)))
            if launch.server in launch.owned and launch.server.host == host:
                found += [
                    attempt("model" if flag == "-m" else flag, partial(_file, hosts, launch, flag, path))
                    for path, flag in inputs.files_of(hosts, launch).items()
                ]
        return found

    checks += [check for found in side_by_side(check_host, reached) for check in found]
    if not any(check.problem for check in checks):
        checks += _builds(hosts, launches, compares_builds)
    if hosts.rig.server.url:
        checks.append(attempt("attached server", partial(_attached, hosts)))
    unique: dict[object, Check] = {}
    for check in checks:
        first = unique.setdefault(check.detail if check.problem else (check.subject, check.detail), check)
        if first.problem and check.problem and first.problem.variant != check.problem.variant:  # both have it
            unique[check.detail] = replace(first, problem=replace(first.problem, variant=None))
    return Preflight(launches, list(unique.values()))


def _builds(hosts: Hosts, launches: Sequence[Launch], compares_builds: bool) -> list[Check]:
    apart = {
        (launch.server.bin, worker.name, worker.bin): (launch, worker)
        for launch in launches
        for worker in launch.workers
        if not worker.attached and (worker.host, worker.bin) != (launch.server.host, launch.server.bin)
    }
    versions = builds.rpc_versions(
        hosts, [process for launch, worker in apart.values() for process in (launch.server, worker)]
    )
    checks = [
        attempt(f"RPC of {launch.variant} {worker.name}", partial(builds.rpc_agreement, versions, launch, worker))
        for launch, worker in apart.values()
    ]
    pair = {BASELINE, CANDIDATE} <= {launch.variant for launch in launches}
    if compares_builds and pair and not hosts.rig.build.same_binaries:
        checks.append(attempt("baseline and candidate", partial(builds.distinct_builds, hosts, launches)))
    return checks


def raise_problems(checks: Iterable[Check]) -> None:
    if problems := [check.problem for check in checks if check.problem]:
        raise RigFault(*problems)


def port_checks(hosts: Hosts, launches: Sequence[Launch]) -> list[Check]:
    """For when the locks are ours: until then a port may belong to the run ahead of us."""
    production = hosts.rig.production
    freed = (production.host, port_of(production.health)) if production and production.stop else None
    fixed = {(p.name, port): p for launch in launches for p in launch.owned if (port := wanted_port(p))}
    attached = {w.name: w for each in launches for w in each.workers if w.attached and not each.server.attached}
    if any((process.host, port) == freed for (_, port), process in fixed.items()):
        # It is production's own launch, whose workers hold their ports too. Each boot asks for them again.
        fixed = {key: process for key, process in fixed.items() if production and process.host != production.host}
    if freed:
        attached = {}  # production may be their client; they are asked again before each boot
    return [
        attempt(f"port of {name}", partial(_port, hosts, process))
        for (name, port), process in fixed.items()
        if (process.host, port) != freed
    ] + [attempt(f"attached {name}", partial(idle_worker, hosts, worker)) for name, worker in attached.items()]


def idle_worker(hosts: Hosts, worker: ProcessPlan) -> str:
    """Asked from the server's host."""
    endpoint, seconds = worker.endpoint, min(5, hosts.rig.timeouts.stall)
    state = hosts.links[hosts.rig.server.host].agent.worker_state(endpoint=endpoint, seconds=seconds)
    if state == "busy":
        message = f"{endpoint} takes no connection; a worker serves one server at a time, so stop the other one"
        raise unfit(Cause.RIG_BUSY, message, worker.name)
    if state != "idle":
        where = hosts.rig.where(f"{hosts.rig.key_of(worker.config)}.endpoint")
        raise unfit(
            Cause.RIG_UNFIT, f"{where}: {endpoint} cannot be reached ({state})", worker.name, fix="start it first"
        )
    return f"{endpoint} is idle"


def free_port(hosts: Hosts, process: ProcessPlan) -> int:
    address = hosts.programs.binding(process).address
    try:
        return int(hosts.links[process.host].agent.free_port(address=address, port=wanted_port(process) or 0))
    except RigFault as fault:
        key = hosts.rig.where(hosts.rig.key_of(process.config))
        cause = fault.finding.cause or Cause.RIG_UNFIT
        fix = "free it, or leave `port` out" if cause is Cause.PORT_IN_USE else None
        raise unfit(cause, f"{key}: {fault.finding.message}", process.name, fix=fix) from None


def _port(hosts: Hosts, process: ProcessPlan) -> str:
    return f"{free_port(hosts, process)} is free"


def _enough(place: str, free: int) -> str:
    if free < LEAST_DISK:
        raise unfit(
            Cause.RIG_UNFIT, f"{place} has only {show_size(free)} of disk free", fix=f"free {show_size(LEAST_DISK)}"
        )
    return f"{show_size(free)} free"


def _run_folder(hosts: Hosts) -> str:
    folder = next(folder for folder in (hosts.folder, *hosts.folder.parents) if folder.exists())
    return _enough(str(folder), shutil.disk_usage(folder).free)


def _disk(hosts: Hosts, host: str | None) -> str:
    path, free = min(hosts.links[host].facts["free_disk"].items(), key=lambda item: item[1])
    return _enough(f"{host}:{path}" if host else path, free)


def _devices(hosts: Hosts, process: ServerProcess | WorkerProcess) -> str:
    names = [f"{gpu['name']} ({gpu['uuid']})" for gpu in hosts.devices.gpus_of(process)]
    return ", ".join(names + (["unified memory"] if hosts.devices.is_unified(process) else [])) or "host memory"


def _program(hosts: Hosts, launch: Launch, process: ProcessPlan) -> str:
    abilities, binding = hosts.programs.abilities(process), hosts.programs.binding(process)
    # A test's own flags may be wrong on purpose. And a fork may accept flags that its help leaves out, so ask it.
    flags = process.flags
    sweep = launch.rig.cells[launch.cell].sweep if launch.cell else None
    if sweep and sweep.flag and process is launch.server and launch.variant == CANDIDATE:
        flags = flags.then(Flags.parse([sweep.flag, sweep.values[0]]))
    for spelling in [] if launch.request.overrides else abilities.lacks(flags):
        answer = hosts.programs.ask(process, binding, [*flags.all(spelling)[0].words, "--help"]).output
        if complaints := [line for line in answer.splitlines()[:20] if line.startswith("error") and spelling in line]:
            problem = f"{hosts.rig.where()}: {binding.program} has no flag {spelling}"
            fix = "remove it, or use a build that has"
            finding = unfit(Cause.BAD_ARGUMENT, problem, process.name, complaints[:1], fix=fix).finding
            raise RigFault(
                replace(finding, variant=launch.variant if spelling in _own_flags(launch, process) else None)
            )
    return binding.program


def _own_flags(launch: Launch, process: ProcessPlan) -> list[str]:
    plain = resolve(launch.rig, Request(launch.variant))
    return [flag.spelling for each in plain.owned if each.name == process.name for flag in each.flags]


def _file(hosts: Hosts, launch: Launch, flag: str, path: str) -> str:
    host = launch.server.host
    (facts,) = hosts.links[host].agent.inspect(paths=[path])
    is_model = flag == "-m" or flag in paths.MODELS
    if facts and (facts["magic"] == "GGUF" if is_model else facts["magic"] is not None):
        if flag == "--api-key-file" and not inputs.api_key(hosts, launch.server):
            return f"{path} holds no key, so the server asks for none"
        return f"{path} ({show_size(facts['size'])})"
    problem = "does not exist" if not facts else "cannot be read" if facts["magic"] is None else "is not a GGUF file"
    where = hosts.rig.where(launch.model_key) if flag == "-m" else f"{hosts.rig.where()}: {flag}"
    message = f"{where}: {path}{f' on {host}' if host else ''} {problem}"
    raise unfit(Cause.BAD_MODEL if is_model else Cause.BAD_ARGUMENT, message, fix="put it there, or fix the path")


def _attached(hosts: Hosts) -> str:
    server = hosts.rig.server
    with contextlib.suppress(ValueError):
        if server.url and Client(server.url, server.api_key).is_healthy(timeout=10):
            return f"{hosts.secrets.hide(server.url)} is healthy"
    message = f"{hosts.rig.where('server.url')}: {server.url}/health does not answer 200"
    raise unfit(Cause.RIG_UNFIT, hosts.secrets.hide(message), server.name, fix="start that server first")
