"""Everything that would stop a run and can be known beforehand. It changes nothing on any host."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_rig import provision
from pytest_rig.agent.threads import side_by_side
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.llama import paths
from pytest_rig.llama.client import Client
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve
from pytest_rig.runtime import builds, inputs
from pytest_rig.runtime.arguments import refuse_config_that_writes, refused_flags
from pytest_rig.runtime.containers import require_working_container
from pytest_rig.runtime.downloads import require_downloads, resolve_with_cache
from pytest_rig.runtime.rpc_support import missing_rpc

LEAST_DISK = 256 * MIB


@dataclass(frozen=True)
class Check:
    """One thing that was looked at, and what was found."""

    subject: str
    detail: str
    problem: Finding | None = None


@dataclass(frozen=True)
class Preflight:
    """The checks that were made for some launches."""

    launches: Sequence[Launch]
    checks: list[Check]

    def passed(self) -> Preflight:
        """Return this preflight, or raise RigFault with all its problems."""
        raise_problems(self.checks)
        return self


def raise_problems(checks: Iterable[Check]) -> None:
    problems = [check.problem for check in checks if check.problem]
    if problems:
        raise RigFault(*problems)


def attempt(subject: str, check: Callable[[], str]) -> Check:
    """Run a function that returns a line of detail or raises RigFault, and give either as a Check."""
    try:
        return Check(subject, check())
    except RigFault as fault:
        return Check(subject, fault.finding.message, fault.finding)


def resolve_with_model(rig: RigConfig, request: Request) -> Launch:
    """Like `resolve`, but first tries to download a built-in model. Only then is it known whether one must stand in."""
    launch = resolve_with_cache(rig, request)
    if not launch.builtin_model or launch.server.attached:
        return launch
    provision.try_download(launch.builtin_model)
    return resolve(rig, request)


def make_builtins(launches: Iterable[Launch]) -> None:
    """Build the built-in llama.cpp and make the built-in models that these launches use, if they are not cached."""
    for launch in launches:
        if any(process.is_builtin for process in launch.owned):
            provision.builtin_bin()
        if not launch.server.attached:
            for spec in launch.builtin_models:
                provision.builtin_model(spec)


def connect(hosts: Hosts) -> list[Check]:
    """Start an agent on each of the rig's hosts that has none yet. Returns a Check for each host."""

    def reach(host: str | None) -> str:
        link = hosts.links.get(host) or hosts.connect(host)
        about = link.facts["about"]
        return f"Python {about['python']} on {about['machine']}, round trip {link.round_trip * 1000:.1f} ms"

    return side_by_side(lambda host: attempt(f"host {host or 'here'}", partial(reach, host)), hosts.rig.hosts)


def preflight(hosts: Hosts, launches: Sequence[Launch], *, compares_builds: bool = False) -> Preflight:
    """Check hosts, disks, devices, programs, flags and files. What depends on a missing thing is not asked.

    With `compares_builds`, a candidate that is a copy of the baseline is a problem too.
    """
    make_builtins(launches)
    checks = [attempt("disk of the run folder", partial(_check_run_folder, hosts))]
    checks += connect(hosts)
    reached = {link.host for link in hosts.reachable}
    for host in reached:
        checks.append(attempt(f"disk of {host or 'this machine'}", partial(_check_host_disk, hosts, host)))
    for process in hosts.rig.processes:
        if not process.attached and process.host in reached:
            checks.append(attempt(f"devices of {process.name}", partial(_check_devices, hosts, process)))

    if hosts.rig.server.host not in reached:
        reached.discard(None)  # a worker on this machine gets its address from the link to the server
    for found in side_by_side(partial(_check_host, hosts, launches), reached):
        checks += found

    if not any(check.problem for check in checks):
        checks += _check_rpc_versions(hosts, launches)
        if compares_builds:
            checks += _check_builds_differ(hosts, launches)
    if hosts.rig.server.url:
        checks.append(attempt("attached server", partial(_check_attached_server, hosts)))
    return Preflight(launches, _without_repeats(checks))


def _without_repeats(checks: Iterable[Check]) -> list[Check]:
    """Each result once, though many launches share it. A problem that two variants have is blamed on neither."""
    unique: dict[object, Check] = {}
    for check in checks:
        key = check.detail if check.problem else (check.subject, check.detail)
        first = unique.setdefault(key, check)
        if first.problem and check.problem and first.problem.variant != check.problem.variant:
            unique[key] = replace(first, problem=replace(first.problem, variant=None))
    return list(unique.values())


def _check_host(hosts: Hosts, launches: Sequence[Launch], host: str | None) -> list[Check]:
    """Check the programs and the files that the launches need on one host."""
    checks = []
    for launch in launches:
        for process in launch.owned:
            if process.host == host:
                checks += _check_program(hosts, launch, process)
        if not launch.server.attached and launch.server.host == host:
            if launch.missing_download:
                checks.append(attempt("model", partial(require_downloads, launch)))
                continue
            for path, flag in inputs.files_of(hosts, launch).items():
                subject = "model" if flag == "-m" else flag
                checks.append(attempt(subject, partial(_check_file, hosts, launch, flag, path)))
    return checks


def _check_program(hosts: Hosts, launch: Launch, process: ProcessPlan) -> list[Check]:
    """One Check if the program runs and takes its flags; otherwise one for each problem."""
    subject = f"{launch.variant} {process.name}"
    try:
        refuse_config_that_writes(hosts, process)
        problems = refused_flags(hosts, launch, process)
        if not process.flags.worker and (no_rpc := missing_rpc(hosts, launch)):
            problems = [no_rpc, *(problem for problem in problems if problem.key != no_rpc.key)]
        if not problems:
            detail = hosts.programs.locate(process)
            if process.image:
                detail += f", under {require_working_container(hosts, launch, process)}"
            return [Check(subject, detail)]
    except RigFault as fault:
        problems = [fault.finding]
    return [Check(subject, problem.message, problem) for problem in problems]


def _check_rpc_versions(hosts: Hosts, launches: Sequence[Launch]) -> list[Check]:
    """Check each worker that does not come from its server's own folder."""
    pairs = {}
    for launch in launches:
        server = launch.server
        for worker in launch.workers:
            if not worker.attached and (worker.host, worker.bin) != (server.host, server.bin):
                pairs[server.bin, worker.name, worker.bin] = (launch, worker)

    processes = []
    for launch, worker in pairs.values():
        processes += [launch.server, worker]
    versions = builds.rpc_versions(hosts, processes)

    checks = []
    for launch, worker in pairs.values():
        check = partial(builds.require_rpc_agreement, versions, launch, worker)
        checks.append(attempt(f"RPC of {launch.variant} {worker.name}", check))
    return checks


def _check_builds_differ(hosts: Hosts, launches: Sequence[Launch]) -> list[Check]:
    """Check that the candidate is no copy of the baseline, if there are both and the rig does not allow it."""
    first_launches: dict[str, Launch] = {}
    for launch in launches:
        first_launches.setdefault(launch.variant, launch)
    if hosts.rig.build.same_binaries or BASELINE not in first_launches or CANDIDATE not in first_launches:
        return []
    check = partial(builds.require_distinct_builds, hosts, first_launches[BASELINE], first_launches[CANDIDATE])
    return [attempt("baseline and candidate", check)]


def _require_free_disk(place: str, free: int) -> str:
    if free < LEAST_DISK:
        problem = f"{place} has only {show_size(free)} of disk free"
        raise unfit(Cause.RIG_UNFIT, problem, fix=f"free {show_size(LEAST_DISK)}")
    return f"{show_size(free)} free"


def _check_run_folder(hosts: Hosts) -> str:
    folder = hosts.folder
    while not folder.exists():  # it may not have been made yet
        folder = folder.parent
    return _require_free_disk(str(folder), shutil.disk_usage(folder).free)


def _check_host_disk(hosts: Hosts, host: str | None) -> str:
    """Check the fullest of the folders in which the host's agent writes."""
    free_by_folder = hosts.links[host].facts["free_disk"]
    fullest = min(free_by_folder, key=lambda folder: free_by_folder[folder])
    return _require_free_disk(f"{host}:{fullest}" if host else fullest, free_by_folder[fullest])


def _check_devices(hosts: Hosts, process: ServerProcess | WorkerProcess) -> str:
    """Name the process's devices. Raises if a GPU that it is given is not there."""
    names = [f"{gpu['name']} ({gpu['uuid']})" for gpu in hosts.devices.gpus_of(process)]
    if hosts.devices.is_unified(process):
        names.append("unified memory")
    return ", ".join(names) or "host memory"


def _check_file(hosts: Hosts, launch: Launch, flag: str, path: str) -> str:
    """Check that a file which `flag` names can be read on the server's host, and that a model is a GGUF file."""
    host = launch.server.host
    (facts,) = hosts.links[host].agent.inspect(paths=[path])
    is_model = flag == "-m" or flag in paths.MODELS
    if not facts:
        problem = "does not exist"
    elif facts["magic"] is None:
        problem = "cannot be read"
    elif is_model and facts["magic"] != "GGUF":
        problem = "is not a GGUF file"
    elif flag == "--api-key-file" and not inputs.api_key(hosts, launch.server):
        return f"{path} holds no key, so the server asks for none"
    else:
        return f"{path} ({show_size(facts['size'])})"

    where = hosts.rig.where(launch.model_key) if flag == "-m" else f"{hosts.rig.where()}: {flag}"
    file = f"{path} on {host}" if host else path
    cause = Cause.BAD_MODEL if is_model else Cause.BAD_ARGUMENT
    raise unfit(cause, f"{where}: {file} {problem}", fix="put it there, or fix the path")


def _check_attached_server(hosts: Hosts) -> str:
    server = hosts.rig.server
    with contextlib.suppress(ValueError):  # a variable in the URL may have made it unreadable
        if server.url and Client(server.url, server.api_key).is_healthy(timeout=10):
            return f"{hosts.secrets.hide(server.url)} is healthy"
    message = f"{hosts.rig.where('server.url')}: {server.url}/health does not answer 200"
    raise unfit(Cause.RIG_UNFIT, hosts.secrets.hide(message), server.name, fix="start that server first")
