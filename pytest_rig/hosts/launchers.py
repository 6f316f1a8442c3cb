"""How a build's programs are found and started. Booting, watching and the checks know none of it."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pytest_rig.hosts.identity import Identity
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Process, Processes
from pytest_rig.llama.programs import is_own_library
from pytest_rig.plan.commands import Command
from pytest_rig.plan.launch import ProcessPlan


class Launcher(Protocol):
    """One build on one host: a folder of programs, or a container image."""

    def find(self, names: Sequence[str]) -> str | None:
        """Return the path of the first of these programs that the build has."""

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None) -> Process:
        """Start a command. Without a `log_path`, its output is kept in the process that is returned."""

    def identify(self, process: Process, program: str) -> Identity:
        """Hash the files that a running process has loaded, so that no wrapper or library path can hide a stale one."""

    def contents(self, program: str) -> object:
        """Return a value that is equal only for builds that are sure to run the same code. Nothing is run for it."""


@dataclasses.dataclass
class Native:
    """The `Launcher` for a build in a folder of the host."""

    link: Link
    processes: Processes
    folder: str

    def find(self, names: Sequence[str]) -> str | None:
        suffix = self.link.facts["conventions"]["program_suffix"]
        paths = [posixpath.join(self.folder, name + suffix) for name in names]
        for path, facts in zip(paths, self.link.agent.inspect(paths), strict=True):
            if facts and facts["executable"]:
                return path
        return None

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None) -> Process:
        return self.processes.start(command, log_path)

    def identify(self, process: Process, program: str) -> Identity:
        link = self.link
        facts = link.agent.describe(process.key)
        libraries = [path for path in facts["mapped"] if is_own_library(posixpath.basename(path))]
        library_links = link.agent.aliases(libraries, self.folder)
        paths = list(dict.fromkeys([facts["exe"], program, *library_links, *libraries]))
        files = dict(zip(paths, link.agent.digests(paths), strict=True))
        return Identity(process.name, link.host, link.facts["about"]["machine"], facts["exe"], files, facts["env"])

    def contents(self, program: str) -> object:
        """Return the digests of the program and of the libraries beside it.

        A script, or a program without libraries, may run code from anywhere. Then only the folder's path is returned.
        """
        libraries = [name for name in self.link.agent.listing(folder=self.folder) if is_own_library(name)]
        (facts,) = self.link.agent.inspect(paths=[program])
        magic = self.link.facts["conventions"]["program_magic"]
        is_binary = facts is not None and (facts["magic"] or "").startswith(magic)
        if not libraries or not is_binary:
            return self.folder
        library_paths = [posixpath.join(self.folder, name) for name in libraries]
        return self.link.agent.digests(paths=[program, *library_paths])
