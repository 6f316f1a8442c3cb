"""Runs one of llama.cpp's tools in the server's place: on its host and GPUs, over the workers, under the floor."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.processes import Process
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.placement import Buffers
from pytest_rig.llama.reading import Reading
from pytest_rig.plan.commands import Command, at_home, environment
from pytest_rig.runtime import diagnosis, watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.drift import drift


def run_tool(deployment: Deployment, program: Sequence[str], words: Sequence[str]) -> Log:
    """Raises unless the tool ended well, and had the model where the launch says."""
    hosts, launch = deployment.hosts, deployment.launch
    binding = hosts.programs.binding(launch.server, program)
    argv = [binding.program, *(at_home(word, binding.home) for word in words)]
    command = Command(SERVER, launch.server.host, argv, environment(launch.server, binding))
    deployment.commands.append(command.masked(hosts.secrets))

    earlier = len(list(deployment.folder.glob(f"{program[0]}*.log")))
    process = hosts.programs.start(
        launch.server, command, deployment.folder / f"{program[0]}{f'-{earlier + 1}' * bool(earlier)}.log"
    )
    assert process.log is not None
    try:
        _wait(deployment, process, program[0])
    finally:
        process.stop()
    watch.sync(deployment)
    if process.exit_code:
        finding = diagnosis.diagnose(process, [], deployment.endpoints)
        assert finding is not None
        raise launch.fault(dataclasses.replace(finding, message=f"{program[0]} as the {finding.message}"))
    if findings := list(_misplacement(deployment, process.log.reading)):
        raise launch.fault(*findings)
    return process.log


def _wait(deployment: Deployment, process: Process, name: str) -> None:
    """A tool says nothing while it fills a deep context, so it gets as long a silence as a boot."""
    assert process.log is not None
    limit = deployment.launch.rig.timeouts.boot
    while not process.exited.wait(0.05):
        watch.check(deployment)
        if process.frozen or time.monotonic() - process.log.grew_at > limit:
            why = "is frozen" if process.frozen else f"wrote nothing for {limit:g} s, which is timeouts.boot"
            lines = tuple(process.log.reading.tail)[-3:]
            raise deployment.launch.fault(Finding(Cause.STALLED, f"{name} {why}", SERVER, lines))


def _misplacement(deployment: Deployment, reading: Reading) -> Iterator[Finding]:
    launch = deployment.launch
    flags = launch.server.flags.without(["-c", "-np"])  # a tool chooses its own
    as_run = dataclasses.replace(launch, server=dataclasses.replace(launch.server, flags=flags))
    yield from drift(as_run, deployment.readings | {SERVER: reading}, slots=1, slot_context=1)
    if reading.placement and not reading.tensor_split_over and flags.value("-sm") != "none":
        for name, endpoint in deployment.endpoints.items():
            if not reading.placement.get(endpoint, Buffers()).model_mib:
                yield Finding(Cause.WORKER_UNUSED, f"{name} ({endpoint}) holds no weights; see -ts and -ngl", name)


def untested_difference(program: str, one: Flags, other: Flags) -> Finding | None:
    """Given the flags that a tool left out of each side: a comparison without them would be of something else."""
    names = dict.fromkeys(flag.name for flag in (*one, *other))
    differing = [name for name in names if [f.words for f in one.all(name)] != [f.words for f in other.all(name)]]
    if not differing:
        return None
    return Finding(None, f"the two sides differ in {', '.join(differing)}, which {program} does not take")
