"""The launcher for a build that is a container image."""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts.devices import Devices
from pytest_rig.hosts.identity import Identity
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Process, Processes
from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.programs import is_own_library
from pytest_rig.plan.commands import NO_GPU, Command
from pytest_rig.plan.launch import ProcessPlan
from pytest_rig.plan.router import volumes

_ENGINES = ("podman", "docker")
# Exit statuses of `podman run` and `docker run`.
_ENGINE_FAILED = 125
_PROGRAM_DID_NOT_START = (126, 127)


class Image:
    """Runs the programs of one image on one host. It is looked up once, so a tag that moves later changes nothing."""

    def __init__(self, rig: RigConfig, link: Link, processes: Processes, devices: Devices, plan: ProcessPlan) -> None:
        self._rig = rig
        self._link = link
        self._processes = processes
        self._devices = devices
        self._plan = plan
        engines = list(_ENGINES)
        if rig.containers.engine:
            engines = [expand(rig, "containers.engine", rig.containers.engine)]
        try:
            self._facts = link.agent.image(engines, str(plan.image), rig.containers.pull)
        except RigFault as fault:
            message = f"{rig.where(plan.bin_key)}: {fault.finding.message}"
            raise unfit(fault.finding.cause or Cause.RIG_UNFIT, message, plan.name) from None
        self._programs: dict[tuple[str, ...], str | None] = {}

    def find(self, names: Sequence[str]) -> str | None:
        """Return the path in the image of the first of these programs that it has."""
        key = tuple(names)
        if key not in self._programs:
            self._programs[key] = self._search(names)
        return self._programs[key]

    def _search(self, names: Sequence[str]) -> str | None:
        """Try to run each name in each likely folder, since an image may have no shell to look with."""
        for folder in dict.fromkeys(self._likely_folders()):
            for name in names:
                program = posixpath.join(folder, name)
                if self._has_program(program):
                    return program
        return None

    def _likely_folders(self) -> list[str]:
        """Return the folders to search, best first. "" stands for the image's PATH."""
        found_before = [posixpath.dirname(program) for program in self._programs.values() if program]
        if found_before:
            return found_before  # a build's programs lie together
        workdir = self._facts["workdir"]
        folders = ["/app", "", workdir, "/"]
        command = self._facts["command"]
        if command and "/" in command[0]:
            entrypoint = posixpath.join(workdir, command[0])
            folders.insert(0, posixpath.normpath(posixpath.dirname(entrypoint)))
        return folders

    def _has_program(self, program: str) -> bool:
        """Run a program with --help, and tell whether it exists. Raises RigFault if the engine itself fails."""
        plan = self._plan
        # These variables are flags. One of them could have us mount production's log, and the program empty it.
        env = {name: value for name, value in plan.env.items() if not name.startswith("LLAMA_ARG_")}
        process = self.start(plan, Command(plan.name, plan.host, [program, "--help"], env | NO_GPU), None)
        last_line = self._processes.finish(process, 120).output.strip().rpartition("\n")[2]
        if "shared librar" in last_line:
            return True  # the missing library is reported later, with its fix
        if process.exit_code in _PROGRAM_DID_NOT_START and program in last_line:
            return False
        if process.exit_code in (_ENGINE_FAILED, *_PROGRAM_DID_NOT_START):
            problem = f"{self._facts['engine']} cannot run {plan.image}: {last_line}"
            raise unfit(Cause.RIG_UNFIT, f"{self._rig.where(plan.bin_key)}: {problem}", plan.name)
        return True

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None) -> Process:
        """Start a command in a new container, with its cards and the files that it names.

        The image keeps its own PATH, HOME and working folder, so relative paths are made absolute.
        """
        host_env = self._link.facts["env"]
        env = {name: value for name, value in command.env.items() if name in plan.env or name not in host_env}
        flags = Flags(worker=True)
        if not plan.flags.worker:
            with contextlib.suppress(ValueError):  # a test program's arguments need not be flags
                flags = Flags.parse(command.argv[1:]).with_variables(env)
        named_paths = [path for _, path in paths.named(flags, (*paths.READ, *paths.WRITTEN, *paths.WRITTEN_IN))]
        arguments = [self._absolute(word) if word in named_paths else word for word in command.argv[1:]]
        spec: Json = {
            "image": self._facts,
            "gpus": self._devices.gpus_of(plan.config),
            "mounts": self._mounts(plan, flags),
            "args": [expand(self._rig, "containers.args", word) for word in self._rig.containers.args],
        }
        env = {"TMPDIR": self._link.facts["scratch"], **env}
        inside = dataclasses.replace(command, argv=[command.argv[0], *arguments], env=env)
        return self._processes.start(inside, log_path, spec)

    def _absolute(self, path: str) -> str:
        """Return a path on the host as an absolute one. A relative one starts from the folder of rigs.toml."""
        return posixpath.normpath(posixpath.join(self._rig.file.parent, self._link.path(path)))

    def _mounts(self, plan: ProcessPlan, flags: Flags) -> dict[str, bool]:
        """Return each path of the host that a container needs, with whether it may write there."""
        wanted = {}
        for _, path in paths.named(flags, paths.READ):
            for shard in paths.shards(self._absolute(path)):
                wanted[shard] = False
        for _, folder in paths.named(flags, paths.WRITTEN_IN):
            wanted[self._absolute(folder)] = True
        for _, path in paths.named(flags, paths.WRITTEN):
            wanted[posixpath.dirname(self._absolute(path))] = True
        for path in plan.more_files:
            wanted[self._absolute(path)] = False
        for path in self._rig.containers.mounts:
            wanted[self._link.path(expand_path(self._rig, "containers.mounts", path, plan.host))] = False

        scratch = self._link.facts["scratch"]
        mounted_by_user = {target for _, target in volumes(self._rig)}
        mounts = {}
        for path, is_writable in wanted.items():
            if not path.startswith(f"{scratch}/") and path not in mounted_by_user:
                mounts[path] = is_writable
        mounts[scratch] = True
        return mounts

    def identify(self, process: Process, program: str) -> Identity:
        """Hash the program and the llama.cpp libraries that a running container has loaded.

        Two images have different files at the same paths, so each path is given with its image's id in front.
        """
        link = self._link
        running = link.agent.describe(process.key)
        prefix = f"{self._facts['id'][:12]}:"
        libraries = [path for path in running["mapped"] if is_own_library(posixpath.basename(path))]
        on_host = {prefix + path: running["root"] + path for path in (running["exe"], *libraries)}
        files = dict(zip(on_host, link.agent.digests(list(on_host.values())), strict=True))
        image = {"name": str(self._plan.image), "id": self._facts["id"], "digest": self._facts["digest"]}
        machine = link.facts["about"]["machine"]
        executable = prefix + running["exe"]
        return Identity(process.name, link.host, machine, executable, files, running["env"], image, on_host)

    def contents(self, program: str) -> object:
        """Return the image's id, which stands for all its files."""
        return [self._facts["id"]]
