"""The watch over a deployment. Every wait ends as soon as a process dies or stalls, or the alarm sounds."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pytest_rig.agent.threads import future_of, is_done_within, side_by_side, wait_until
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding, RequestFailed, RigFault, unfit
from pytest_rig.hosts.processes import Process
from pytest_rig.llama.client import Disconnected, Refused
from pytest_rig.runtime import diagnosis, routing
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.stop import stop

T = TypeVar("T")

_PATIENCE_WITH_A_LOG = 5
"""A growing log stretches the stall time-out this many times and no further, since a livelock logs too."""


def _fail(deployment: Deployment, finding: Finding) -> NoReturn:
    """The first fault is the deployment's last word; every later request gets it again."""
    with deployment.diagnosing:
        if deployment.fault is None:
            router, server = deployment.launch.router, deployment.server
            if router and server and finding.process == SERVER and not server.exited.is_set():
                finding = dataclasses.replace(finding, message=f"model {router.served}: {finding.message}")
            deployment.fault = deployment.launch.fault(finding)
            stop(deployment)
    raise deployment.fault


def check(deployment: Deployment) -> None:
    """Raises what has gone wrong, as far as the agents have told us."""
    with deployment.diagnosing:
        if deployment.fault:
            raise deployment.fault
        if deployment.stopped:
            return
        if any(map(diagnosis.has_trouble, filter(None, [routing.as_it_serves(deployment), *deployment.workers]))):
            _catch_up(deployment)
        try:
            deployment.hosts.alarm.check()
        except RigFault as alarm:
            _fail(deployment, alarm.finding)
        if finding := diagnosis.diagnose(routing.as_it_serves(deployment), deployment.workers, deployment.endpoints):
            _fail(deployment, finding)


def _catch_up(deployment: Deployment) -> None:
    living = {process.link: process for process in deployment.processes.values() if not process.exited.is_set()}
    side_by_side(Process.catch_up, living.values())


def sync(deployment: Deployment) -> None:
    """Like `check`, but first hears all that the agents have seen until now."""
    if not deployment.stopped:
        _catch_up(deployment)
    check(deployment)


def wait_for(deployment: Deployment, name: str, what: str, is_done: Callable[[], bool]) -> None:
    """For a step of a process's boot."""
    start, timeouts = time.monotonic(), deployment.launch.rig.timeouts
    while True:
        try:
            check(deployment)
            if is_done():
                return
        except RigFault:
            check(deployment)
            raise
        waited, reading = time.monotonic() - start, deployment.readings[name]
        if waited > timeouts.boot:
            message = f"waited {timeouts.boot:g} s for {what}; raise timeouts.boot if that is too short"
            _fail(deployment, Finding(Cause.STALLED, message, name, tuple(reading.tail)[-3:]))
        if not reading.began_loading:
            _fail_if_stalled(deployment, start, None if name == SERVER else (name, what))
        time.sleep(min(0.2, 0.005 + waited / 100))


def supervise(deployment: Deployment, request: Callable[[], T]) -> T:
    """Makes a request on another thread."""
    check(deployment)
    if deployment.stopped:
        raise RigFault.of(Cause.HARNESS_ERROR, f"this server ({deployment.launch}) was stopped by a later launch")
    start, future = time.monotonic(), future_of(request)
    while not is_done_within(0.25, future):
        check(deployment)
        _fail_if_stalled(deployment, start)
    check(deployment)
    try:
        return future.result()
    except Disconnected as error:
        raise RequestFailed(_explain_disconnect(deployment, error).finding) from None
    except Refused as error:
        if deployment.launch.router and error.status >= 500 and "proxy" in error.body:
            _wait_for_its_end(deployment)
        sync(deployment)
        raise RequestFailed(_explain_refusal(deployment, error).finding, status=error.status, body=error.body) from None


def _fail_if_stalled(deployment: Deployment, since: float, worker_awaited: tuple[str, str] | None = None) -> None:
    worked_at, patience = max(since, deployment.client.progress_at), deployment.launch.rig.timeouts.stall
    now, logged_at = time.monotonic(), max((log.grew_at for log in deployment.logs.values()), default=worked_at)
    if max(now - max(worked_at, logged_at), (now - worked_at) / _PATIENCE_WITH_A_LOG) <= patience:
        return
    attached = [worker.name for worker in deployment.launch.workers if worker.attached]
    if attached and deployment.server and not deployment.readings[SERVER].began_loading:
        message = f"{' or '.join(attached)} does not answer; a worker serves one server at a time"
        _fail(deployment, Finding(Cause.RIG_BUSY, message, attached[0]))
    ports = {worker: deployment.ports[worker.name] for worker in deployment.workers}
    finding = diagnosis.blame_for_stall(deployment.server, ports, patience)
    if worker_awaited:
        name, what = worker_awaited
        message = f"waited for {what}, and it logged nothing within timeouts.stall ({patience:g} s)"
        finding = Finding(Cause.STALLED, message, name, tuple(deployment.readings[name].tail)[-3:])
    _catch_up(deployment)  # a host that has gone silent is lost, which is no fault of the build
    _fail(deployment, deployment.hosts.alarm.finding or finding)


def _wait_for_its_end(deployment: Deployment) -> None:
    """A socket closes a moment before its process is gone."""
    wait_until(lambda: (server := routing.as_it_serves(deployment)) and server.exited.is_set(), 1, step=0.005)


def _explain_disconnect(deployment: Deployment, error: Disconnected) -> RigFault:
    launch = deployment.launch
    if deployment.server:
        _wait_for_its_end(deployment)
    sync(deployment)
    if deployment.forward and not deployment.forward.is_open:
        _fail(deployment, Finding(Cause.HOST_LOST, f"{launch.server.host}: the forward to the server broke"))
    died = launch.server.attached and not deployment.client.is_healthy()
    return launch.fault(Finding(Cause.SERVER_DIED if died else Cause.REQUEST_FAILED, str(error), SERVER))


def _explain_refusal(deployment: Deployment, error: Refused) -> RigFault:
    if error.status in (401, 403):
        return unfit(Cause.RIG_UNFIT, str(error), SERVER, fix="give the right key as `api_key`")
    if error.is_context_overflow:
        return RigFault.of(Cause.CONTEXT_OVERFLOW, str(error), SERVER)
    for name, reading in deployment.readings.items():
        if error.status >= 500 and (lines := reading.lines_for(Cause.OUT_OF_MEMORY)):
            _fail(deployment, Finding(Cause.OUT_OF_MEMORY, str(error), name, lines))
    return deployment.launch.fault(Finding(Cause.REQUEST_FAILED, str(error), SERVER))
