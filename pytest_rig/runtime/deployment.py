"""What a boot has made of a launch. `boot` fills it in, `watch` looks after it, and `stop` ends it."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import Identity
from pytest_rig.hosts.log import Log
from pytest_rig.hosts.processes import Process
from pytest_rig.hosts.ssh import Forward
from pytest_rig.llama.client import Client
from pytest_rig.llama.reading import Reading
from pytest_rig.llama.reply import Reply
from pytest_rig.plan.commands import Command
from pytest_rig.plan.launch import Launch


@dataclass(eq=False, repr=False)
class Deployment:
    """One boot of a launch: its processes, ports and client, and what is known about them."""

    hosts: Hosts
    launch: Launch
    number: int = 0
    """Which boot of the run it is, from 1."""
    fresh: bool = False
    """Whether a test asked for a new boot, though a live one might have served."""
    seconds: float = 0.0
    """How long the boot took."""
    free_at_start: dict[str, int] = field(default_factory=dict)
    """Free bytes by device, before anything of it ran."""
    inputs: list[Json] = field(default_factory=list)
    """The model and the launch's other files, as they were at boot."""
    commands: list[Command] = field(default_factory=list)
    """With secrets masked."""
    processes: dict[str, Process] = field(default_factory=dict)
    identities: dict[str, Identity] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    endpoints: dict[str, str] = field(default_factory=dict)
    """Each worker's HOST:PORT, by name."""
    forward: Forward | None = None
    client: Client = field(default_factory=lambda: Client(""))
    build: str | None = None
    generates: bool = True
    """False for a model that only embeds or reranks."""
    slots: int = 0
    slot_context: int = 0
    depth: int = 0
    """The most tokens that a request has left in a slot."""
    first_reply: Reply = field(default_factory=Reply)
    """The reply to the request that proved the server ready. It went to the last slot."""
    notes: list[str] = field(default_factory=list)
    fault: RigFault | None = None
    stopped: bool = False
    diagnosing: threading.RLock = field(default_factory=threading.RLock)

    @property
    def folder(self) -> Path:
        """Where its logs go."""
        return self.hosts.folder / f"boot-{self.number:03}"

    @property
    def server(self) -> Process | None:
        """None if the server is attached, or not started yet."""
        return self.processes.get(SERVER)

    @property
    def workers(self) -> list[Process]:
        return [process for name, process in self.processes.items() if name != SERVER]

    @property
    def logs(self) -> dict[str, Log]:
        return {name: process.log for name, process in self.processes.items() if process.log is not None}

    @property
    def readings(self) -> dict[str, Reading]:
        """What each process's log has shown so far, by process name."""
        return {name: log.reading for name, log in self.logs.items()}

    def identity(self, name: str) -> Identity:
        """The files that a process has loaded; once it is stopped, those that it had when last asked."""
        if not self.stopped or name not in self.identities:
            plan = next(plan for plan in self.launch.owned if plan.name == name)
            program = next(command.argv[0] for command in self.commands if command.process == name)
            self.identities[name] = self.hosts.programs.identify(plan, self.processes[name], program)
        return self.identities[name]
