"""Holds the sides of a speed comparison to the same core while they are timed.

Left to the scheduler, each side settles on a core of its own. On a shared machine those differ in speed from second
to second, and taking turns cancels none of that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pytest_rig.config.checks import Workload
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.runtime.deployment import Deployment

_MORE_THREADS = ("-tb", "-td", "-tbd")


def _has_one_thread(process: ProcessPlan) -> bool:
    return process.settings.number("-t") == 1 and all(process.settings.number(f) in (None, 1) for f in _MORE_THREADS)


def computes_on_one_thread(launch: Launch) -> bool:
    """Each of its processes does, so a request of one micro-batch loses nothing on one core."""
    return all(_has_one_thread(process) and not process.config.gpu for process in launch.owned)


def computes_on_many_cores(launch: Launch) -> bool:
    """Such threads spin while they wait for each other. Two launches that do so at once take many times as long."""
    return any(not _has_one_thread(process) and not process.config.gpu for process in launch.owned)


def wants_one_core(work: Workload, launches: Sequence[Launch]) -> bool:
    """Unasked, only where one thread computes it all, so that no overlap is hidden."""
    if work.source != "server" or work.one_core is False:
        return False
    wider = [process.name for launch in launches for process in launch.owned if not _has_one_thread(process)]
    if work.one_core and wider:
        raise InputError(f"{launches[0].rig.where('perf.one_core')}: {wider[0]} must then run with -t 1")
    is_alone = not any(launch.workers or launch.router or launch.server.config.gpu for launch in launches)
    return bool(work.one_core) or (is_alone and not wider)


@contextlib.contextmanager
def on_one_core(deployments: Sequence[Deployment]) -> Iterator[None]:
    processes = [process for deployment in deployments for process in deployment.processes.values()]
    try:
        for process in processes:
            process.hold_to_one_core(True)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(RigFault):  # its host is lost, which has been reported
                process.hold_to_one_core(False)
