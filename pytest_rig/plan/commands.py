"""A launch's exact argv and environment, once ports, devices and programs are known.

The commands are private: they listen where only we look, and write only in our scratch folder.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.agent.secrets import Secrets
from pytest_rig.config.rig import EVERY_INTERFACE
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama import paths
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.programs import SUBCOMMANDS
from pytest_rig.plan.launch import Launch, ProcessPlan
from pytest_rig.plan.listening import LISTENING_FLAGS, LISTENING_VARIABLES
from pytest_rig.plan.outputs import WRITING_FLAGS, redirected_flags, redirected_variables

LOOPBACK = "127.0.0.1"
# A process that was given no GPU must not find one: no floor would guard it.
# ggml reads "," as a list of no Vulkan devices; Windows would take an empty variable for an unset one.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "", "GGML_VK_VISIBLE_DEVICES": ","}
# Some builds, such as 8606, move the files of an older cache when they start, even for --help, unless they are offline.
_OFFLINE = {"LLAMA_OFFLINE": "1", "LLAMA_ARG_OFFLINE": "1"}


@dataclass(frozen=True)
class Binding:
    """What only the host can say about a process. `pytest-rig plan` fills it with placeholders."""

    program: str
    address: str
    port: str
    scratch: str
    """A folder of ours on that host, which is removed when the run ends."""
    gpu_env: Mapping[str, str]
    base_env: Mapping[str, str] = field(default_factory=dict)
    home: str = "~"
    abilities: Abilities | None = None
    """None: assume the pinned build's flags."""
    config_home: str = "XDG_CONFIG_HOME"
    """The variable that tells llama.cpp where the user's config.ini is."""
    subcommand: str | None = None
    """Such as "serve", if the program is the unified `llama`."""

    def argv(self, arguments: Iterable[str]) -> list[str]:
        """The words that run the program with these arguments."""
        start = [self.program, self.subcommand] if self.subcommand else [self.program]
        return [expand_home(word, self.home) for word in (*start, *arguments)]


@dataclass(frozen=True)
class Command:
    """What is started for one process, and on which host."""

    process: str
    host: str | None
    argv: list[str]
    env: dict[str, str]

    @property
    def arguments(self) -> list[str]:
        """The words after the program, and after its subcommand if it has one."""
        words = self.argv[1:]
        has_subcommand = bool(words) and words[0] in SUBCOMMANDS.values()
        return words[1:] if has_subcommand else words

    def masked(self, secrets: Secrets) -> Command:
        """A copy without keys and tokens. `secrets` learns those that it finds here."""
        return Command(self.process, self.host, secrets.masked_argv(self.argv), secrets.masked_env(self.env))

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join(self.argv)])


def expand_home(word: str, home: str) -> str:
    """Replace a leading `~` with the home folder. No shell stands between us and the process to do it."""
    return home + word[1:] if word.startswith(("~/", "~\\")) else word


def remote_address(process: ProcessPlan) -> str | None:
    """The address at which the server finds a worker on another host, if the rig gives one.

    None for every other process, since loopback is enough for those.
    """
    if not process.is_away_from_server:
        return None
    from_flag = process.flags.value("--host")
    if from_flag and from_flag not in EVERY_INTERFACE:
        return from_flag
    return process.config.address


def fixed_port(process: ProcessPlan) -> int | None:
    """The fixed port of our own process, if it has one. Otherwise each boot takes a free one."""
    return process.config.test_port


def environment(process: ProcessPlan, binding: Binding) -> dict[str, str]:
    """A process's whole environment. Nothing else is inherited, so no LLAMA_ARG_* or config.ini can leak in."""
    ours = {**binding.base_env, "GGML_NO_BACKTRACE": "1", binding.config_home: binding.scratch, **binding.gpu_env}
    if not process.flags.worker:
        ours |= _OFFLINE
    env = {name: value for name, value in ours.items() if name not in process.unset}
    for name, value in redirected_variables(process.env, binding.scratch).items():
        if name not in LISTENING_VARIABLES:
            env[name] = expand_home(value, binding.home)
    if "AIP_MODE" in env or "AIP_HTTP_PORT" in env:  # under Vertex AI's conventions, this variable beats --port
        env["AIP_HTTP_PORT"] = binding.port
    if process.flags.worker and "--cache" in process.flags:
        env[paths.CACHE_VARIABLE] = f"{binding.scratch}/cache-of-{process.name}"
    return env


def worker_command(worker: ProcessPlan, binding: Binding) -> Command:
    """The command of a worker that listens at the binding's address and port, whatever its own flags say."""
    flags = worker.flags.without(LISTENING_FLAGS)
    return _command(worker, binding, ["-H", binding.address, "-p", binding.port, *flags.argv])


def flags_as_written(launch: Launch, endpoints: Mapping[str, str]) -> Flags:
    """The server's flags as production would have them: the rig's own, after `-m` and `--rpc`.

    `endpoints` has each worker's HOST:PORT, by name. Never start a process with these flags.
    """
    first = ["-m", launch.model]
    if endpoints:
        first += ["--rpc", ",".join(endpoints.values())]
    return Flags.parse(first).then(_with_endpoints(launch, launch.server.flags, endpoints))


def model_flags(launch: Launch, endpoints: Mapping[str, str]) -> Flags:
    """The server's flags for llama.cpp's other tools: without those that say where to listen or to write."""
    return flags_as_written(launch, endpoints).without([*LISTENING_FLAGS, *WRITING_FLAGS])


def _with_endpoints(launch: Launch, flags: Flags, endpoints: Mapping[str, str]) -> Flags:
    """Replace each `{NAME}` of a worker with its HOST:PORT. Other braces stay."""
    left_out = {worker.name for worker in launch.rig.workers} - set(endpoints)

    def endpoint(match: re.Match[str]) -> str:
        if match[1] in left_out:
            raise InputError(f"{launch.rig.where('args')}: {match[0]} names a worker that this launch leaves out")
        return endpoints.get(match[1], match[0])

    return Flags.parse([re.sub(r"\{([\w.+-]+)\}", endpoint, word) for word in flags.argv])


def server_command(launch: Launch, binding: Binding, endpoints: Mapping[str, str], preset: str = "") -> Command:
    """The command of a server that listens at the binding's address and port, and writes only in its scratch folder.

    `endpoints` has each worker's HOST:PORT, by name. `preset` is where a router's host has its preset.
    """
    flags = flags_as_written(launch, endpoints)
    defaults = _our_defaults(launch, binding)
    if "-v" in flags:
        defaults = defaults.without(["-lv"])
    if launch.router:
        # A router's flags beat its preset's, so it gets no default for what the model under test has set.
        defaults = defaults.without(flag.name for flag in flags)
        flags = _router_flags(launch, endpoints, preset)
    flags = redirected_flags(flags.without(LISTENING_FLAGS), binding.scratch)
    words = ["--host", binding.address, "--port", binding.port, *defaults.then(flags).argv]
    return _command(launch.server, binding, words)


def _our_defaults(launch: Launch, binding: Binding) -> Flags:
    """The flags that we add to a server's, unless its build lacks them or the launch unsets them."""
    abilities = binding.abilities
    words = []
    # Where the launch leaves `--fit` nothing to decide, its trial loads would only cost time.
    if not launch.router and not launch.server.left_to_fit and (abilities is None or abilities.fits_unasked):
        words += ["--fit", "off"]
    words += ["--metrics", "--slots", "--slot-save-path", binding.scratch]
    if abilities is None or abilities.has_trace_level:
        words += ["-lv", "4"]
    if _names_a_download(launch):
        words.append("--offline")  # it then reads production's cache of models, and neither fills nor updates it
    known = [flag for flag in Flags.parse(words) if abilities is None or abilities.knows(flag.spelling)]
    return Flags(tuple(known)).without(launch.server.unset)


def _names_a_download(launch: Launch) -> bool:
    """Whether the server, or any model of its router, is given something like `-hf`."""
    command_lines = [launch.server.settings]
    if launch.router:
        command_lines += launch.router.models.values()
    return any(name in flags for flags in command_lines for name in paths.DOWNLOADING)


def _router_flags(launch: Launch, endpoints: Mapping[str, str], preset: str) -> Flags:
    """A router's own command line, after the flags that say where its models are."""
    router = launch.router
    assert router
    words = []
    if preset or router.preset:
        words += ["--models-preset", preset or router.preset]
    if router.models_dir:
        words += ["--models-dir", router.models_dir]
    return Flags.parse(words).then(_with_endpoints(launch, router.own, endpoints))


def _command(process: ProcessPlan, binding: Binding, words: Sequence[str]) -> Command:
    return Command(process.name, process.host, binding.argv(words), environment(process, binding))
