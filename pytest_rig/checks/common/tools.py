"""Runs one of llama.cpp's tools in the server's place: on its host and GPUs, over the workers, under the floor."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.processes import Process
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import Buffers
from pytest_rig.llama.reading import Reading
from pytest_rig.plan.commands import Command, environment
from pytest_rig.runtime import diagnosis, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.drift import drift


def run_tool(deployment: Deployment, program: Sequence[str], words: Sequence[str]) -> Log:
    """Runs a tool to its end with the arguments `words`, and returns its log. `program` lists the names it may have.

    Raises if the tool fails or stalls, or did not put the model where the launch says.
    """
    hosts, launch = deployment.hosts, deployment.launch
    name = program[0]
    binding = hosts.programs.binding(launch.server, program)
    argv = binding.argv(words)
    command = Command(SERVER, launch.server.host, argv, environment(launch.server, binding))
    deployment.commands.append(command.masked(hosts.secrets))

    process = hosts.programs.start(launch.server, command, _next_log_path(deployment.folder, name))
    assert process.log is not None
    try:
        _wait_for_exit(deployment, process, name)
    finally:
        process.stop()
    watch.sync(deployment)
    if process.exit_code:
        finding = diagnosis.diagnose(process, [], deployment.endpoints)
        assert finding is not None
        # The diagnosis takes the tool for the server, so its message starts with "server".
        raise launch.fault(dataclasses.replace(finding, message=f"{name} as the {finding.message}"))
    if findings := _placement_findings(deployment, process.log.reading):
        raise launch.fault(*findings)
    return process.log


def _next_log_path(folder: Path, name: str) -> Path:
    """NAME.log for a tool's first run in this folder, NAME-2.log for its second, and so on."""
    earlier_runs = len(list(folder.glob(f"{name}*.log")))
    if not earlier_runs:
        return folder / f"{name}.log"
    return folder / f"{name}-{earlier_runs + 1}.log"


def _wait_for_exit(deployment: Deployment, process: Process, name: str) -> None:
    """Waits until the tool has ended. Raises if it stalls, or if a worker or the floor fails meanwhile."""
    assert process.log is not None
    # A tool prints nothing while it fills a deep context, so it may be silent for as long as a boot.
    limit = deployment.launch.rig.timeouts.boot
    while not process.exited.wait(0.05):
        watch.check(deployment)
        watch.fail_if_out_of_time(deployment)
        if process.frozen:
            message = f"{name} is frozen"
        elif time.monotonic() - process.log.grew_at > limit:
            message = f"{name} wrote nothing for {limit:g} s, which is timeouts.boot"
        else:
            continue
        last_lines = tuple(process.log.reading.tail)[-3:]
        raise deployment.launch.fault(Finding(Cause.STALLED, message, SERVER, last_lines, key=f"{name}-stalled"))


def _placement_findings(deployment: Deployment, reading: Reading) -> list[Finding]:
    """Where the tool's log shows other settings than the launch's, or a worker without weights."""
    launch = deployment.launch
    flags = launch.server.flags.without(["-c", "-np"])  # a tool chooses its own
    as_run = dataclasses.replace(launch, server=dataclasses.replace(launch.server, flags=flags))
    findings = list(drift(as_run, deployment.readings | {SERVER: reading}, slots=1, slot_context=1))

    shows_each_worker = reading.placement and not reading.tensor_split_over
    if shows_each_worker and flags.value("-sm") != "none":
        for name, endpoint in deployment.endpoints.items():
            if not reading.placement.get(endpoint, Buffers()).model_mib:
                message = f"{name} ({endpoint}) holds no weights; see -ts and -ngl"
                findings.append(Finding(Cause.WORKER_UNUSED, message, name, key="holds-no-weights"))
    return findings


def untested_difference(program: str, one: Flags, other: Flags) -> Finding | None:
    """An inconclusive finding if two sides differ in flags that a tool could not be given; else None.

    `one` and `other` are the flags that were left out of each side's command.
    """
    differing = []
    for name in dict.fromkeys(flag.name for flag in (*one, *other)):
        if [flag.words for flag in one.all(name)] != [flag.words for flag in other.all(name)]:
            differing.append(name)
    if not differing:
        return None
    names = ", ".join(differing)
    message = f"the two sides differ in {names}, which {program} does not take"
    return Finding(None, message, key=f"{program}-lacks[{names}]")
