"""The launcher for a build that is a container image."""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
from collections.abc import Iterator, Sequence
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
_ENGINE_FAILED, _NO_SUCH_PROGRAM = 125, (126, 127)


class Image:
    """It is looked up once, so a tag that moves in mid-run changes nothing."""

    def __init__(self, rig: RigConfig, link: Link, processes: Processes, devices: Devices, plan: ProcessPlan) -> None:
        self._rig, self._link, self._processes, self._devices, self._plan = rig, link, processes, devices, plan
        engines = [expand(rig, "containers.engine", rig.containers.engine)] if rig.containers.engine else list(_ENGINES)
        try:
            self._facts = link.agent.image(engines, str(plan.image), rig.containers.pull)
        except RigFault as fault:
            message = f"{rig.where(plan.bin_key)}: {fault.finding.message}"
            raise unfit(fault.finding.cause or Cause.RIG_UNFIT, message, plan.name) from None
        self._programs: dict[tuple[str, ...], str | None] = {}

    def find(self, names: Sequence[str]) -> str | None:
        """An image may have no shell to look with, so each likely place is tried. A build's programs lie together."""
        if tuple(names) not in self._programs:
            known = [posixpath.dirname(each) for each in self._programs.values() if each]
            started = [word for word in self._facts["command"][:1] if "/" in word]
            own = [posixpath.dirname(posixpath.join(self._facts["workdir"], word)) for word in started]
            folders = dict.fromkeys(known or [*map(posixpath.normpath, own), "/app", "", self._facts["workdir"], "/"])
            places = (posixpath.join(folder, name) for folder in folders for name in names)
            self._programs[tuple(names)] = next(filter(self._runs, places), None)
        return self._programs[tuple(names)]

    def _runs(self, program: str) -> bool:
        plan = self._plan
        env = {name: value for name, value in plan.env.items() if not name.startswith("LLAMA_ARG_")}
        process = self.start(plan, Command(plan.name, plan.host, [program, "--help"], env | NO_GPU), None)
        said = self._processes.finish(process, 120).output.strip().rpartition("\n")[2]
        is_absent = process.exit_code in _NO_SUCH_PROGRAM and program in said and "shared librar" not in said
        if process.exit_code in (_ENGINE_FAILED, *_NO_SUCH_PROGRAM) and not is_absent and "shared librar" not in said:
            problem = f"{self._facts['engine']} cannot run {plan.image}: {said}"
            raise unfit(Cause.RIG_UNFIT, f"{self._rig.where(plan.bin_key)}: {problem}", plan.name)
        return not is_absent

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None) -> Process:
        """The image keeps its own PATH, HOME and working folder, so relative paths are made whole."""
        link, rig, scratch = self._link, self._rig, self._link.facts["scratch"]
        env = {name: text for name, text in command.env.items() if name in plan.env or name not in link.facts["env"]}
        flags = Flags(worker=True)
        with contextlib.suppress(ValueError):  # a test program's words need be no flags
            flags = flags if plan.flags.worker else Flags.parse(command.argv[1:]).with_variables(env)
        given = [path for _, path in paths.named(flags, (*paths.READ, *paths.WRITTEN, *paths.WRITTEN_IN))]
        argv = [command.argv[0], *(self._whole(word) if word in given else word for word in command.argv[1:])]
        mounts = dict(self._mounts(flags)) | dict.fromkeys(map(self._whole, plan.more_files), False)
        mounts |= {expand_path(rig, "containers.mounts", path, plan.host): False for path in rig.containers.mounts}
        mounts = {link.path(path): each for path, each in mounts.items() if not path.startswith(f"{scratch}/")}
        mounts = {path: each for path, each in mounts.items() if path not in {inner for _, inner in volumes(rig)}}
        spec: Json = {
            "image": self._facts,
            "gpus": self._devices.gpus_of(plan.config),
            "mounts": mounts | {scratch: True},
        }
        spec["args"] = [expand(rig, "containers.args", word) for word in rig.containers.args]
        inside = dataclasses.replace(command, argv=argv, env={"TMPDIR": scratch} | env)
        return self._processes.start(inside, log_path, spec)

    def _whole(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._rig.file.parent, self._link.path(path)))

    def _mounts(self, flags: Flags) -> Iterator[tuple[str, bool]]:
        """Each with whether it is written to."""
        yield from (
            (each, False) for _, path in paths.named(flags, paths.READ) for each in paths.shards(self._whole(path))
        )
        yield from ((self._whole(path), True) for _, path in paths.named(flags, paths.WRITTEN_IN))
        yield from ((posixpath.dirname(self._whole(path)), True) for _, path in paths.named(flags, paths.WRITTEN))

    def identify(self, process: Process, program: str) -> Identity:
        """Two images have other files at the same paths, so each path begins with its image's id."""
        link, facts, prefix = self._link, self._link.agent.describe(process.key), f"{self._facts['id'][:12]}:"
        loaded = [facts["exe"], *(path for path in facts["mapped"] if is_own_library(posixpath.basename(path)))]
        places = {prefix + path: facts["root"] + path for path in loaded}
        files = dict(zip(places, link.agent.digests(list(places.values())), strict=True))
        image = {"name": str(self._plan.image), "id": self._facts["id"], "digest": self._facts["digest"]}
        machine = link.facts["about"]["machine"]
        return Identity(process.name, link.host, machine, prefix + facts["exe"], files, facts["env"], image, places)

    def contents(self, program: str) -> object:
        return [self._facts["id"]]
