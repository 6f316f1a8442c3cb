"""A test's telemetry as a result, with the rig's ceilings as its bars."""

from __future__ import annotations

from pytest_rig.config.bars import at_most
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.telemetry import Window
from pytest_rig.judge.results import Result
from pytest_rig.runtime.context import TestContext


def memory_result(hosts: Hosts, window: Window, test: TestContext) -> Result:
    """On a GPU or in unified memory a ceiling limits all that is in use; on a CPU, the process's own share."""
    result = Result("Memory and devices", window.metrics(test.tokens), notes=list(window.xids))
    result.launch = test.launches[-1] if test.launches else None
    ran = {name for deployment in test.deployments for name in deployment.processes}
    for process in (process for process in hosts.rig.processes if process.ceiling and process.name in ran):
        assert process.ceiling
        names = [f"peak_used_mib[{device.name}]" for device in hosts.devices.of(process)]
        for name in names if process.gpu or process.memory else [f"rss_mib[{process.name}]"]:
            known = result.bars.get(name)
            if known is None or process.ceiling / MIB < (known.highest or 0):
                result.bars[name] = at_most(process.ceiling / MIB)
                result.on_miss[name] = Finding(Cause.BAR_MISSED, f"that is the ceiling of {process.name}", process.name)
    result.tables["memory"] = [
        {"device": device, "t": when, "free_mib": free, "floor_mib": window.floors[device]}
        for device, trace in window.traces.items()
        for when, free in trace.points
    ]
    if breach := hosts.alarm.breach:
        hosts.alarm.breach = None
        result.tables["trace before the breach"] = [
            {"device": breach["device"], "t": round(when - hosts.origin, 4), "free_mib": round(free / MIB, 1)}
            for when, free in breach["trace"]
        ]
    return result
