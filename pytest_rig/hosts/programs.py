"""The programs of a build on its host: where they are, what they can do, and running them."""

from __future__ import annotations

import contextlib
import dataclasses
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
from pytest_rig.hosts.vulkan import Vulkan
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.programs import SERVER, SUBCOMMANDS, UNIFIED, WORKER, subcommands_in
from pytest_rig.plan.commands import LOOPBACK, NO_GPU, Binding, Command, environment, remote_address
from pytest_rig.plan.launch import ProcessPlan


def _own_names(plan: ProcessPlan) -> Sequence[str]:
    return WORKER if plan.flags.worker else SERVER


class Programs:
    """Finds and runs the programs of each process's build.

    Where a method takes `names`, they are the spellings of a tool of that build, such as llama-bench. Without them,
    the process's own program is meant. Where a build lacks a program, a subcommand of its `llama` takes that place.
    """

    def __init__(
        self, rig: RigConfig, links: Mapping[str | None, Link], devices: Devices, processes: Processes
    ) -> None:
        self._rig = rig
        self._links = links
        self._devices = devices
        self._processes = processes
        self._vulkan = Vulkan(rig, links, devices, processes)
        self._abilities: dict[tuple[str | None, str, str, str | None], Abilities] = {}
        self._subcommands: dict[tuple[str | None, str], list[str]] = {}
        self._images: dict[tuple[Link, str], Image] = {}
        self._images_lock = threading.Lock()
        self._symbols_by_digest: dict[str, list[str]] = {}

    def launcher(self, plan: ProcessPlan) -> Launcher:
        """Return what starts the programs of a process's build."""
        link = self._links[plan.host]
        if not plan.image:
            return Native(link, self._processes, link.path(plan.bin))
        key = (link, plan.image)
        with self._images_lock:
            if key not in self._images:
                self._images[key] = Image(self._rig, link, self._processes, self._devices, plan)
        return self._images[key]

    def identify(self, plan: ProcessPlan, process: Process, program: str) -> Identity:
        """Return the digests of the files that a running process has loaded."""
        identity = self.launcher(plan).identify(process, program)
        if identity.places:  # a container's files go when it does, so read their symbols now
            self.symbols(identity)
        return identity

    def symbols(self, identity: Identity) -> set[str]:
        """Return those of the rig's `build.symbols` that a process's files define. Each file is read only once."""
        agent = self._links[identity.host].agent
        wanted = list(self._rig.build.symbols)
        defined: set[str] = set()
        for path, digest in identity.files.items():
            if not wanted or not digest:
                continue
            if digest not in self._symbols_by_digest:
                self._symbols_by_digest[digest] = agent.symbols([identity.places.get(path, path)], wanted)
            defined.update(self._symbols_by_digest[digest])
        return defined

    def has(self, plan: ProcessPlan, names: Sequence[str] | None = None) -> bool:
        """Tell whether a build has a program, on its own or as a subcommand of `llama`."""
        return self._find(plan, names or _own_names(plan)) is not None

    def locate(self, plan: ProcessPlan, names: Sequence[str] | None = None) -> str:
        """Return a program's path on its host. Raises RigFault if the build lacks it."""
        program, _ = self._require(plan, names or _own_names(plan))
        return program

    def _find(self, plan: ProcessPlan, names: Sequence[str]) -> tuple[str, str | None] | None:
        """Return a program's path, with its subcommand if that is the path of `llama`. None if the build lacks it."""
        launcher = self.launcher(plan)
        separate = launcher.find(names)
        subcommand = SUBCOMMANDS.get(names[0])
        prefers_unified = self._rig.server.program == "llama serve"
        if subcommand and (prefers_unified or not separate):
            unified = launcher.find(UNIFIED)
            if unified and self._has_subcommand(plan, unified, subcommand):
                return unified, subcommand
        return (separate, None) if separate else None

    def _has_subcommand(self, plan: ProcessPlan, unified: str, subcommand: str) -> bool:
        """Ask a build's `llama` for its subcommands, once. Other projects have a program of that name too."""
        key = (plan.host, plan.bin)
        if key not in self._subcommands:
            asked = self.ask(plan, self._binding(plan, unified), ["help", "all"])
            if asked.missing or "shared librar" in asked.output:
                return subcommand == SUBCOMMANDS[SERVER[0]]  # `abilities` then reports the missing library
            self._subcommands[key] = subcommands_in(asked.output)
        return subcommand in self._subcommands[key]

    def _require(self, plan: ProcessPlan, names: Sequence[str]) -> tuple[str, str | None]:
        found = self._find(plan, names)
        if found:
            return found
        problem = f"no executable {names[0]} in {plan.bin}"
        if plan.host:
            problem += f" on {plan.host}"
        fix = "build it (-DGGML_RPC=ON for workers), or name the folder that holds it"
        raise unfit(Cause.WRONG_BUILD, f"{self._rig.where(plan.bin_key)}: {problem}", plan.name, fix=fix)

    def binding(self, plan: ProcessPlan, names: Sequence[str] | None = None, port: int = 0) -> Binding:
        """Return what a command needs to know of its host: the program, its address, its cards and its folders.

        Raises RigFault if one of them cannot be had, or if the launch would see a card that no floor guards.
        """
        program, subcommand = self._require(plan, names or _own_names(plan))
        return self._binding(plan, program, subcommand, port)

    def _binding(self, plan: ProcessPlan, program: str, subcommand: str | None = None, port: int = 0) -> Binding:
        facts = self._links[plan.host].facts
        gpu_env = self._cuda_and_rocm_variables(plan)
        binding = Binding(
            program=program,
            address=remote_address(plan) or self._default_address(plan),
            port=str(port),
            scratch=facts["scratch"],
            gpu_env=gpu_env,
            base_env=facts["env"],
            home=facts["home"],
            abilities=self._abilities.get((plan.host, plan.bin, program, subcommand)),
            subcommand=subcommand,
            config_home=facts["conventions"]["config_home"],
        )
        vulkan_env = self._vulkan.variables(plan, environment(plan, binding))
        return dataclasses.replace(binding, gpu_env=gpu_env | vulkan_env)

    def _cuda_and_rocm_variables(self, plan: ProcessPlan) -> dict[str, str]:
        gpus = self._devices.shown_to(plan.config)
        if gpus and plan.config.gpu:
            return visibility(gpus, self._devices.gpus[plan.host], in_container=bool(plan.image))
        if plan.config.memory:
            return {}
        return dict(NO_GPU)

    def _default_address(self, plan: ProcessPlan) -> str:
        """Return where a process listens if the rig does not say.

        Beside the server that is loopback. Elsewhere it is its host's end of the ssh connection, unless that is public.
        """
        rig = self._rig
        if plan.host == rig.server.host:
            return LOOPBACK
        # SSH_CONNECTION holds our address and port, and then the remote host's. A worker on this machine has no
        # connection of its own, so it takes our end of the server's.
        connection = self._links[plan.host or rig.server.host].facts["ssh_connection"]
        with contextlib.suppress(ValueError, IndexError):
            address = ipaddress.IPv4Address(connection[2 if plan.host else 0])
            if not address.is_global:
                return str(address)
        key = f"{rig.key_of(plan.config)}.address"
        fix = "give the address at which the server finds this worker"
        raise unfit(Cause.RIG_UNFIT, f"{rig.where(key)} is missing", fix=fix)

    def abilities(self, plan: ProcessPlan, names: Sequence[str] | None = None) -> Abilities:
        """Return what a program can do, from its --help, which is run once. Raises RigFault if it does not run."""
        binding = self.binding(plan, names)
        if binding.abilities is not None:
            return binding.abilities
        asked = self.ask(plan, binding, ["--help"])
        if "--help" not in asked.output:
            problem = f"{self._rig.where(plan.bin_key)}: {binding.program} does not run: --help {asked.ending}"
            fix = None
            if asked.missing or "shared librar" in asked.output:
                variable = self._links[plan.host].facts["conventions"]["library_path"]
                fix = f"if it needs {variable}, set that in `env`"
            raise unfit(Cause.WRONG_BUILD, problem, plan.name, asked.output.splitlines()[-3:], fix=fix)
        abilities = Abilities(asked.output)
        self._abilities[plan.host, plan.bin, binding.program, binding.subcommand] = abilities
        return abilities

    def ask(self, plan: ProcessPlan, binding: Binding, words: Sequence[str], **env: str) -> Process:
        """Run a program with --help or the like, to its end. It is shown no GPU, since the rig may not be ours yet."""
        command = Command(plan.name, plan.host, binding.argv(words), environment(plan, binding) | NO_GPU | env)
        return self.run(plan, command, timeout=60)

    def start(self, plan: ProcessPlan, command: Command, log_path: Path | None = None) -> Process:
        """Start a command of a process's build, and return without waiting for it."""
        return self.launcher(plan).start(plan, command, log_path)

    def run(self, plan: ProcessPlan, command: Command, timeout: float) -> Process:
        """Run a command of a process's build to its end, under the floor, with its output kept in the result."""
        return self._processes.finish(self.start(plan, command), timeout)
