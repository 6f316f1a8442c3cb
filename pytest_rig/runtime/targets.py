"""Finds out which build a wrapper script or an image's tag leads to at this moment, without booting it.

The files that a boot loaded can be hashed again later. That is not enough behind a wrapper: when the link that it
follows is moved, the wrapper and the old build's files all stay as they were.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass

from pytest_rig.hosts import Hosts
from pytest_rig.hosts.images import Image
from pytest_rig.llama import programs
from pytest_rig.plan.launch import ProcessPlan
from pytest_rig.runtime.inputs import path_of

# With LD_DEBUG=files, glibc's loader names each library that it starts and each program that it enters.
_LIBRARY_STARTED = re.compile(r"^ *\d+:\tcalling init: (.+)$", re.M)
_PROGRAM_ENTERED = re.compile(r"^ *\d+:\ttransferring control: (.+)$", re.M)


@dataclass(frozen=True)
class Target:
    """The build that a process would run if it were started now. Two targets are equal if it is the same build."""

    digests: frozenset[str]
    """The image's id, or the SHA-256 of the program and of the llama.cpp files that it leads to."""
    commit: str | None = None
    is_certain: bool = True
    """False for a script that hides which files it runs, so that only `commit` tells its builds apart."""


def first_target(hosts: Hosts, process: ProcessPlan) -> Target | None:
    """Return the target that this run's boots of a process begin with.

    Returns None where there is nothing to find out: the program is missing, or it lies beside its own libraries, so
    that hashing the files of a boot again shows every change.
    """
    if not hosts.programs.has(process):
        return None
    launcher = hosts.programs.launcher(process)
    program = hosts.programs.locate(process)
    if isinstance(launcher, Image):
        return Target(frozenset([str(launcher.contents(program))]))

    link = hosts.links[process.host]
    has_libraries = any(map(programs.is_own_library, link.agent.listing(folder=posixpath.dirname(program))))
    has_library_path = link.facts["conventions"]["library_path"] in process.env
    if has_libraries and not has_library_path and not _is_script(hosts, process, program):
        return None
    return _trace(hosts, process)


def current_target(hosts: Hosts, process: ProcessPlan) -> Target:
    """Return the target of a process anew. Raises a RigFault if its program or its image is gone."""
    if not process.image:
        return _trace(hosts, process)
    # The run's own launcher keeps the image that the tag named at first, so a new one must look the tag up.
    without_pull = hosts.rig.containers.model_copy(update={"pull": False})
    rig = hosts.rig.model_copy(update={"containers": without_pull})
    image = Image(rig, hosts.links[process.host], hosts.processes, hosts.devices, process)
    return Target(frozenset([str(image.contents(hosts.programs.locate(process)))]))


def _is_script(hosts: Hosts, process: ProcessPlan, program: str) -> bool:
    link = hosts.links[process.host]
    (facts,) = link.agent.inspect(paths=[program])
    magic = facts["magic"] if facts else None
    return not (magic or "").startswith(link.facts["conventions"]["program_magic"])


def _trace(hosts: Hosts, process: ProcessPlan) -> Target:
    """Run a program just for its version or its help, and hash the files that the system's loader says it ran."""
    binding = hosts.programs.binding(process)
    question = "--help" if process.flags.worker else "--version"  # a worker has no --version
    output = hosts.programs.ask(process, binding, [question], LD_DEBUG="files").output

    libraries = [path for path in _LIBRARY_STARTED.findall(output) if programs.is_own_library(posixpath.basename(path))]
    last_program = _PROGRAM_ENTERED.findall(output)[-1:]  # those before it are the script's shell and its tools
    paths = [path_of(hosts, process.host, path) for path in (*libraries, *last_program)]
    own_digest, *digests = hosts.links[process.host].agent.digests(paths=[binding.program, *paths])

    found = {digest for digest in (own_digest, *digests) if digest}
    names = {posixpath.basename(path) for path, digest in zip(paths, digests, strict=True) if digest}
    own_programs = (*programs.SERVER, *programs.WORKER, *programs.UNIFIED)
    saw_the_build = any(programs.is_own_library(name) or name in own_programs for name in names)
    is_certain = saw_the_build or not _is_script(hosts, process, binding.program)
    return Target(frozenset(found), programs.commit_in(output), is_certain)
