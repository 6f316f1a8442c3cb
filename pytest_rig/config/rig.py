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
    stall: Duration = 120.0
    """Without a token or a prefill step; five times as long while a log keeps growing."""
    stop: Duration = 5.0
    """From SIGTERM to SIGKILL."""
    link: Duration = 30.0
    """Of silence, after which pytest and an agent each give the other up."""
    sensor: Duration = 5.0
    drain: Duration = 120.0
    restore: Duration = 600.0

    @property
    def clean_up(self) -> float:
        """The longest that an abandoned agent takes: to notice, to outlast `stop`, and to see `start` through."""
        return self.link + 2 * self.drain + 3 * self.restore


class ProcessTable(Table):
    """The keys that a server and a worker share."""

    host: Destination | None = None
    address: str | None = None
    """Where the server finds a worker on another host. Our other processes listen on loopback."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The port that this process has in production. A run never listens on it."""
    test_port: int | None = Field(default=None, ge=1, le=65535)
    """A fixed port for the process under test, as a firewall may need. By default each boot takes a free one."""
    gpu: Texts = ()
    gpu_order: Literal["listed", "cuda"] = "listed"
    """With "cuda", the cards of `gpu` come in CUDA's own order, as in a container that is given them."""
    memory: Literal["unified"] | None = None
    floor: Size | None = None
    ceiling: Size | None = None
    args: Arguments = ()
    env: Environment = Field(default_factory=dict)
    bin: dict[Name, str] = Field(default_factory=dict)
    image: dict[Name, Annotated[str, Field(pattern=IMAGE)]] = Field(default_factory=dict)
    """By variant, like `bin`."""

    def _refuse_launch_keys(self, key: str) -> None:
        """Raise if a process that `key` attaches has a key that only makes sense for one that we start."""
        stray = sorted(self.model_fields_set & ProcessTable.model_fields.keys())
        if stray:
            raise ValueError(f"with `{key}` the process is not ours to start or guard; remove `{stray[0]}`")


class ServerProcess(ProcessTable):
    program: Literal["llama-server", "llama serve"] = "llama-server"
    """Which of the two is run, in a build that has both."""
    url: Url | None = None
    api_key: str | None = Field(default=None, repr=False)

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
    endpoint: str | None = Field(default=None, pattern=r"^(\S+:\d{1,5}|.*\$\{.*)$")
    all_interfaces: bool = False
    """Listen on 0.0.0.0 if the worker's own host cannot bind its `address`. RPC has no authentication."""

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
    health: Url
    stop: str | None = Field(default=None, min_length=1)
    start: str | None = Field(default=None, min_length=1)
    host: Destination | None = None
    holds_memory: bool = True
    """False for a service that loads its model only when asked."""
    url: Url | None = None
    """Of its llama-server, for the sanity check; by default `health` without /health."""
    api_key: str | None = Field(default=None, repr=False)
    bars: dict[str, Bar] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_be_restored(self) -> Self:
        if self.stop and not self.start:
            raise ValueError("`stop` needs a `start`, or production would be left down")
        return self


class Containers(Table):
    engine: str | None = None
    """podman, docker, or the path of either. By default, the first of them that has the image."""
    args: Arguments = ()
    """More options for the engine's `run`, such as a memory limit."""
    mounts: Texts = ()
    """Further files or folders of the host, mounted read-only at their own paths."""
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
    models_dir: str | None = None

    @model_validator(mode="after")
    def _has_models(self) -> Self:
        if not (self.preset or self.models_dir):
            raise ValueError("a router needs a `preset` or a `models_dir`")
        return self


class RigConfig(Layer):
    name: SkipJsonSchema[str] = Field(default="", exclude=True)
    file: SkipJsonSchema[Path] = Field(default=Path("rigs.toml"), exclude=True)
    extends: Name | None = None
    description: str = ""
    server: ServerProcess = Field(default_factory=ServerProcess)
    workers: tuple[WorkerProcess, ...] = ()
    containers: Containers = Field(default_factory=Containers)
    router: Router | None = None
    served_model: str | None = Field(default=None, min_length=1)
    """The model under test, by the name that a router or a proxy knows it by."""
    variants: dict[Name, Variant] = Field(default_factory=dict)
    cells: dict[Name, Cell] = Field(default_factory=dict)
    sizes: Sizes = Field(default_factory=Sizes)
    bars: dict[str, Bar] = Field(default_factory=dict)
    collapse: Limit = 2.0
    """A decode rate, in tokens a second, at or under which a scenario fails whatever its bars."""
    floor: Size = 3 * GIB // 2
    host_floor: Size = 3 * GIB // 2
    predict: bool = True
    timeouts: Timeouts = Field(default_factory=Timeouts)
    ssh_args: Arguments = ()
    python: str | dict[str, str] = "python3"
    """On remote hosts: one for all, or a table by host."""
    production: Production | None = None
    upgrade: Upgrade = Field(default_factory=Upgrade)
    notify: str | None = None
    known_failures: tuple[KnownFailure, ...] = ()
    logs: Logs = Field(default_factory=Logs)
    build: BuildExpectation = Field(default_factory=BuildExpectation)
    kv_types: tuple[KvPair, ...] = ()
    feature: Feature | None = None
    same_without_rpc: bool = False
    """Gate R also compares the output with that of the server alone, which must then fit."""
    measure_rounding: bool = False
    """Outputs may differ from the baseline's by as much as rounding is measured to move those. A release sets it."""
    state: State = Field(default_factory=State)
    perf: Perf = Field(default_factory=Perf)
    cost: Cost = Field(default_factory=Cost)
    soak: Soak = Field(default_factory=Soak)
    quality: Quality = Field(default_factory=Quality)
    modes: dict[Name, Mode] = Field(default_factory=dict)
    diff: Diff = Field(default_factory=Diff)
    replay: ReplayFile | None = None

    _in_file: Mapping[str, Sequence[str]] = PrivateAttr(default_factory=dict)
    _is_stand_in: bool = PrivateAttr(default=False)

    @property
    def is_stand_in(self) -> bool:
        """Whether it was made from a user's rig for a release's rehearsal: see `plan/stand_in.py`."""
        return self._is_stand_in

    def as_stand_in(self, changes: Mapping[str, object]) -> RigConfig:
        """A copy with these changes, which knows that it is a stand-in."""
        changed = self.model_copy(update=changes)
        changed._is_stand_in = True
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
