"""From what production runs and a fetched build to a plan; and from a plan and its run's record to a switch."""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath
import re
import time
import uuid
from pathlib import Path

from pytest_rig.config.layers import IMAGE_PREFIX
from pytest_rig.config.rig import BASELINE, CANDIDATE
from pytest_rig.core.outcomes import Cause, InputError, Release, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import file_identities
from pytest_rig.llama.programs import SERVER
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.listening import production_port
from pytest_rig.record.model import BootRecord, RunRecord
from pytest_rig.runtime import inputs
from pytest_rig.tools.upgrade.checking import require_tested_files, running_as
from pytest_rig.tools.upgrade.running import running_release
from pytest_rig.tools.upgrade.sides import below, link_is_the_program, production_launch, starts_from_link
from pytest_rig.tools.upgrade.switching import LinkState, link_states
from pytest_rig.tools.upgrade.trust import Build, Plan, Switch, host_key

_BUILD_NUMBER = re.compile(r"^version: (?:.*\(build )?(\d{4,})\b", re.M)
"""In the output of `--version`. A build that was made outside a whole git checkout has a number such as 0 or 1."""


class Production:
    """What production runs now, on a rig whose hosts are connected."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._rig = hosts.rig
        self.launch: Launch = production_launch(hosts.rig)
        self.states = link_states(hosts)
        for host, state in self.states.items():
            if state.target is None:
                problem = f"{state.path} on {hosts.links[host].name} is no symbolic link"
                raise InputError(f"{self._rig.where('upgrade.link')}: {problem}; make it one, or remove the key")
        server = self.launch.server
        if self.states and not starts_from_link(self._rig, server):
            problem = f"the server's programs are in {server.bin}, which is not reached through this link"
            raise InputError(f"{self._rig.where('upgrade.link')}: {problem}; write `bin` as production has it")
        self.folders = {process.name: self._folder_of(process) for process in self.launch.owned}
        """By process: its programs' folder with every link resolved, or image:NAME."""
        self.folder = self.folders[server.name]
        self._follow_the_running_server()
        self.name = self._name()

    def _folder_of(self, process: ProcessPlan) -> str:
        if process.image:
            return process.bin
        connection = self._hosts.links[process.host]
        state = self.states.get(process.host)
        if state and connection.path(f"{process.bin}/{SERVER[0]}") == state.path:
            return posixpath.dirname(str(state.target))
        return connection.agent.real_path(connection.path(process.bin))

    def _follow_the_running_server(self) -> None:
        """With no link, rigs.toml must be edited after each upgrade. If that was forgotten, the server knows better."""
        is_port_known = self._rig.production or production_port(self.launch.server)
        if self.states or not is_port_known or len(self._rig.hosts) > 1 or len(set(self.folders.values())) > 1:
            return
        program = self.stale_program()
        if program and not program.endswith(" (deleted)"):
            self.folder = posixpath.dirname(program)
            self.folders = dict.fromkeys(self.folders, self.folder)

    def _name(self) -> str:
        """The build's release if that can be told, or else its image or its folder."""
        server = self.launch.server
        state = self.states.get(server.host)
        if state and state.trusted and state.trusted.new.targets.get(host_key(server.host)) == state.target:
            return state.trusted.new.name
        if server.image:
            return server.bin
        programs = self._hosts.programs
        server = dataclasses.replace(server, bin=self.folder)
        number = _BUILD_NUMBER.search(programs.ask(server, programs.binding(server), ["--version"]).output)
        if number:
            return f"b{number[1]}"
        return running_release(self._rig, self.folder) or name_of_folder(self.folder)

    def stale_program(self) -> str | None:
        """The program that the running server was started from, if that is not of the build in `folder`."""
        server = dataclasses.replace(self.launch.server, bin=self.folder)
        connection = self._hosts.links[server.host]
        if server.image:
            return None
        path = connection.agent.real_path(self._hosts.programs.locate(server))
        (facts,) = connection.agent.inspect(paths=[path])
        if not facts or not (facts["magic"] or "").startswith(connection.facts["conventions"]["program_magic"]):
            return None  # a script, which may lead anywhere
        for program in running_as(self._hosts, server):
            if posixpath.dirname(program["exe"]) != posixpath.dirname(path):
                return str(program["exe"])
        return None

    def runs(self, folder: str) -> bool:
        """Whether every process runs the build in this folder already, or a copy of it."""
        return all(self._is_the_build_of(process, folder) for process in self.launch.owned)

    def _is_the_build_of(self, process: ProcessPlan, folder: str) -> bool:
        own = self.folders[process.name]
        if process.image or folder.startswith(IMAGE_PREFIX):
            return own == folder
        connection = self._hosts.links[process.host]
        other = connection.agent.real_path(connection.path(folder))
        name = posixpath.basename(self._hosts.programs.locate(process))
        return own == other or self._contents(process, own, name) == self._contents(process, other, name)

    def _contents(self, process: ProcessPlan, folder: str, name: str) -> object:
        """A value that is equal for folders whose program of this name runs the same code. None if it is missing."""
        launcher = self._hosts.programs.launcher(dataclasses.replace(process, bin=folder))
        program = launcher.find([name])
        return launcher.contents(program) if program else None

    def plan(self, new: Build, folder: str | None) -> Plan:
        """The plan for moving to the build in a folder, with where each host's link must lead. None keeps the build."""
        old = Build(name=self.name, targets={host_key(host): str(each.target) for host, each in self.states.items()})
        trusted = self.states[self._rig.server.host].trusted if self.states else None
        if trusted and trusted.new.targets == old.targets:
            old.key = trusted.new.key
        has_one_folder = len(set(self.folders.values())) == 1
        plan = Plan(
            rig=self._rig.name,
            old=old,
            new=new,
            old_folder=self.folder if has_one_folder else None,
            new_folder=folder,
            shape=self.launch.shape,
        )
        if folder is None or folder.startswith(IMAGE_PREFIX):
            return plan
        try:
            self._hosts.programs.locate(dataclasses.replace(self.launch.server, bin=folder))
        except RigFault:  # its message would blame rigs.toml
            raise InputError(f"{folder} holds no {SERVER[0]} that can be run; name the folder that does") from None
        if self.states:
            plan.by_hand = self._why_the_link_will_not_do(folder)
            if plan.by_hand is None:
                new.targets = {host_key(host): self._target_on(host, folder) for host in self.states}
                plan.needs_root = not all(state.can_be_moved for state in self.states.values())
            if plan.needs_root:
                plan.by_hand = "this user may not move the link"
        return plan

    def _why_the_link_will_not_do(self, folder: str) -> str | None:
        """What would be left on the old build, or be lost, if only the link were moved."""
        for process in self.launch.owned:
            connection = self._hosts.links[process.host]
            if connection.facts["conventions"]["program_suffix"]:
                return "a link is not moved on Windows"
            if not starts_from_link(self._rig, process):
                return f"{process.name} does not start from the link"
            name = posixpath.basename(self._hosts.programs.locate(process))
            if self._contents(process, folder, name) is None:
                return f"production starts {name}, which the new build does not have"
        link = self.states[self.launch.server.host].path
        for path in inputs.files_of(self._hosts, self.launch):
            if below(link, path) is not None:
                return f"the launch reads {path}, which lies behind the link"
        return None

    def _target_on(self, host: str | None, folder: str) -> str:
        connection = self._hosts.links[host]
        link = self.states[host].path
        folder = connection.path(folder)
        connection.agent.register_link(link, folder)
        process = next(process for process in self.launch.owned if process.host == host)
        programs = below(link, connection.path(process.bin))
        if programs is None:  # the link is the program
            return connection.agent.real_path(f"{folder}/{SERVER[0]}")
        return connection.agent.link_target_for(link, programs, folder)


def name_of_folder(folder: str) -> str:
    """The last part of a path that tells builds apart: /opt/llama-new/build/bin is llama-new."""
    telling = re.sub(r"(/build)?(/bin)?/?$", "", folder)
    return posixpath.basename(telling) or folder


def switch_of(hosts: Hosts, plan: Plan, record: RunRecord, folder: Path) -> Switch:
    """The switch that a run's verdict allows. Raises RigFault if the verdict is no longer about this production."""
    facts = record.rigs[plan.rig]
    assert facts.release is Release.DEPLOY
    launch = production_launch(hosts.rig)
    states = link_states(hosts)
    boots = [*facts.launches, *(boot for test in record.tests_of(plan.rig) for boot in test.rested_on)]
    boots = [boot for boot in boots if boot.files and not boot.rehearsal]
    old = _as_tested(plan.old, [boot for boot in boots if boot.variant == BASELINE], states, folder)
    new = _as_tested(plan.new, [boot for boot in boots if boot.variant == CANDIDATE], states, folder)

    if {host_key(host): state.target for host, state in states.items()} != old.targets:
        raise _outdated(f"the link no longer leads to {old.name}, which {new.name} was compared with")
    if launch.shape != plan.shape or facts.differences:
        raise _outdated("the launch in rigs.toml is not the one that was tested")
    _require_tested_inputs(hosts, launch, boots)
    require_tested_files(hosts, launch, old)
    for process in launch.owned:
        _require_target_as_tested(hosts, process, states[process.host], old, new)
    return Switch(id=uuid.uuid4().hex, at=time.time(), old=old, new=new)


def _outdated(problem: str) -> RigFault:
    return RigFault.of(Cause.WRONG_BUILD, problem)


def _as_tested(build: Build, boots: list[BootRecord], states: dict[str | None, LinkState], folder: Path) -> Build:
    """The build, with what its boots loaded. Paths through the link are left out, as they will lead elsewhere."""
    files: dict[str, dict[str, str]] = {}
    for boot in boots:
        for name, process in boot.files.items():
            state = states.get(process["host"])
            if name not in files and state:
                digests = process["sha256"].items()
                files[name] = {path: digest for path, digest in digests if digest and below(state.path, path) is None}
    tested = {
        "files": files,
        "build_info": next((boot.build for boot in boots if boot.build), None),
        "boot_seconds": max((boot.seconds for boot in boots), default=0.0),
        "run": str(folder),
    }
    return build.model_copy(update=tested)


def _require_tested_inputs(hosts: Hosts, launch: Launch, boots: list[BootRecord]) -> None:
    """Raise RigFault if the model, or another file that the launch reads, has changed since the test."""
    tested = {each["path"]: each for boot in boots for each in (boot.model, *boot.inputs) if "path" in each}
    for now in file_identities(hosts.links[launch.server.host], list(inputs.files_of(hosts, launch))):
        with contextlib.suppress(KeyError):
            if tested[now["path"]]["sampled_sha256"] != now["sampled_sha256"]:
                raise _outdated(f"{now['path']} has changed since the test")


def _require_target_as_tested(hosts: Hosts, process: ProcessPlan, state: LinkState, old: Build, new: Build) -> None:
    """Raise RigFault unless the program that the moved link leads to is the very one that ran in the test."""
    connection = hosts.links[process.host]
    key = host_key(process.host)
    through_link = hosts.programs.locate(process)
    program = connection.agent.real_path(new.targets[key] + through_link.removeprefix(state.path))
    tested = {connection.agent.real_path(path) for path in new.files.get(process.name, {})}
    if program not in tested:
        raise _outdated(f"{program} is not what {process.name} ran in the test")
    if link_is_the_program(state.path, process) or below(old.targets[key], new.targets[key]) is not None:
        return
    for path in tested:
        if below(old.targets[key], path) is not None and below(old.targets[key], program) is None:
            problem = f"{new.name} was tested with {path} of the old build"
            raise RigFault.of(Cause.WRONG_BUILD, f"{problem}; see what leads there in the rig's `env`")


def rollback_of(hosts: Hosts) -> Switch:
    """The switch back to the last build. Raises InputError if there is none."""
    rig = hosts.rig
    states = link_states(hosts)
    if not states:
        problem = f"{rig.where('upgrade.link')} is not set, so pytest-rig has never switched this rig"
        advice = "start production from the old build or image yourself; `pytest-rig history --upgrades` names it"
        raise InputError(f"{problem}; {advice}")
    state = states[rig.server.host]
    last = state.trusted
    if last is None or any(each.target is None for each in states.values()):
        raise InputError(f"there is nothing to roll back: pytest-rig has not moved {state.path}")
    targets = {host_key(host): str(each.target) for host, each in states.items()}
    if targets.keys() != last.new.targets.keys():
        raise InputError(f"the rig has other hosts than at its last switch, so {last.old.name} is not known on all")
    if targets != last.new.targets:  # moved by hand since, so the last build is the one that we put there
        leaving = Build(name=name_of_folder(str(state.target)), targets=targets)
        return Switch(id=uuid.uuid4().hex, at=time.time(), old=leaving, new=last.new, is_rollback=True)
    if last.is_rollback:
        raise InputError(f"production was rolled back to {last.new.name} already, and no earlier build is known")
    return Switch(id=uuid.uuid4().hex, at=time.time(), old=last.new, new=last.old, is_rollback=True)
