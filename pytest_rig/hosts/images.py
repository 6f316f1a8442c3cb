"""The launcher for a build that is a container image.

A container runs as our own user, whatever the image says. So the agent finds, measures and kills its process itself,
and the floor never waits for an engine. It has the host's network, so it listens on loopback as a native process does.
The image's entry point is not run. The launch's files are mounted read-only at the paths that they have on the host.

The file of `--mcp-servers-config` is not among them, and needs `containers.mounts`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.agent.wire import KERNEL_CACHES, Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts import engines
from pytest_rig.hosts.devices import Devices
from pytest_rig.hosts.identity import Identity
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Process, Processes
from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.programs import is_own_library
from pytest_rig.plan.commands import LOOPBACK, NO_GPU, Command
from pytest_rig.plan.launch import ProcessPlan
from pytest_rig.plan.router import volumes

_ENGINES = ("podman", "docker")
_HOST_NETWORK = (
    "rootless Docker shares the host's network from 29.5 on, unless DOCKERD_ROOTLESS_ROOTLESSKIT_DETACH_NETNS is "
    "false: upgrade it, or use podman or a Docker that runs as root"
)


class Image:
    """Runs the programs of one image on one host. It is looked up once, so a tag that moves later changes nothing."""

    def __init__(self, rig: RigConfig, link: Link, processes: Processes, devices: Devices, plan: ProcessPlan) -> None:
        self._rig = rig
        self._link = link
        self._processes = processes
        self._devices = devices
        self._plan = plan
        choices = list(_ENGINES)
        if rig.containers.engine:
            choices = [expand(rig, "containers.engine", rig.containers.engine)]
        try:
            self._facts = link.agent.image(choices, str(plan.image), rig.containers.pull)
        except RigFault as fault:
            message = f"{rig.where(plan.bin_key)}: {fault.finding.message}"
            raise unfit(fault.finding.cause or Cause.RIG_UNFIT, message, plan.name) from None
        self._programs: dict[tuple[str, ...], str | None] = {}
        self._inspected: set[str] = set()
        """The programs, cards and files that a container has been seen to get."""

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
        try:
            self._processes.finish(process, 120)
        except RigFault as fault:
            if not process.engine_error:
                raise
            if engines.says_program_is_missing(process.engine_error, program):
                return False
            raise self._unfit(plan, fault.finding.message) from None
        return True  # if it cannot load a library, that is reported later, with its fix

    def _unfit(self, plan: ProcessPlan, problem: str, fix: str | None = None) -> RigFault:
        return unfit(Cause.RIG_UNFIT, f"{self._rig.where(plan.bin_key)}: {problem}", plan.name, fix=fix)

    def inspect_container(self, plan: ProcessPlan, command: Command, files: Sequence[str]) -> str:
        """Start a container with a process's cards and these files, and look at it from the host, without a model.

        `command` is the process's program with no flags. Raises RigFault unless the container's process can be found,
        and has the host's network and our files. Returns a line for `pytest-rig check`.
        """
        engine: str = self._facts["engine"]
        cards = [gpu["uuid"] for gpu in self._devices.shown_to(plan.config)]
        needs = {command.argv[0], *cards, *files, *plan.more_files}
        if needs <= self._inspected:
            return engine
        fifo = None
        if plan.flags.worker:
            words = ["-H", LOOPBACK, "-p", str(self._link.agent.free_port(address=LOOPBACK, port=0))]
        else:
            # An image may have no shell and no `sleep`. A server waits for good if its grammar is an unwritten pipe.
            fifo = f"{self._link.facts['scratch']}/wait-{uuid.uuid4().hex}"
            words = ["--grammar-file", fifo, "--help"]
        waiting = dataclasses.replace(command, argv=[*command.argv, *words])
        with_files = dataclasses.replace(plan, more_files=(*plan.more_files, *files))
        process = self.start(with_files, waiting, None, fifo=fifo)
        try:
            inside = self._link.agent.describe(process.key)
        except RigFault as fault:
            process.catch_up()
            raise self._why_not_inspected(plan, process, fifo, fault) from None
        finally:
            process.stop()

        if not inside["has_our_network"]:
            raise self._unfit(plan, f"{engine} does not give a container this host's network", _HOST_NETWORK)
        if inside["unshared"]:
            raise self._unshared(plan, inside["unshared"][0])
        self._inspected |= needs
        return engine

    def _why_not_inspected(self, plan: ProcessPlan, process: Process, fifo: str | None, fault: RigFault) -> RigFault:
        """Return the fault for a container that did not start, ended at once or could not be found."""
        if engine_fault := process.engine_fault:
            return self._unfit(plan, engine_fault.finding.message)
        if not process.exited.is_set():
            return self._unfit(plan, f"{self._facts['engine']}: {fault.finding.message}")
        if fifo and fifo in process.output:
            return self._unshared(plan, self._link.facts["scratch"])
        problem = f"{self._rig.where(plan.bin_key)}: {process.program} {process.ending} before it was given a model"
        return unfit(Cause.WRONG_BUILD, problem, plan.name, process.output.splitlines()[-3:])

    def _unshared(self, plan: ProcessPlan, path: str) -> RigFault:
        problem = f"{self._facts['engine']} does not show a container this host's {path}"
        return self._unfit(plan, problem, engines.SHARE_FILES)

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None, *, fifo: str | None = None) -> Process:
        """Start a command in a new container, with its cards and the files that it names. A `fifo` is made first.

        The image keeps its own PATH, HOME and working folder, so relative paths are made absolute.
        """
        host_env = self._link.facts["env"]
        env = {name: value for name, value in command.env.items() if name in plan.env or name not in host_env}
        program, *arguments = command.argv
        flags = Flags(worker=True)
        if not plan.flags.worker:
            with contextlib.suppress(ValueError):  # a test program's arguments need not be flags
                flags = Flags.parse(command.arguments).with_variables(env)
        named_paths = {path for _, path in paths.named(flags, (*paths.READ, *paths.WRITTEN, *paths.WRITTEN_IN))}
        arguments = [self._with_absolute_paths(word, named_paths) for word in arguments]
        for name, value in env.items():
            if name.startswith("LLAMA_ARG_"):
                env[name] = self._with_absolute_paths(value, named_paths)
        for name in KERNEL_CACHES:
            if name in env and not self._is_in_a_volume(env[name]):
                del env[name]  # it would not outlast the container, so the agent gives one that does
        spec: Json = {
            "image": self._facts,
            "gpus": self._devices.shown_to(plan.config),
            "mounts": self._mounts(plan, flags),
            "args": [expand(self._rig, "containers.args", word) for word in self._rig.containers.args],
            "fifo": fifo,
        }
        env = {"TMPDIR": self._link.facts["scratch"], **env}
        inside = dataclasses.replace(command, argv=[program, *arguments], env=env)
        return self._processes.start(inside, log_path, spec)

    def _is_in_a_volume(self, path: str) -> bool:
        """Tell whether a path of the container lies in a volume that `containers.args` mounts."""
        return any(f"{path}/".startswith(f"{target}/") for _, target in volumes(self._rig))

    def _with_absolute_paths(self, value: str, named_paths: set[str]) -> str:
        """Return a flag's value with these paths made absolute. It may be a list, such as a.gguf:0.5,b.gguf."""
        if value in named_paths:
            return self._absolute(value)
        items = []
        for item in value.split(","):
            path = re.sub(r":-?[\d.]+$", "", item)
            items.append(self._absolute(path) + item[len(path) :] if path in named_paths else item)
        return ",".join(items)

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
