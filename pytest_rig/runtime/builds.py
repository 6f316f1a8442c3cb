"""What can be learned of a build before it boots: its RPC version, and whether it is another variant's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from pytest_rig.agent.threads import side_by_side, wait_until
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.processes import Process
from pytest_rig.llama import programs
from pytest_rig.plan.commands import LOOPBACK, NO_GPU, Command, environment
from pytest_rig.plan.launch import Launch, ProcessPlan

SAME_BINARIES = "the candidate's binaries are the baseline's; if that is meant, say so with build.same_binaries = true"
_START_SECONDS = 10

Versions = dict[tuple[str | None, str], str | None]
"""RPC protocol versions, by host and folder of binaries. None where it could not be learned."""


@contextlib.contextmanager
def empty_worker(hosts: Hosts, process: ProcessPlan, address: str, port: int) -> Iterator[Process]:
    """Run the RPC worker of a process's build for a moment, with no GPU and nothing to serve.

    Raises RigFault if the build has no worker, or it does not come to listen.
    """
    binding = hosts.programs.binding(process, programs.WORKER)
    argv = [binding.program, "-H", address, "-p", str(port)]
    command = Command(process.name, process.host, argv, environment(process, binding) | NO_GPU)
    worker = hosts.programs.start(process, command)

    def is_listening() -> bool:
        return bool(worker.link.agent.listener(key=worker.key, port=port))

    try:
        wait_until(lambda: worker.exited.is_set() or is_listening(), _START_SECONDS, step=0.01)
        if worker.exited.is_set() or not is_listening():
            raise unfit(Cause.RIG_UNFIT, f"{binding.program} does not listen on {address}:{port}", process.name)
        yield worker
    finally:
        worker.stop()


def rpc_versions(hosts: Hosts, processes: Sequence[ProcessPlan]) -> Versions:
    """The RPC version of each process's build. A server speaks that of the worker that was built with it."""
    by_folder = {(process.host, process.bin): process for process in processes}
    versions = side_by_side(lambda process: _rpc_version(hosts, process), by_folder.values())
    return dict(zip(by_folder, versions, strict=True))


def _rpc_version(hosts: Hosts, process: ProcessPlan) -> str | None:
    """Read the version from the banner of the build's worker, which has no `--version`."""
    agent = hosts.links[process.host].agent
    try:
        port = agent.free_port(address=LOOPBACK, port=0)
        with empty_worker(hosts, process, LOOPBACK, port) as worker:
            # The banner stays in a buffer until the first connection.
            agent.worker_state(endpoint=f"{LOOPBACK}:{port}", seconds=_START_SECONDS)
            worker.catch_up()
    except RigFault:  # the build has no worker, or its boot will say what is wrong
        return None
    match = re.search(programs.RPC_BANNER, worker.output)
    return match[1] if match else None


def require_rpc_agreement(versions: Versions, launch: Launch, worker: ProcessPlan) -> str:
    """Raise if the server could not talk to this worker. Returns a line for `pytest-rig check`."""
    of_server = versions[launch.server.host, launch.server.bin]
    of_worker = versions[worker.host, worker.bin]
    if not of_server:
        return f"{worker.name} speaks v{of_worker or '?'}; the server's folder has no worker by which to tell its own"
    if of_worker and not programs.speak_together(of_server, of_worker):
        where = launch.rig.where(worker.bin_key)
        problem = f"{where}: {worker.name} speaks RPC v{of_worker}, and the server v{of_server}"
        raise unfit(Cause.RPC_VERSION_MISMATCH, problem, worker.name, fix="build both from one commit")
    return f"v{of_worker or '?'} under a server of v{of_server}"


def require_distinct_builds(hosts: Hosts, baseline: Launch, candidate: Launch) -> str:
    """Raise if the files alone show that the two launches run the same code. Returns a line for `pytest-rig check`."""
    candidate_processes = {process.name: process for process in candidate.owned}
    for old in baseline.owned:
        new = candidate_processes.get(old.name)
        if new and (old.env != new.env or _contents(hosts, old) != _contents(hosts, new)):
            return "differ"
    raise unfit(Cause.WRONG_BUILD, SAME_BINARIES, SERVER)


def _contents(hosts: Hosts, process: ProcessPlan) -> object:
    """A value that is equal only for builds that are sure to run the same code."""
    return hosts.programs.launcher(process).contents(hosts.programs.locate(process))
