"""A test's telemetry as a result, with the rig's ceilings as its bars."""

from __future__ import annotations

from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import ServerProcess, WorkerProcess
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.telemetry import Window
from pytest_rig.judge.results import Result
from pytest_rig.runtime.context import TestContext


def memory_result(hosts: Hosts, window: Window, test: TestContext) -> Result:
    """The memory and device readings of a test's `window`, to be judged against each process's `ceiling`."""
    result = Result("Memory and devices", window.metrics(test.tokens), notes=list(window.xids))
    result.launch = test.launches[-1] if test.launches else None
    # A ceiling is for the rig's own launch. During a rehearsal, what fills a card is production.
    real = [deployment for deployment in test.deployments if not deployment.launch.rehearsal]
    ran = {name for deployment in real for name in deployment.processes}
    for process in hosts.rig.processes:
        if process.ceiling and process.name in ran:
            _add_ceiling(result, hosts, process, process.ceiling / MIB)

    rows = []
    for device, trace in window.traces.items():
        for when, free in trace.points:
            rows.append({"device": device, "t": when, "free_mib": free, "floor_mib": window.floors[device]})
    result.tables["memory"] = rows

    breach = hosts.alarm.breach
    if breach:
        hosts.alarm.breach = None  # it is reported with this test only
        result.tables["trace before the breach"] = [
            {"device": breach["device"], "t": round(when - hosts.origin, 4), "free_mib": round(free / MIB, 1)}
            for when, free in breach["trace"]
        ]
    return result


def _add_ceiling(result: Result, hosts: Hosts, process: ServerProcess | WorkerProcess, ceiling_mib: float) -> None:
    """Add a process's ceiling as a bar, unless another process has a lower one on the same device.

    On a GPU or in unified memory a ceiling limits all that is in use; on a CPU, the process's own share.
    """
    if process.gpu or process.memory:
        metrics = [f"peak_used_mib[{device.name}]" for device in hosts.devices.of(process)]
    else:
        metrics = [f"rss_mib[{process.name}]"]
    for metric in metrics:
        other = result.bars.get(metric)
        if other is None or ceiling_mib < (other.highest or 0):
            result.bars[metric] = at_most(ceiling_mib)
            result.on_miss[metric] = Finding(Cause.BAR_MISSED, f"that is the ceiling of {process.name}", process.name)
