"""A rig: its processes, hosts, floors and production service."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PrivateAttr, model_validator
from pydantic.json_schema import SkipJsonSchema

from pytest_rig.config.bars import Bar
from pytest_rig.config.checks import Cost, Diff, Mode, Perf, Quality, ReplayFile, Soak
from pytest_rig.config.fields import Arguments, Duration, Environment, Limit, Name, Size, Table, Texts, suggest
from pytest_rig.config.layers import IMAGE, Cell, Layer, Sizes, Switch, Variant
from pytest_rig.config.protocol import BuildExpectation, Feature, KnownFailure, KvPair, Logs, State
from pytest_rig.config.units import GIB
from pytest_rig.config.upgrade import Upgrade

SERVER = "server"
CANDIDATE = "candidate"
BASELINE = "baseline"
CONTROL = "control"
EVERY_INTERFACE = ("0.0.0.0", "::")

_MODEL_DOWNLOAD = r"-(hfr?|mu|dr)|--(hf.repo|model.url|docker.repo)(=.*)?|LLAMA_ARG_(HF_REPO|MODEL_URL|DOCKER_REPO)"
_SHIPPED_CELLS = ("a", "b", "c", "d", "e", "f")
_ENGINE_OPTIONS_OF_OURS = (
    "--name",
    "--replace",
    "--restart",
    "--rm",
    "-d",
    "--detach",
    "--network",
    "--net",
    "--entrypoint",
)


def _valid_destination(host: str) -> str:
    """Refuse what ssh would take for an option, or for several words."""
    if not host or host.startswith("-") or any(character.isspace() for character in host):
        raise ValueError(f"{host!r} is not an ssh destination; write it like user@box, and options in `ssh_args`")
    return host


def _valid_url(url: str) -> str:
    """Refuse what is no HTTP URL. One with a variable in it can be judged only once that is filled in."""
    if not url.startswith(("http://", "https://", "${")):
        raise ValueError("this is not an http or https URL; write it like http://127.0.0.1:8080")
    if "${" not in url:
        try:
            urlsplit(url).port  # noqa: B018
        except ValueError:
            raise ValueError("this URL's host or port cannot be read; write it like http://127.0.0.1:8080") from None
    return url


Destination = Annotated[str, AfterValidator(_valid_destination)]
Url = Annotated[str, AfterValidator(_valid_url)]


class Timeouts(Table):
    boot: Duration = 600.0
    """For a process to listen, and for the model to load."""
    stall: Duration = 120.0
    """Without a token or a prefill step; five times as long while a log keeps growing.

    If it is not set, a slow launch also gets as long as one batch of a prompt may take, up to five times the default.
    """
    stop: Duration = 5.0
    """From SIGTERM to SIGKILL."""
    link: Duration = 30.0
    """Of silence, after which pytest and a host each give the other up."""
    sensor: Duration = 5.0
    """For a memory sensor to answer."""
    drain: Duration = 120.0
    """For production to stop and free its memory."""
    restore: Duration = 600.0
    """For production to be healthy again."""

    @property
    def clean_up(self) -> float:
        """The longest that an abandoned agent takes: to notice, to outlast `stop`, and to see `start` through."""
        return self.link + 2 * self.drain + 3 * self.restore


class ProcessTable(Table):
    """The keys that a server and a worker share."""

    host: Destination | None = None
    """An ssh destination. By default, this machine."""
    address: str | None = None
    """Where a worker listens if its server is on another host.

    By default, the private address by which ssh reached it. Every other process listens on loopback.
    """
    port: int | None = Field(default=None, ge=1, le=65535)
    """Its port in production. A run never listens on it."""
    test_port: int | None = Field(default=None, ge=1, le=65535)
    """A fixed port for the run, as a firewall may need.

    By default each boot takes a free one. It may not be one of production's, and it rules out timing two builds side by
    side.
    """
    gpu: Texts = ()
    """Its cards, by UUID, PCI address, index, part of the name or a name such as `CUDA1`; or `"all"`.

    An index is that of nvidia-smi. A process with neither `gpu` nor `memory` is shown no GPU, and `floor` guards host
    memory. Do not also set CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES.
    """
    gpu_order: Literal["listed", "cuda"] = "listed"
    """With `"cuda"`, the cards come in CUDA's own order, as in a container."""
    memory: Literal["unified"] | None = None
    """`"unified"` if the GPU shares the host's memory, which `floor` then guards."""
    floor: Size | None = None
    """Replaces the rig's, for this process's devices."""
    ceiling: Size | None = None
    """The most memory that may be in use at the peak.

    On a GPU or in unified memory it counts all that is in use; on a CPU, the process's own.
    """
    args: Arguments = ()
    """Arguments for this process alone."""
    env: Environment = Field(default_factory=dict)
    """Variables for this process alone."""
    bin: dict[Name, str] = Field(default_factory=dict)
    """A table of folders by variant, for a host with a build of its own."""
    image: dict[Name, Annotated[str, Field(pattern=IMAGE)]] = Field(default_factory=dict)
    """The same for container images."""

    def _refuse_launch_keys(self, key: str) -> None:
        """Raise if a process that `key` attaches has a key that only makes sense for one that we start."""
        stray = sorted(self.model_fields_set & ProcessTable.model_fields.keys())
        if stray:
            raise ValueError(f"with `{key}` the process is not ours to start or guard; remove `{stray[0]}`")


class ServerProcess(ProcessTable):
    program: Literal["llama-server", "llama serve"] = "llama-server"
    """Or `"llama serve"`: which to run in a build that has both.

    A build with only one runs that. Tools such as llama-perplexity are run as subcommands of `llama` in the same way.
    """
    url: Url | None = None
    """Attaches to a server that is already running."""
    api_key: str | None = Field(default=None, repr=False)
    """The key that requests carry."""

    @property
    def name(self) -> str:
        return SERVER

    @property
    def attached(self) -> bool:
        return self.url is not None

    @model_validator(mode="after")
    def _ours_or_attached(self) -> Self:
        if self.attached:
            self._refuse_launch_keys("url")
        return self


class WorkerProcess(ProcessTable):
    name: Name
    """Its name. The server's is `server`."""
    endpoint: str | None = Field(default=None, pattern=r"^(\S+:\d{1,5}|.*\$\{.*)$")
    """Attaches to a worker that is already running, at `HOST:PORT`."""
    all_interfaces: bool = False
    """Listen on 0.0.0.0 if the host cannot bind `address`, as behind NAT. RPC has no authentication."""

    @property
    def attached(self) -> bool:
        return self.endpoint is not None

    @model_validator(mode="after")
    def _ours_or_attached(self) -> Self:
        if self.attached:
            self._refuse_launch_keys("endpoint")
        if self.address in EVERY_INTERFACE:
            raise ValueError("`address` is where the server finds the worker; to listen widely, set `all_interfaces`")
        return self


class Production(Table):
    """A service that uses the rig between runs. If it is healthy when a run begins, it must be so at the end."""

    health: Url
    """A URL that answers 200 on its host while it is up. It may hold `user:password@`."""
    stop: str | None = Field(default=None, min_length=1)
    """The shell command that stops it. Without one, it is left running."""
    start: str | None = Field(default=None, min_length=1)
    """The shell command that starts it."""
    host: Destination | None = None
    """Where it runs. By default, this machine."""
    holds_memory: bool = True
    """False for a service that loads its model only when asked."""
    url: Url | None = None
    """Its llama-server, for the sanity check. By default, `health` without `/health`."""
    api_key: str | None = Field(default=None, repr=False)
    """That server's key."""
    bars: dict[str, Bar] = Field(default_factory=dict)
    """Bars for the sanity check."""

    @model_validator(mode="after")
    def _can_be_restored(self) -> Self:
        if self.stop and not self.start:
            raise ValueError("`stop` needs a `start`, or production would be left down")
        return self


class Containers(Table):
    engine: str | None = None
    """podman, docker or a path. By default, the first of the two that has the image."""
    args: Arguments = ()
    """More options for the engine's `run`, such as a memory limit."""
    mounts: Texts = ()
    """Further paths of the host, mounted read-only.

    Each has the same path in the container.
    """
    pull: bool = False
    """Whether an image that the host lacks is pulled."""

    @model_validator(mode="after")
    def _leaves_the_container_to_us(self) -> Self:
        for word in self.args:
            option = word.partition("=")[0]
            if option in _ENGINE_OPTIONS_OF_OURS:
                raise ValueError(
                    f"a run names, connects and removes its containers itself; take {option} out of `args`"
                )
        return self


class Router(Table):
    preset: str | None = None
    """The router's preset INI file."""
    models_dir: str | None = None
    """The router's folder of models."""

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if not (self.preset or self.models_dir):
            raise ValueError("a router needs a `preset` or a `models_dir`")
        return self


class RigConfig(Layer):
    """One rig's table in rigs.toml."""

    name: SkipJsonSchema[str] = Field(default="", exclude=True)
    file: SkipJsonSchema[Path] = Field(default=Path("rigs.toml"), exclude=True)
    extends: Name | None = None
    """Another rig to build on."""
    description: str = ""
    """Free text."""
    server: ServerProcess = Field(default_factory=ServerProcess)
    workers: tuple[WorkerProcess, ...] = ()
    """The RPC workers, in the order of `--rpc`."""
    containers: Containers = Field(default_factory=Containers)
    router: Router | None = None
    served_model: str | None = Field(default=None, min_length=1)
    """The name by which a router or a proxy knows the model under test."""
    variants: dict[Name, Variant] = Field(default_factory=dict)
    cells: dict[Name, Cell] = Field(default_factory=dict)
    sizes: Sizes = Field(default_factory=Sizes)
    bars: dict[str, Bar] = Field(default_factory=dict)
    collapse: Limit = 2.0
    """A scenario fails at or under this decode rate, in tokens a second, whatever its bars. A release lowers the
    default on a rig whose baseline is always about that slow.
    """
    floor: Size = 3 * GIB // 2
    """Our processes are killed if a device has less memory free.

    0 is for a device that is oversubscribed on purpose.
    """
    host_floor: Size = 3 * GIB // 2
    """The same for host memory, where the device is a GPU with memory of its own."""
    predict: bool = True
    """Ask `llama-fit-params` before a boot, and refuse a launch that cannot fit."""
    timeouts: Timeouts = Field(default_factory=Timeouts)
    ssh_args: Arguments = ()
    """Options for `ssh`."""
    python: str | dict[str, str] = "python3"
    """Python 3.9 or newer on the other hosts: one for all, or a table by host."""
    production: Production | None = None
    upgrade: Upgrade = Field(default_factory=Upgrade)
    notify: str | None = None
    """A shell command that gets summary.md on stdin when a run goes wrong."""
    known_failures: tuple[KnownFailure, ...] = ()
    logs: Logs = Field(default_factory=Logs)
    build: BuildExpectation = Field(default_factory=BuildExpectation)
    kv_types: tuple[KvPair, ...] = ()
    feature: Feature | None = None
    same_without_rpc: bool = False
    """`gate_r` also compares the output with that of the server alone, which must then fit."""
    measure_rounding: bool = False
    """Outputs may differ from the baseline's by as much as measured rounding. A release turns it on."""
    state: State = Field(default_factory=State)
    perf: Perf = Field(default_factory=Perf)
    cost: Cost = Field(default_factory=Cost)
    soak: Soak = Field(default_factory=Soak)
    quality: Quality = Field(default_factory=Quality)
    modes: dict[Name, Mode] = Field(default_factory=dict)
    diff: Diff = Field(default_factory=Diff)
    replay: ReplayFile | None = None
    """A file of recorded requests, or a table with `file` and `show`."""

    _in_file: Mapping[str, Sequence[str]] = PrivateAttr(default_factory=dict)
    _original: RigConfig | None = PrivateAttr(default=None)

    @property
    def is_stand_in(self) -> bool:
        """Whether it was made from a user's rig for a release's rehearsal: see `plan/stand_in.py`."""
        return self._original is not None

    @property
    def original(self) -> RigConfig:
        """The rig as the user has it: this one, or the one for which this stands in."""
        return self._original or self

    def as_stand_in(self, changes: Mapping[str, object]) -> RigConfig:
        """A copy with these changes, which knows that it is a stand-in."""
        changed = self.model_copy(update=changes)
        changed._original = self
        return changed

    def know_names(self, in_file: Mapping[str, Sequence[str]]) -> None:
        """Learn the cells and variants of every rig in the file, under the keys "cell" and "variant"."""
        self._in_file = in_file

    def names_in_file(self, kind: str) -> list[str]:
        """The cells or the variants that some rig in rigs.toml has, and those that the shipped suite knows."""
        if kind == "cell":
            names = [*self.cells, *_SHIPPED_CELLS]
        else:
            names = [*self.variant_names, BASELINE, CANDIDATE, CONTROL]
        return list(dict.fromkeys([*names, *self._in_file.get(kind, ())]))

    @property
    def variant_names(self) -> list[str]:
        return list(dict.fromkeys([*self.variants, *self.server.bin, *self.server.image]))

    @property
    def processes(self) -> tuple[ServerProcess | WorkerProcess, ...]:
        return (self.server, *self.workers)

    @property
    def hosts(self) -> list[str | None]:
        """Where agents run; None is this machine. A rig that starts nothing is still locked here."""
        hosts = [process.host for process in self.processes if not process.attached]
        if self.production:
            hosts.append(self.production.host)
        return list(dict.fromkeys(hosts)) or [None]

    def where(self, key: str = "") -> str:
        """The file and the dotted name of one of this rig's keys, to start a message with."""
        place = f"{self.file}: rigs.{self.name}"
        return f"{place}.{key}" if key else place

    def key_of(self, process: ServerProcess | WorkerProcess) -> str:
        """The key of a process's table: `server` or `workers[N]`."""
        if isinstance(process, ServerProcess):
            return "server"
        names = [worker.name for worker in self.workers]
        return f"workers[{names.index(process.name)}]"

    def owned_on(self, host: str | None) -> list[ServerProcess | WorkerProcess]:
        """The processes that we start on this host."""
        return [process for process in self.processes if process.host == host and not process.attached]

    def sizes_of(self, cell: str | None) -> Sizes:
        """The rig's sizes, overridden by those that the cell sets."""
        own = self.cells[cell].sizes.model_dump(exclude_unset=True) if cell else {}
        return self.sizes.model_copy(update=own)

    def bars_of(self, cell: str | None) -> dict[str, Bar]:
        """The rig's bars, overridden by the cell's."""
        return self.bars | (self.cells[cell].bars if cell else {})

    @model_validator(mode="after")
    def _processes_fit_together(self) -> Self:
        names = [process.name for process in self.processes]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two processes are called {name!r}; give each worker a name of its own")
        if self.server.attached and not all(worker.attached for worker in self.workers):
            raise ValueError("a server given by `url` cannot use workers of ours; give each its `endpoint`")
        if not self.server.attached and not (self.model or self.router or self._names_a_download()):
            raise ValueError('`model` is missing; name a GGUF file, or "builtin:smollm2"')
        return self

    @model_validator(mode="after")
    def _mentioned_names_exist(self) -> Self:
        _require_known("workers", self._mentioned_workers(), [worker.name for worker in self.workers])
        _require_known("variants", self._mentioned_variants(), [CANDIDATE, BASELINE, *self.variants])
        mentioned_cells = [*self.perf.cells, self.quality.cell, *(mode.cell for mode in self.modes.values())]
        _require_known("cells", mentioned_cells, self.cells)
        _require_known("modes", [mode.same_perplexity_as for mode in self.modes.values()], self.modes)
        _require_known("processes", self._mentioned_processes(), [process.name for process in self.processes])
        return self

    def _names_a_download(self) -> bool:
        """Whether the server is given its model with `-hf` or the like."""
        words = [*self.server.args, *self.server.env, *self.env]
        for edits in self.edits:
            words += edits.args
        return any(re.fullmatch(_MODEL_DOWNLOAD, word) for word in words)

    def _switches(self) -> Iterator[Switch]:
        """Every switch in the matrix of every cell."""
        for cell in self.cells.values():
            for axis in cell.matrix.values():
                yield from axis.values()

    def _mentioned_workers(self) -> Iterator[str]:
        for layer in (*self.cells.values(), *self._switches()):
            yield from layer.workers or ()

    def _mentioned_variants(self) -> Iterator[str | None]:
        for process in self.processes:
            yield from process.bin
            yield from process.image
        for layer in (*self._switches(), *self.modes.values()):
            yield layer.variant
        yield from self.perf.candidates
        yield from self.quality.candidates

    def _mentioned_processes(self) -> Iterator[str]:
        if isinstance(self.upgrade.platform, dict):
            yield from self.upgrade.platform
        if self.feature and self.feature.processes:
            yield from self.feature.processes
        for command in self.build.commands.values():
            yield command.process
        for pair in self.kv_types:
            if isinstance(pair.expect, dict):
                yield from pair.expect


def _require_known(plural: str, mentioned: Iterable[str | None], known: Iterable[str]) -> None:
    """Raise ValueError for the first mentioned name that is not known. None stands for a key that is not set."""
    choices = list(dict.fromkeys(known))
    for name in mentioned:
        if name and name not in choices:
            raise ValueError(f"{name!r} is none of this rig's {plural}; {suggest(name, choices, plural)}")
