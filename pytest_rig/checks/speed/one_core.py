"""Pins the sides of a speed comparison to the same core while they are timed.

Left to the scheduler, each side settles on a core of its own. On a shared machine those differ in speed from second
to second, and taking turns cancels none of that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pytest_rig.config.checks import Workload
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.hosts.processes import Process
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.threads import has_one_thread
from pytest_rig.runtime.deployment import Deployment


def wants_one_core(work: Workload, launches: Sequence[Launch]) -> bool:
    """Whether to pin these launches: if `one_core` says so, or by default if each is a lone server with one thread.

    Any other launch does work in parallel, and pinning it would hide a build that has lost that overlap.
    """
    if work.source != "server" or work.one_core is False:
        return False
    with_more_threads: list[str] = []
    for launch in launches:
        with_more_threads += [process.name for process in launch.owned if not has_one_thread(process)]
    if work.one_core:
        if with_more_threads:
            where = launches[0].rig.where("perf.one_core")
            raise InputError(f"{where}: {with_more_threads[0]} must then run with -t 1")
        return True
    has_other_parts = any(launch.workers or launch.router or launch.server.config.gpu for launch in launches)
    return not has_other_parts and not with_more_threads


@contextlib.contextmanager
def on_one_core(deployments: Sequence[Deployment]) -> Iterator[None]:
    """Pins all their processes to one core for the block, and then gives them their cores back."""
    processes: list[Process] = []
    for deployment in deployments:
        processes += deployment.processes.values()
    try:
        for process in processes:
            process.hold_to_one_core(True)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(RigFault):  # its host is lost, which has been reported
                process.hold_to_one_core(False)
