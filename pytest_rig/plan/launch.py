"""Rig + variant + cell + a test's own overrides -> what each process is given. Needs no hardware."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from pydantic import ValidationError

from pytest_rig import provision
from pytest_rig.config.fields import suggest
from pytest_rig.config.layers import IMAGE_PREFIX, Layer, Overrides, Sizes, Switch, Tolerances, Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Finding, InputError, RigFault
from pytest_rig.llama.flags import Flags
from pytest_rig.plan import downloads, layering, models
from pytest_rig.plan.cards import CARD_VARIABLES
from pytest_rig.plan.layering import KeyedLayer
from pytest_rig.plan.router import OF_THE_ROUTER, RouterPlan, plan_router

BUILTIN = "builtin"
_ONLY_FOR_A_ROUTER = ("--models-max", "--models-autoload")


def fingerprint(value: object) -> str:
    """A short hash of any JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class LaunchOptions(TypedDict, total=False):
    """A test's own layer of a launch, with the keys of a cell."""

    args: str | Sequence[str | float]
    unset: str | Sequence[str]
    worker_args: str | Sequence[str | float]
    model: str
    env: Mapping[str, str | float]
    worker_env: Mapping[str, str | float]
    workers: Sequence[str]
    floor: str | int
    host_floor: str | int
    switches: Iterable[Switch]


@dataclass(frozen=True)
class Request:
    """The launch that a test asks for."""

    variant: str = CANDIDATE
    cell: str | None = None
    overrides: tuple[Overrides, ...] = ()

    @classmethod
    def of(
        cls, variant: str | None = None, cell: str | None = None, switches: Iterable[Switch] = (), **own: Any
    ) -> Request:
        """A request from a test's arguments. `own` takes the keys of `LaunchOptions`.

        Without a `variant`, it is that of the last switch that names one, or else the candidate.
        """
        overrides: list[Overrides] = list(switches)
        try:
            if own:
                overrides.append(Overrides.model_validate(own))
        except ValidationError as error:
            first = error.errors()[0]
            key = first.get("ctx", {}).get("key") or first["loc"][0]
            raise InputError(f"launch({key}=...): {first['msg'].removeprefix('Value error, ')}") from None
        switched_variant = CANDIDATE
        for layer in overrides:
            if isinstance(layer, Switch) and layer.variant:
                switched_variant = layer.variant
        return cls(variant or switched_variant, cell, tuple(overrides))


@dataclass(frozen=True)
class ProcessPlan:
    """What one process of a launch is given, as the rig writes it. `plan/commands.py` makes its command."""

    config: ServerProcess | WorkerProcess
    bin: str = ""
    """A folder, or `image:NAME`."""
    bin_key: str = ""
    """Where rigs.toml names the folder, for messages."""
    is_builtin: bool = False
    flags: Flags = field(default_factory=Flags)
    env: dict[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    floor: int = 0
    builtin_models: tuple[str, ...] = ()
    more_files: tuple[str, ...] = ()
    """Files that it may read, and its command line does not name."""
    is_away_from_server: bool = False
    """True for a worker on another host than its server's."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def host(self) -> str | None:
        return self.config.host

    @property
    def attached(self) -> bool:
        return self.config.attached

    @property
    def image(self) -> str | None:
        return self.bin.removeprefix(IMAGE_PREFIX) if self.bin.startswith(IMAGE_PREFIX) else None

    @property
    def endpoint(self) -> str:
        """The HOST:PORT of an attached worker; empty for any other process."""
        return getattr(self.config, "endpoint", None) or ""

    @property
    def settings(self) -> Flags:
        """The flags, with those that the environment stands for."""
        return self.flags.with_variables(self.env)

    @property
    def left_to_fit(self) -> list[str]:
        """Those of `-c` and `-ngl` whose values llama.cpp's `--fit` may choose."""
        return [flag for flag in ("-c", "-ngl") if self.settings.value(flag) in (None, "auto", "-1")]

    @property
    def has_managed_memory(self) -> bool:
        """Whether CUDA may page its memory to the host. ggml looks only at whether the variable is set."""
        return "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in self.env


@dataclass(frozen=True)
class Launch:
    """A request, resolved against a rig: the model and every process."""

    rig: RigConfig
    request: Request
    model: str
    model_key: str
    """Where rigs.toml names the model, for messages."""
    builtin_model: str | None
    server: ProcessPlan
    workers: tuple[ProcessPlan, ...]
    host_floor: int
    stand_in: str | None = None
    """Why another model runs than the one that the rig names."""
    router: RouterPlan | None = None
    """With one, `server` is the child that serves the model under test."""
    missing_download: str | None = None
    """Why the files of `-hf` or the like are not known. Such a launch does not pass the preflight."""

    @property
    def variant(self) -> str:
        return self.request.variant

    @property
    def cell(self) -> str | None:
        return self.request.cell

    @property
    def is_plain(self) -> bool:
        """Whether it is the rig's own launch, which neither a cell nor a test has changed."""
        return self.cell is None and not self.request.overrides

    @property
    def owned(self) -> list[ProcessPlan]:
        """The processes that we start, the server first."""
        return [process for process in (self.server, *self.workers) if not process.attached]

    @property
    def sizes(self) -> Sizes:
        return self.rig.sizes_of(self.cell)

    @property
    def tolerances(self) -> Tolerances:
        return self.rig.variants.get(self.variant, Variant()).tolerances

    @property
    def rehearsal(self) -> bool:
        """Whether it belongs to a release's rehearsal, which runs a generated model on the CPU."""
        return self.rig.is_stand_in

    @property
    def writes_language(self) -> bool:
        """Whether the model writes real language. False for random weights, whose text means nothing."""
        if self.rehearsal:
            return False
        return not (self.builtin_model and provision.is_random(self.builtin_model))

    @property
    def can_recall(self) -> bool:
        """Whether the model can be expected to repeat what it was told earlier."""
        if self.rehearsal:
            return False
        return not self.builtin_model or provision.can_recall(self.builtin_model)

    def in_every_variant(self, holds: Callable[[Flags], object]) -> bool:
        """Whether `holds` is true of the server's flags in this launch and in each other variant of it.

        Then it is how the owner runs the server. What only some variants have is the change under test.
        """
        if not holds(self.server.settings):
            return False
        for variant in variants_of(self.rig):
            other = resolve(self.rig, dataclasses.replace(self.request, variant=variant))
            if not holds(other.server.settings):
                return False
        return True

    @property
    def is_uncached_by_design(self) -> bool:
        """Whether every variant turns the prompt cache off."""
        return self.in_every_variant(lambda flags: flags.switch("--cache-prompt") is False)

    @property
    def builtin_models(self) -> list[str]:
        """Every built-in model that it needs, with those that its flags name, such as a projector."""
        main = [self.builtin_model] if self.builtin_model else []
        return [*main, *self.server.builtin_models]

    @property
    def shape(self) -> str:
        """A hash that is equal for launches that differ at most in where their binaries are."""
        processes = [
            (process.name, process.host, process.config.gpu, process.flags.argv, process.env, process.unset)
            for process in (self.server, *self.workers)
        ]
        parts: list[object] = [self.model, processes]
        if self.router:
            parts += [self.router.text, self.router.served]
        return fingerprint(parts)

    @property
    def key(self) -> str:
        """A hash that is equal for launches of which one can stand in for the other."""
        builds_and_floors = [(process.bin, process.floor) for process in self.owned]
        return fingerprint([self.variant, self.shape, self.host_floor, builds_and_floors])

    def is_twin_of(self, other: Launch) -> bool:
        """Whether the two run the same binaries with the same arguments and environment."""
        same_builds = [process.bin for process in self.owned] == [process.bin for process in other.owned]
        return same_builds and self.shape == other.shape

    def fault(self, *findings: Finding) -> RigFault:
        """The exception for findings about this launch. The baseline's do not blame the candidate."""
        marked = []
        for finding in findings:
            finding = dataclasses.replace(finding, variant=self.variant if self.is_plain else None)
            if self.variant == BASELINE:
                finding = dataclasses.replace(finding, message=f"baseline: {finding.message}", blameless=True)
            marked.append(finding)
        return RigFault(*marked)

    def __str__(self) -> str:
        return f"{self.variant}, cell {self.cell}" if self.cell else self.variant


def with_variables(rig: RigConfig) -> RigConfig:
    """The rig with `${NAME}` filled in in its hosts, addresses and GPUs. The rest is filled in launch by launch."""

    def filled(table: Any, key: str) -> Any:
        changes: dict[str, object] = {}
        for name in ("host", "address", "url", "endpoint", "api_key", "health"):
            if text := getattr(table, name, None):
                changes[name] = expand(rig, f"{key}.{name}", text) or None
        if hasattr(table, "gpu"):
            changes["gpu"] = tuple(expand(rig, f"{key}.gpu", gpu) for gpu in table.gpu)
        return table.model_copy(update=changes)

    tables = {
        "server": filled(rig.server, "server"),
        "workers": tuple(filled(worker, rig.key_of(worker)) for worker in rig.workers),
        "production": filled(rig.production, "production") if rig.production else None,
        "ssh_args": tuple(expand(rig, "ssh_args", word) for word in rig.ssh_args),
    }
    return rig.model_copy(update=tables)


def has_variant(rig: RigConfig, name: str) -> bool:
    """Whether the rig can run this variant. An attached server is only ever the candidate."""
    if rig.server.attached:
        return name == CANDIDATE
    return name in rig.variant_names


def variants_of(rig: RigConfig) -> list[str]:
    """The rig's variants. The candidate comes first, even if it is missing: resolving it then says what to add."""
    others = [name for name in rig.variant_names if name != CANDIDATE and has_variant(rig, name)]
    return [CANDIDATE, *others]


def resolve(rig: RigConfig, request: Request) -> Launch:
    """The launch that a request means on this rig. Raises InputError for a mistake in either."""
    layers = _layers_of(rig, request)
    overrides = layering.last_overrides(layers)
    router = plan_router(rig) if rig.router and not rig.server.attached else None
    served_flags = router.models[router.served] if router else Flags()
    preset_flags = served_flags.without(["-m", *OF_THE_ROUTER])

    chosen_workers = _chosen_workers(rig, overrides.workers)
    server = _plan_process(rig, rig.server, request.variant, layers, preset_flags)
    workers = tuple(_plan_process(rig, worker, request.variant, layers, Flags()) for worker in chosen_workers)

    model_layers = layers
    if router:  # the preset's model takes the place of the rig's
        preset_model = (served_flags.value("-m") or "").replace("${", "$${")
        model_layers = [("router.", Layer(model=preset_model)), *layers[1:]]
    model_key, model_text = layering.named_model(rig, model_layers)
    model, builtin_model, stand_in = models.locate_model(rig, model_key, model_text)

    flags, env, cached = downloads.with_cached_files(rig, layers, server.flags, server.env, server.unset, model)
    server = dataclasses.replace(server, flags=flags, env=env)
    cached_model = cached.flags.value("-m")
    if cached_model and cached_model != model:
        model_key, model, builtin_model, stand_in = "args", cached_model, None, None
    if not (model or cached.problem or server.attached):
        raise InputError(f"{rig.where('model')} is missing, and no flag such as -hf names a model")

    for flag in ("--models-preset", "--models-dir"):
        if flag in server.settings:
            raise InputError(f"{rig.where('args')}: with a model, {flag} does nothing; give it as the rig's `router`")
    if router and (model_key != "router.model" or _removes_from_preset(preset_flags, server, workers)):
        # A router's command line can neither change a model nor take a preset's flag away, so its child runs alone.
        server = dataclasses.replace(server, flags=server.flags.without(_ONLY_FOR_A_ROUTER))
        router = None
    elif router:
        router = _router_of_launch(rig, request, layers, router)
        server = _with_files_of_all_models(rig, server, router)

    host_floor = rig.host_floor if overrides.host_floor is None else overrides.host_floor
    return Launch(
        rig, request, model, model_key, builtin_model, server, workers, host_floor, stand_in, router, cached.problem
    )


def _layers_of(rig: RigConfig, request: Request) -> list[KeyedLayer]:
    """The rig, the variant, the cell and the test's overrides, in that order."""
    if not has_variant(rig, request.variant):
        key = f"variants.{request.variant}"
        raise InputError(f'{rig.where(key)} is missing; add it, with bin = "FOLDER" or "builtin"')
    layers: list[KeyedLayer] = [("", rig)]
    layers.append((f"variants.{request.variant}.", rig.variants.get(request.variant, Variant())))
    if request.cell is not None:
        if request.cell not in rig.cells:
            hint = suggest(request.cell, rig.cells, "cells")
            raise InputError(f"{rig.where('cells')}: no cell {request.cell!r}; {hint}")
        layering.refuse_erased_difference(rig, request.variant, request.cell)
        layers.append((f"cells.{request.cell}.", rig.cells[request.cell]))
    layers += [("launch().", layer) for layer in request.overrides]
    return layers


def _chosen_workers(rig: RigConfig, names: Sequence[str] | None) -> list[WorkerProcess]:
    """The workers with these names, in the rig's order; all of them for None."""
    if names is None:
        return list(rig.workers)
    known = [worker.name for worker in rig.workers]
    for name in names:
        if name not in known:
            raise InputError(f"{rig.where('workers')}: no worker {name!r}; {suggest(name, known, 'workers')}")
    return [worker for worker in rig.workers if worker.name in names]


def _plan_process(
    rig: RigConfig, process: ServerProcess | WorkerProcess, variant: str, layers: list[KeyedLayer], preset_flags: Flags
) -> ProcessPlan:
    """One process's binaries, flags, environment and floor."""
    if process.attached:
        return ProcessPlan(process)
    settings = layering.merge_settings(rig, process, layers, preset_flags)
    for name in CARD_VARIABLES:
        if process.gpu and name in settings.env:
            raise InputError(f"{rig.where(rig.key_of(process))}.gpu decides which card is guarded; remove {name}")

    bin_key, bin_text = layering.named_build(rig, process, variant)
    is_builtin = expand(rig, bin_key, bin_text) == BUILTIN
    if bin_text.startswith(IMAGE_PREFIX):
        build = expand(rig, bin_key, bin_text)
    elif is_builtin:
        build = str(provision.builtin_bin(make=False))
    else:
        build = expand_path(rig, bin_key, bin_text, process.host)

    floor = layering.last_overrides(layers).floor
    if floor is None:
        floor = rig.floor if process.floor is None else process.floor

    plan = ProcessPlan(process, build, bin_key, is_builtin, settings.flags, settings.env, settings.unset, floor)
    if isinstance(process, WorkerProcess):
        return dataclasses.replace(plan, is_away_from_server=process.host != rig.server.host)
    return _finish_server(rig, plan, layers)


def _finish_server(rig: RigConfig, server: ProcessPlan, layers: list[KeyedLayer]) -> ProcessPlan:
    """Take `-m` out of a server's flags, aim it at our own workers, and give built-in models their paths."""
    flags = server.flags.without(["-m"])
    env = dict(server.env)
    if rig.workers and "LLAMA_ARG_RPC" in env:
        # llama.cpp would connect to these endpoints as well as to those of our `--rpc`.
        flags = flags.with_variables({"LLAMA_ARG_RPC": env.pop("LLAMA_ARG_RPC")})
    names = layering.worker_names_by_endpoint(rig, layers)
    if names:
        flags = Flags.parse([layering.with_worker_names(word, names) for word in flags.argv])

    flags, specs = models.with_builtin_paths(rig, flags)
    return dataclasses.replace(server, flags=flags, env=env, builtin_models=tuple(specs))


def _removes_from_preset(preset_flags: Flags, server: ProcessPlan, workers: Sequence[ProcessPlan]) -> bool:
    """Whether the launch unsets a flag of the preset, or leaves out the workers that the preset names."""
    if any(flag.name not in server.flags for flag in preset_flags):
        return True
    return not workers and "{" in (preset_flags.value("--rpc") or "")


def _router_of_launch(rig: RigConfig, request: Request, layers: list[KeyedLayer], router: RouterPlan) -> RouterPlan:
    """The router with its own command line, and its preset as this launch needs it."""
    own_flags = _plan_process(rig, rig.server, request.variant, layers, Flags()).flags
    text = layering.with_worker_names(router.text, layering.worker_names_by_endpoint(rig, layers))
    if any("--models-max" in layer.args for layer in request.overrides):
        # The router would refuse to start if more models were to load at startup than that limit.
        text = re.sub(r"(?m)^\s*load-on-startup\b.*$", "", text)
    return dataclasses.replace(router, own=own_flags, text=text)


def _with_files_of_all_models(rig: RigConfig, server: ProcessPlan, router: RouterPlan) -> ProcessPlan:
    """The server, with the files of every model that its router may load. A container must have them mounted."""
    files, specs = models.files_of_router_models(rig, router.models.values())
    return dataclasses.replace(server, builtin_models=(*server.builtin_models, *specs), more_files=tuple(files))
