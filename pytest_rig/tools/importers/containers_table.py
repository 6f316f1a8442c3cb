"""The `containers` table of a rig, which holds one set of options for all of the rig's containers."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.tools.importers.containers import LIMIT_OPTIONS
from pytest_rig.tools.importers.process import Keys, Process
from pytest_rig.tools.importers.statement import Container
from pytest_rig.tools.importers.words import open_variable


def containers_table(server: Process, workers: Sequence[Process], has_preset: bool) -> Keys:
    """Return the table's keys. `has_preset` says whether the server is a router with a preset file."""
    containers = {}
    for process in (server, *workers):
        if process.program.image and process.program.container:
            containers[process] = process.program.container

    args = _shared_options(server, list(containers.values()))
    mounts = []
    for process, container in containers.items():
        mounts += process.extra_mounts
        for inner, outer in container.mounts.items():
            is_used = inner in process.used_mounts
            if inner == outer:
                # A run mounts what the flags name by itself. It cannot know of libraries, or of a preset's paths.
                if has_preset or not is_used:
                    mounts.append(outer)
            elif has_preset and process is server:
                server.note("the preset has the container's paths, so its mounts are kept in `containers.args`")
                args.append(f"--volume={_without_tilde(outer)}:{inner}:ro")
            elif not is_used:
                process.note(f"no argument names the mount at {inner}; left out")

    engines = {container.engine for container in containers.values() if container.engine}
    if len(engines) > 1:
        server.note("the containers are run by different engines, and a rig has one; `engine` is left open")
    engine = engines.pop() if len(engines) == 1 else None
    return {"engine": engine, "args": args, "mounts": list(dict.fromkeys(mounts))}


def _shared_options(server: Process, containers: list[Container]) -> list[str]:
    """Return the containers' options as arguments. Where they differ, that is noted on the server's line."""
    first_values: dict[str, list[str]] = {}
    for container in containers:
        for option, values in container.options.items():
            first_values.setdefault(option, values)

    args = []
    for option, values in first_values.items():
        if any(container.options.get(option) != values for container in containers):
            problem = f"the containers differ in {option}, and a rig has one set of options"
            if option in LIMIT_OPTIONS:  # one container's limit could starve another
                server.note(f"{problem}; left out")
                continue
            server.note(f"{problem}; all of them get the first one's")
        args += [f"{option}={value}" for value in values]
    return args


def _without_tilde(path: str) -> str:
    """Return the path with ${HOME} for a leading ~, which nothing would expand in the middle of an argument."""
    return open_variable("HOME") + path[1:] if path.startswith("~") else path
