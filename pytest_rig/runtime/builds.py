"""What can be learned of a build before it boots: its RPC version, and whether it is another variant's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from pytest_rig.agent.threads import side_by_side, wait_until
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.llama import programs
from pytest_rig.plan.commands import LOOPBACK, NO_GPU, Command, environment
from pytest_rig.plan.launch import Launch, ProcessPlan

SAME_BINARIES = "the candidate's binaries are the baseline's; if that is meant, say so with build.same_binaries = true"
_PATIENCE = 10


Versions = dict[tuple[str | None, str], str | None]
"""By host and folder. A server speaks what the worker built with it does."""


def rpc_versions(hosts: Hosts, processes: Sequence[ProcessPlan]) -> Versions:
    def version(process: ProcessPlan) -> str | None:
        with contextlib.suppress(RigFault):  # no worker is there, or its boot will say what is wrong
            return _banner(hosts, process)
        return None

    folders = {(process.host, process.bin): process for process in processes}
    return dict(zip(folders, side_by_side(version, folders.values()), strict=True))


def _banner(hosts: Hosts, process: ProcessPlan) -> str | None:
    """Only this tells, so the worker is started for a moment: on loopback, with no GPU and with nothing to serve."""
    link, binding = hosts.links[process.host], hosts.programs.binding(process, programs.WORKER)
    port = link.agent.free_port(address=LOOPBACK, port=0)
    argv = [binding.program, "-H", LOOPBACK, "-p", str(port)]
    worker = hosts.programs.start(
        process, Command(process.name, process.host, argv, environment(process, binding) | NO_GPU)
    )

    def has_spoken() -> bool:
        """The banner stays in a buffer until the first connection."""
        if worker.exited.is_set() or not link.agent.listener(key=worker.key, port=port):
            return worker.exited.is_set()
        link.agent.worker_state(endpoint=f"{LOOPBACK}:{port}", seconds=_PATIENCE)
        return True

    try:
        wait_until(has_spoken, _PATIENCE, step=0.01)
        worker.catch_up()
    finally:
        worker.stop()
    match = re.search(programs.RPC_BANNER, worker.output)
    return match[1] if match else None


def rpc_agreement(versions: Versions, launch: Launch, worker: ProcessPlan) -> str:
    ours, theirs = (versions[process.host, process.bin] for process in (launch.server, worker))
    if ours and theirs and not programs.speak_together(ours, theirs):
        problem = f"{worker.name} speaks RPC v{theirs}, and the server v{ours}"
        where = launch.rig.where(worker.bin_key)
        raise unfit(Cause.RPC_VERSION_MISMATCH, f"{where}: {problem}", worker.name, fix="build both from one commit")
    if not ours:
        return f"{worker.name} speaks v{theirs or '?'}; the server's folder has no worker by which to tell its own"
    return f"v{theirs or '?'} under a server of v{ours}"


def _contents(hosts: Hosts, process: ProcessPlan) -> object:
    return hosts.programs.launcher(process).contents(hosts.programs.locate(process))


def distinct_builds(hosts: Hosts, launches: Sequence[Launch]) -> str:
    """Gate B says the same of the running processes; this is the part that the files already show."""
    old, new = (next(each for each in launches if each.variant == name) for name in (BASELINE, CANDIDATE))
    pairs = [(one, other) for one in old.owned for other in new.owned if one.name == other.name]
    if all(one.env == other.env and _contents(hosts, one) == _contents(hosts, other) for one, other in pairs):
        raise unfit(Cause.WRONG_BUILD, SAME_BINARIES, SERVER)
    return "differ"
