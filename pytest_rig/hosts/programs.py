"""The programs of a build on its host: where they are, what they can do, and running them."""

from __future__ import annotations

import contextlib
import ipaddress
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, unfit
from pytest_rig.hosts.devices import Devices, visibility
from pytest_rig.hosts.identity import Identity
from pytest_rig.hosts.images import Image
from pytest_rig.hosts.launchers import Launcher, Native
from pytest_rig.hosts.link import Link
from pytest_rig.hosts.processes import Process, Processes
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.programs import SERVER, WORKER
from pytest_rig.plan.commands import LOOPBACK, NO_GPU, Binding, Command, environment, wanted_address
from pytest_rig.plan.launch import ProcessPlan


class Programs:
    """`names` are those of a tool in a process's build. Without them, the process's own program is meant."""

    def __init__(
        self, rig: RigConfig, links: Mapping[str | None, Link], devices: Devices, processes: Processes
    ) -> None:
        self._rig, self._links, self._devices, self._processes = rig, links, devices, processes
        self._abilities: dict[tuple[str | None, str, str], Abilities] = {}
        self._images: dict[tuple[Link, str], Image] = {}
        self._symbols: dict[str, list[str]] = {}
        self._looking = threading.Lock()

    def launcher(self, plan: ProcessPlan) -> Launcher:
        link = self._links[plan.host]
        if not plan.image:
            return Native(link, self._processes, link.path(plan.bin))
        with self._looking:
            if (key := (link, plan.image)) not in self._images:
                self._images[key] = Image(self._rig, link, self._processes, self._devices, plan)
        return self._images[key]

    def identify(self, plan: ProcessPlan, process: Process, program: str) -> Identity:
        identity = self.launcher(plan).identify(process, program)
        if identity.places:  # a container's files go with it
            self.symbols(identity)
        return identity

    def symbols(self, identity: Identity) -> set[str]:
        """Those of the rig's `build.symbols` that the files define."""
        agent, names = self._links[identity.host].agent, list(self._rig.build.symbols)
        for path, digest in identity.files.items():
            if names and digest and digest not in self._symbols:
                self._symbols[digest] = agent.symbols([identity.places.get(path, path)], names)
        return {name for digest in identity.files.values() for name in self._symbols.get(digest or "", ())}

    def locate(self, plan: ProcessPlan, names: Sequence[str] | None = None) -> str:
        names = names or (WORKER if plan.flags.worker else SERVER)
        if program := self.launcher(plan).find(names):
            return program
        problem = f"no executable {names[0]} in {plan.bin}" + (f" on {plan.host}" if plan.host else "")
        fix = "build it (-DGGML_RPC=ON for workers), or name the folder that holds it"
        raise unfit(Cause.WRONG_BUILD, f"{self._rig.where(plan.bin_key)}: {problem}", plan.name, fix=fix)

    def binding(self, plan: ProcessPlan, names: Sequence[str] | None = None, port: int = 0) -> Binding:
        program, facts = self.locate(plan, names), self._links[plan.host].facts
        gpus = self._devices.gpus_of(plan.config)
        gpu_env = visibility(gpus) if plan.config.gpu else {} if plan.config.memory else NO_GPU
        address = wanted_address(plan) or self._default_address(plan)
        abilities = self._abilities.get((plan.host, plan.bin, program))
        places = facts["scratch"], gpu_env, facts["env"], facts["home"]
        return Binding(program, address, str(port), *places, abilities, facts["conventions"]["config_home"])

    def _default_address(self, plan: ProcessPlan) -> str:
        """A worker away from its server listens where ssh found its host, unless that address is public."""
        rig = self._rig
        if plan.host == rig.server.host:
            return LOOPBACK
        ends = self._links[plan.host or rig.server.host].facts["ssh_connection"]
        with contextlib.suppress(ValueError, IndexError):
            address = ipaddress.IPv4Address(ends[2 if plan.host else 0])
            if not address.is_global:
                return str(address)
        problem = f"{rig.where(f'{rig.key_of(plan.config)}.address')} is missing"
        raise unfit(Cause.RIG_UNFIT, problem, fix="give the address at which the server finds this worker")

    def abilities(self, plan: ProcessPlan, names: Sequence[str] | None = None) -> Abilities:
        binding = self.binding(plan, names)
        if binding.abilities is None:
            asked = self.ask(plan, binding, ["--help"])
            if "--help" not in asked.output:
                problem = f"{self._rig.where(plan.bin_key)}: {binding.program} does not run: --help {asked.ending}"
                variable = self._links[plan.host].facts["conventions"]["library_path"]
                lacks_library = asked.missing or "shared librar" in asked.output
                fix = f"if it needs {variable}, set that in `env`" if lacks_library else None
                raise unfit(Cause.WRONG_BUILD, problem, plan.name, asked.output.splitlines()[-3:], fix=fix)
            self._abilities[plan.host, plan.bin, binding.program] = Abilities(asked.output)
        return self._abilities[plan.host, plan.bin, binding.program]

    def ask(self, plan: ProcessPlan, binding: Binding, words: Sequence[str], **env: str) -> Process:
        """For --help and the like. No GPU is shown to it, since the rig may not be ours yet."""
        command = Command(plan.name, plan.host, [binding.program, *words], environment(plan, binding) | NO_GPU | env)
        return self.run(plan, command, timeout=60)

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None = None) -> Process:
        return self.launcher(plan).start(plan, command, log_path)

    def run(self, plan: ProcessPlan, command: Command, timeout: float) -> Process:
        return self._processes.finish(self.start(plan, command), timeout)
