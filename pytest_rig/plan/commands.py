"""A launch's exact argv and environment, once ports, devices and programs are known."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.rig import WorkerProcess
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Launch, ProcessPlan

LOOPBACK = "127.0.0.1"
# A process that was given no GPU must not find one: no floor would guard it.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Binding:
    """What only the host can say about a process. `plan` fills it with placeholders."""

    program: str
    address: str
    port: str
    scratch: str
    gpu_env: Mapping[str, str]
    base_env: Mapping[str, str] = field(default_factory=dict)
    home: str = "~"
    abilities: Abilities | None = None
    """None: assume the pinned build's flags."""
    config_home: str = "XDG_CONFIG_HOME"


@dataclass(frozen=True)
class Command:
    process: str
    host: str | None
    argv: list[str]
    env: dict[str, str]

    def masked(self, secrets: Secrets) -> Command:
        """Also teaches `secrets` this command's."""
        return Command(self.process, self.host, secrets.masked_argv(self.argv), secrets.masked_env(self.env))

    def __str__(self) -> str:
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in self.env.items()), shlex.join(self.argv)])


def at_home(word: str, home: str) -> str:
    """No shell stands between us and the process, so we do what one would."""
    return home + word[1:] if word.startswith(("~/", "~\\")) else word


def wanted_address(process: ProcessPlan) -> str | None:
    return process.flags.value("--host") or process.config.address


def wanted_port(process: ProcessPlan) -> int | None:
    return process.flags.number("--port") or process.config.port


def environment(process: ProcessPlan, binding: Binding) -> dict[str, str]:
    """Nothing else is inherited, so neither LLAMA_ARG_* nor the user's config.ini can leak into a launch."""
    ours = {**binding.base_env, "GGML_NO_BACKTRACE": "1", binding.config_home: binding.scratch, **binding.gpu_env}
    kept = {name: value for name, value in ours.items() if name not in process.unset}
    return kept | {name: at_home(value, binding.home) for name, value in process.env.items()}


def worker_command(worker: ProcessPlan, binding: Binding) -> Command:
    assert isinstance(worker.config, WorkerProcess)
    listen = "0.0.0.0" if worker.config.all_interfaces else binding.address
    flags = Flags.parse(["-H", listen, "-p", binding.port], worker=True).then(worker.flags)
    return _command(worker, binding, flags.argv)


def model_flags(launch: Launch, endpoints: Mapping[str, str]) -> Flags:
    """The flags that llama.cpp's other tools share with the server, with `{NAME}` filled in."""
    first = ["-m", launch.model, *(["--rpc", ",".join(endpoints.values())] if endpoints else [])]
    return Flags.parse(first).then(_filled(launch, launch.server.flags, endpoints))


def _filled(launch: Launch, flags: Flags, endpoints: Mapping[str, str]) -> Flags:
    absent = {worker.name for worker in launch.rig.workers} - set(endpoints)

    def endpoint(match: re.Match[str]) -> str:
        if match[1] in absent:
            raise InputError(f"{launch.rig.where('args')}: {match[0]} names a worker that this launch leaves out")
        return endpoints.get(match[1], match[0])

    return Flags.parse([re.sub(r"\{([\w.+-]+)\}", endpoint, word) for word in flags.argv])


def server_command(launch: Launch, binding: Binding, endpoints: Mapping[str, str], preset: str = "") -> Command:
    """`preset` is where a router's host has its preset."""
    abilities, router = binding.abilities, launch.router
    # Where the launch leaves `--fit` nothing to decide, its trial loads would only cost time.
    spares_fit = not router and not launch.server.left_to_fit and (abilities is None or abilities.fits_unasked)
    defaults = [*[["--fit", "off"]] * spares_fit, ["--metrics"], ["--slots"], ["--slot-save-path", binding.scratch]]
    defaults += [["-lv", "4"]] if abilities is None or abilities.has_trace_level else []
    words = [word for flag in defaults if abilities is None or abilities.knows(flag[0]) for word in flag]
    flags = model_flags(launch, endpoints)
    ours = Flags.parse(words).without([*launch.server.unset, *(["-lv"] if "-v" in flags else [])])
    if router:
        given = {"--models-preset": preset or router.preset, "--models-dir": router.models_dir}
        models = Flags.parse([word for pair in given.items() if pair[1] for word in pair])
        ours, flags = ours.without(flag.name for flag in flags), models.then(_filled(launch, router.own, endpoints))
    listen = Flags.parse(["--host", binding.address, "--port", binding.port])
    return _command(launch.server, binding, listen.then(ours).then(flags).argv)


def _command(process: ProcessPlan, binding: Binding, words: Sequence[str]) -> Command:
    argv = [at_home(word, binding.home) for word in (binding.program, *words)]
    return Command(process.name, process.host, argv, environment(process, binding))
