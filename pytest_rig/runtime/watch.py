"""Watches a deployment, so that every wait ends as soon as a process dies or stalls, or a host raises the alarm.

A stall is a lack of progress, not a slow answer: keep-alive comments defeat read time-outs, and a healthy prefill can
last many minutes.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pytest_rig.agent.threads import future_of, is_done_within, side_by_side, wait_until
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import OUT_OF_TIME, Cause, Finding, RequestFailed, RigFault, unfit
from pytest_rig.hosts.processes import Process
from pytest_rig.llama.client import Disconnected, Refused
from pytest_rig.runtime import diagnosis, routing
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.stop import stop

T = TypeVar("T")

_STALL_FACTOR = 5
"""A growing log or a slow launch stretches the stall time-out this many times at most, since a livelock logs too."""
_DEFAULT_BATCH = 2048


def check(deployment: Deployment) -> None:
    """Raise a RigFault if the deployment has failed, as far as the agents have told us by now."""
    with deployment.diagnosing:
        if deployment.fault:
            raise deployment.fault
        if deployment.stopped:
            return
        processes = [routing.as_it_serves(deployment), *deployment.workers]
        if any(process and diagnosis.has_trouble(process) for process in processes):
            _catch_up(deployment)  # another process may have failed first, and its news be on the way
        try:
            deployment.hosts.alarm.check()
        except RigFault as alarm:
            _fail(deployment, alarm.finding)
        if finding := diagnosis.diagnose(routing.as_it_serves(deployment), deployment.workers, deployment.endpoints):
            _fail(deployment, finding)


def sync(deployment: Deployment) -> None:
    """Like `check`, but first wait for everything that the agents have seen until now."""
    if not deployment.stopped:
        _catch_up(deployment)
    check(deployment)


def wait_for(deployment: Deployment, name: str, what: str, is_done: Callable[[], bool]) -> None:
    """Wait until `is_done()`, for a step in the boot of process `name`. `what` names the step in messages.

    Raises a RigFault if the deployment fails or stalls first, or if the step outlasts `timeouts.boot`.
    """
    start = time.monotonic()
    limit = deployment.launch.rig.timeouts.boot
    while True:
        try:
            check(deployment)
            if is_done():
                return
        except RigFault:
            check(deployment)  # if a process has died, that explains more than the request that failed
            raise
        fail_if_out_of_time(deployment)
        waited = time.monotonic() - start
        if waited > limit:
            message = f"waited {limit:g} s for {what}; raise timeouts.boot if that is too short"
            lines = diagnosis.last_lines(deployment.processes[name])
            _fail(deployment, Finding(Cause.STALLED, message, name, lines, key=f"boot-timeout[{what}]"))
        if not deployment.readings[name].began_loading:  # loading a model may be silent for minutes
            _fail_if_stalled(deployment, start, None if name == SERVER else (name, what))
        time.sleep(min(0.2, 0.005 + waited / 100))


def supervise(deployment: Deployment, request: Callable[[], T]) -> T:
    """Run `request` on another thread and return its result, watching the deployment meanwhile.

    Raises a RigFault if the deployment fails or stalls, and a RequestFailed if the server refuses or breaks off.
    """
    check(deployment)
    if deployment.stopped:
        raise RigFault.of(Cause.HARNESS_ERROR, f"this server ({deployment.launch}) was stopped by a later launch")
    fail_if_out_of_time(deployment)
    start = time.monotonic()
    future = future_of(request)
    while not is_done_within(0.25, future):
        check(deployment)
        fail_if_out_of_time(deployment)
        _fail_if_stalled(deployment, start)
    check(deployment)
    try:
        return future.result()
    except Disconnected as error:
        raise RequestFailed(_explain_disconnect(deployment, error).finding) from None
    except Refused as error:
        if deployment.launch.router and error.status >= 500 and "proxy" in error.body:
            _wait_for_server_exit(deployment)  # the router could not reach its child, which has probably died
        sync(deployment)
        raise RequestFailed(_explain_refusal(deployment, error).finding, status=error.status, body=error.body) from None


def _fail(deployment: Deployment, finding: Finding) -> NoReturn:
    """Stop the deployment and raise its fault. Only the first finding is kept: every later request raises it again."""
    with deployment.diagnosing:
        if deployment.fault is None:
            router = deployment.launch.router
            is_running = deployment.server is not None and not deployment.server.exited.is_set()
            if router and is_running and finding.process == SERVER:
                # The router itself lives, so the fault is that of its child for the model under test.
                finding = dataclasses.replace(finding, message=f"model {router.served}: {finding.message}")
            deployment.fault = deployment.launch.fault(finding)
            stop(deployment)
    raise deployment.fault


def _catch_up(deployment: Deployment) -> None:
    """Wait for the pending events of every host on which a process of the deployment still runs."""
    one_per_host = {process.link: process for process in deployment.processes.values() if not process.exited.is_set()}
    side_by_side(Process.catch_up, one_per_host.values())


def fail_if_out_of_time(deployment: Deployment) -> None:
    """Fail the deployment once a release's downtime is spent. Requests to production itself cost none."""
    if deployment.hosts.alarm.is_out_of_time and not deployment.launch.server.attached:
        _fail(deployment, OUT_OF_TIME)


def stall_seconds(deployment: Deployment) -> float:
    """Return how long a deployment may be silent: `timeouts.stall` if the rig sets it, or else as its speed demands.

    A server reports nothing within a batch of a prompt, and a token in a batch takes no longer than one alone.
    """
    timeouts = deployment.launch.rig.timeouts
    decode_rate = deployment.first_reply.decode_rate if deployment.first_reply.timings else None
    if "stall" in timeouts.model_fields_set or not decode_rate:
        return timeouts.stall
    batch = deployment.launch.server.settings.number("-b") or _DEFAULT_BATCH
    return min(max(timeouts.stall, round(batch / decode_rate)), timeouts.stall * _STALL_FACTOR)


def _has_stalled(deployment: Deployment, since: float) -> bool:
    """Return whether nothing has made progress for too long, counting from `since` at the earliest."""
    now = time.monotonic()
    progress_at = max(since, deployment.client.progress_at)
    logged_at = max((log.grew_at for log in deployment.logs.values()), default=progress_at)
    is_silent = now - max(progress_at, logged_at) > stall_seconds(deployment)
    return is_silent or now - progress_at > deployment.launch.rig.timeouts.stall * _STALL_FACTOR


def _fail_if_stalled(deployment: Deployment, since: float, awaited_worker: tuple[str, str] | None = None) -> None:
    """Fail the deployment if it has stalled. `awaited_worker` is a booting worker's name and the awaited step."""
    if not _has_stalled(deployment, since):
        return
    limit = stall_seconds(deployment)

    attached = [worker.name for worker in deployment.launch.workers if worker.attached]
    if attached and deployment.server and not deployment.readings[SERVER].began_loading:
        message = f"{' or '.join(attached)} does not answer; a worker serves one server at a time"
        _fail(deployment, Finding(Cause.RIG_BUSY, message, attached[0]))

    if awaited_worker:
        name, what = awaited_worker
        message = f"waited for {what}, and it logged nothing within timeouts.stall ({limit:g} s)"
        lines = diagnosis.last_lines(deployment.processes[name])
        finding = Finding(Cause.STALLED, message, name, lines, key="silent-at-boot")
    else:
        ports = {worker: deployment.ports[worker.name] for worker in deployment.workers}
        finding = diagnosis.blame_for_stall(deployment.server, ports, limit)
    _catch_up(deployment)  # a host that has gone silent is lost, which is no fault of the build
    _fail(deployment, deployment.hosts.alarm.finding or finding)


def _wait_for_server_exit(deployment: Deployment) -> None:
    """Give the server a second to be reported dead: its socket closes a moment before its process is gone."""

    def has_exited() -> bool:
        server = routing.as_it_serves(deployment)
        return server is not None and server.exited.is_set()

    wait_until(has_exited, 1, step=0.005)


def _explain_disconnect(deployment: Deployment, error: Disconnected) -> RigFault:
    """Return the fault for a request that got no whole answer. Raises instead if the deployment has failed."""
    launch = deployment.launch
    if deployment.server:
        _wait_for_server_exit(deployment)
    sync(deployment)
    if deployment.forward and not deployment.forward.is_open:
        _fail(deployment, Finding(Cause.HOST_LOST, f"{launch.server.host}: the forward to the server broke"))
    if launch.server.attached and not deployment.client.is_healthy():
        return launch.fault(Finding(Cause.SERVER_DIED, str(error), SERVER, key="attached-server-gone"))
    return launch.fault(Finding(Cause.REQUEST_FAILED, str(error), SERVER, key=error.key))


def _explain_refusal(deployment: Deployment, error: Refused) -> RigFault:
    """Return the fault for a request that the server refused. Raises instead if a process ran out of memory."""
    if error.status in (401, 403):
        return unfit(Cause.RIG_UNFIT, str(error), SERVER, fix="give the right key as `api_key`")
    if error.is_context_overflow:
        return RigFault.of(Cause.CONTEXT_OVERFLOW, str(error), SERVER)
    if error.status >= 500:
        for name, reading in deployment.readings.items():
            if lines := reading.lines_for(Cause.OUT_OF_MEMORY):
                size = diagnosis.size_of_an_end(deployment.server)
                _fail(deployment, Finding(Cause.OUT_OF_MEMORY, str(error), name, lines, key=error.key, size=size))
    return deployment.launch.fault(Finding(Cause.REQUEST_FAILED, str(error), SERVER, key=error.key))
