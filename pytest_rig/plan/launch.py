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
from pytest_rig.config.layers import IMAGE_PREFIX, FlagEdits, Layer, Overrides, Sizes, Switch, Tolerances, Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, CONTROL, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import Finding, InputError, RigFault
from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.router import OF_THE_ROUTER, RouterPlan, plan_router

BUILTIN = "builtin"
_CHOOSE_CARDS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


_ONLY_FOR_A_ROUTER = ("--models-max", "--models-autoload")


def fingerprint(value: object) -> str:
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
        """`own` takes the keys of `LaunchOptions`."""
        try:
            overrides = (*switches, *([Overrides.model_validate(own)] if own else []))
        except ValidationError as error:
            first = error.errors()[0]
            key = first.get("ctx", {}).get("key") or first["loc"][0]
            raise InputError(f"launch({key}=...): {first['msg'].removeprefix('Value error, ')}") from None
        chosen = [switch.variant for switch in overrides if isinstance(switch, Switch) and switch.variant]
        return cls(variant or (chosen[-1] if chosen else CANDIDATE), cell, overrides)


@dataclass(frozen=True)
class ProcessPlan:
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
    """Those that it may read, and its command line does not name."""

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
        """Of an attached worker."""
        return getattr(self.config, "endpoint", None) or ""

    @property
    def settings(self) -> Flags:
        """The flags, with those that the environment stands for."""
        return self.flags.with_variables(self.env)

    @property
    def left_to_fit(self) -> list[str]:
        """What llama.cpp's `--fit` may choose."""
        return [flag for flag in ("-c", "-ngl") if self.settings.value(flag) in (None, "auto", "-1")]

    @property
    def has_managed_memory(self) -> bool:
        """ggml looks only at whether the variable is set."""
        return "GGML_CUDA_ENABLE_UNIFIED_MEMORY" in self.env


@dataclass(frozen=True)
class Launch:
    rig: RigConfig
    request: Request
    model: str
    model_key: str
    builtin_model: str | None
    server: ProcessPlan
    workers: tuple[ProcessPlan, ...]
    host_floor: int
    stand_in: str | None = None
    """Why another model runs than the one that the rig names."""
    router: RouterPlan | None = None
    """With one, `server` is the child that serves the model under test."""

    @property
    def variant(self) -> str:
        return self.request.variant

    @property
    def cell(self) -> str | None:
        return self.request.cell

    @property
    def is_plain(self) -> bool:
        """The rig's own launch, which neither a cell nor a test has changed."""
        return self.cell is None and not self.request.overrides

    @property
    def owned(self) -> list[ProcessPlan]:
        return [process for process in (self.server, *self.workers) if not process.attached]

    @property
    def sizes(self) -> Sizes:
        return self.rig.sizes_of(self.cell)

    @property
    def tolerances(self) -> Tolerances:
        return self.rig.variants.get(self.variant, Variant()).tolerances

    @property
    def speaks(self) -> bool:
        """False for random weights, whose text means nothing."""
        return not (self.builtin_model and provision.is_random(self.builtin_model))

    @property
    def recalls(self) -> bool:
        return not self.builtin_model or provision.can_recall(self.builtin_model)

    def in_every_variant(self, holds: Callable[[Flags], object]) -> bool:
        """Then it is how the owner runs the server. What only some variants have is the change under test."""
        others = (resolve(self.rig, dataclasses.replace(self.request, variant=name)) for name in variants_of(self.rig))
        return bool(holds(self.server.settings)) and all(holds(each.server.settings) for each in others)

    @property
    def is_uncached_by_design(self) -> bool:
        return self.in_every_variant(lambda flags: flags.switch("--cache-prompt") is False)

    @property
    def builtin_models(self) -> list[str]:
        """With those that its flags name, such as a projector."""
        return [*filter(None, [self.builtin_model]), *self.server.builtin_models]

    @property
    def shape(self) -> str:
        """Equal for launches that differ at most in where their binaries are."""
        processes = [(p.name, p.host, p.config.gpu, p.flags.argv, p.env, p.unset) for p in (self.server, *self.workers)]
        return fingerprint([self.model, processes, *([self.router.text, self.router.served] if self.router else [])])

    @property
    def key(self) -> str:
        """Equal for launches of which one can stand in for the other."""
        return fingerprint([self.variant, self.shape, self.host_floor, [(p.bin, p.floor) for p in self.owned]])

    def is_twin_of(self, other: Launch) -> bool:
        return self.shape == other.shape and [p.bin for p in self.owned] == [p.bin for p in other.owned]

    def fault(self, *findings: Finding) -> RigFault:
        """What goes wrong with the baseline says nothing about the candidate."""
        findings = tuple(
            dataclasses.replace(each, variant=self.variant if self.is_plain else None) for each in findings
        )
        if self.variant != BASELINE:
            return RigFault(*findings)
        return RigFault(*(dataclasses.replace(f, message=f"baseline: {f.message}", blameless=True) for f in findings))

    def __str__(self) -> str:
        return self.variant + (f", cell {self.cell}" if self.cell else "")


def with_variables(rig: RigConfig) -> RigConfig:
    """The rig with its hosts and addresses filled in. The rest is resolved launch by launch."""

    def filled(table: Any, key: str) -> Any:
        names = ("host", "address", "url", "endpoint", "api_key", "health")
        texts = {
            name: expand(rig, f"{key}.{name}", text) or None for name in names if (text := getattr(table, name, ""))
        }
        gpus = {"gpu": tuple(expand(rig, f"{key}.gpu", gpu) for gpu in table.gpu)} if hasattr(table, "gpu") else {}
        return table.model_copy(update=texts | gpus)

    changes = {
        "server": filled(rig.server, "server"),
        "workers": tuple(filled(worker, f"workers[{n}]") for n, worker in enumerate(rig.workers)),
        "production": rig.production and filled(rig.production, "production"),
        "ssh_args": tuple(expand(rig, "ssh_args", word) for word in rig.ssh_args),
    }
    return rig.model_copy(update=changes)


def has_variant(rig: RigConfig, name: str) -> bool:
    if rig.server.attached:
        return name == CANDIDATE
    return name in rig.variant_names


def variants_of(rig: RigConfig) -> list[str]:
    """The candidate comes first, even if it is missing: resolving it then says what to add."""
    others = (name for name in rig.variant_names if has_variant(rig, name))
    return list(dict.fromkeys([CANDIDATE, *others]))


def resolve(rig: RigConfig, request: Request) -> Launch:
    if not has_variant(rig, request.variant):
        key = f"variants.{request.variant}"
        raise InputError(f'{rig.where(key)} is missing; add it, with bin = "FOLDER" or "builtin"')
    if request.cell is not None and request.cell not in rig.cells:
        raise InputError(f"{rig.where('cells')}: no cell {request.cell!r}; {suggest(request.cell, rig.cells, 'cells')}")
    layers: list[tuple[str, Layer]] = [("", rig)]
    layers.append((f"variants.{request.variant}.", rig.variants.get(request.variant, Variant())))
    if request.cell is not None:
        _refuse_erased_difference(rig, request.variant, request.cell)
        layers.append((f"cells.{request.cell}.", rig.cells[request.cell]))
    layers += [("launch().", layer) for layer in request.overrides]

    router = plan_router(rig) if rig.router and not rig.server.attached else None
    served = router.models[router.served] if router else Flags()
    under = served.without(["-m", *OF_THE_ROUTER])

    def last(name: str) -> Any:
        values = (getattr(layer, name) for _, layer in reversed(layers) if isinstance(layer, Overrides))
        return next((value for value in values if value is not None), None)

    chosen = last("workers")
    for name in chosen or ():
        if name not in (names := [worker.name for worker in rig.workers]):
            raise InputError(f"{rig.where('workers')}: no worker {name!r}; {suggest(name, names, 'workers')}")
    server, *workers = (
        _plan(rig, process, request.variant, layers, last("floor"), under)
        for process in rig.processes
        if process is rig.server or chosen is None or process.name in chosen
    )
    host_floor = rig.host_floor if last("host_floor") is None else last("host_floor")
    of_the_router = ("router.", Layer(model=str(served.value("-m")).replace("${", "$${")))
    path, key, spec = _model(rig, [of_the_router, *layers[1:]] if router else layers, server)
    spec, why = provision.stand_in(spec or "") or (spec, None)
    path = str(provision.builtin_model(spec, make=False)) if spec and why else path
    if stray := [flag for flag in ("--models-preset", "--models-dir") if flag in server.settings]:
        raise InputError(f"{rig.where('args')}: with a model, {stray[0]} does nothing; give it as the rig's `router`")
    if router and (key != "router.model" or _undoes(served, server, workers)):
        server, router = dataclasses.replace(server, flags=server.flags.without(_ONLY_FOR_A_ROUTER)), None
    elif router:
        router = dataclasses.replace(router, own=_plan(rig, rig.server, request.variant, layers, None, Flags()).flags)
        if any("--models-max" in layer.args for layer in request.overrides):  # it would refuse to start more
            router = dataclasses.replace(router, text=re.sub(r"(?m)^\s*load-on-startup\b.*$", "", router.text))
        server = _with_siblings(rig, server, router)
    return Launch(rig, request, path, key, spec, server, tuple(workers), host_floor, why, router)


def _undoes(served: Flags, server: ProcessPlan, workers: Sequence[ProcessPlan]) -> bool:
    """A router's command line cannot take a preset's flag away, so such a launch is its child's, run alone."""
    is_gone = any(flag.name not in server.flags for flag in served.without(["-m", *OF_THE_ROUTER]))
    return is_gone or ("{" in (served.value("--rpc") or "") and not workers)


def _with_siblings(rig: RigConfig, server: ProcessPlan, router: RouterPlan) -> ProcessPlan:
    named = [path for flags in router.models.values() for _, path in paths.named(flags, paths.READ)]
    specs = [path.removeprefix(f"{BUILTIN}:") for path in named if path.startswith(f"{BUILTIN}:")]
    files = [
        *(path for path in named if not path.startswith(f"{BUILTIN}:")),
        *(_builtin_path(rig, "router", s) for s in specs),
    ]
    more = tuple(each for path in files for each in paths.shards(path))
    return dataclasses.replace(server, builtin_models=(*server.builtin_models, *specs), more_files=more)


def _model(rig: RigConfig, layers: list[tuple[str, Layer]], server: ProcessPlan) -> tuple[str, str, str | None]:
    key, text = "model", ""
    for prefix, layer in layers:
        key, text = (f"{prefix}model", layer.model) if layer.model else (key, text)
        for edits in layer.edits:
            if flag := _parse(rig, f"{prefix}args", edits.args).value("-m"):
                key, text = f"{prefix}args", flag
    spec = expand(rig, key, text)
    if not spec.startswith(f"{BUILTIN}:"):
        return spec and expand_path(rig, key, text, server.host), key, None
    spec = spec.removeprefix(f"{BUILTIN}:")
    return _builtin_path(rig, key, spec), key, spec


def _builtin_path(rig: RigConfig, key: str, spec: str) -> str:
    try:
        return str(provision.builtin_model(spec, make=False))
    except InputError as error:
        raise InputError(f"{rig.where(key)}: {error}") from None


def _parse(rig: RigConfig, key: str, words: Iterable[str], *, worker: bool = False) -> Flags:
    try:
        return Flags.parse([expand(rig, key, word) for word in words], worker=worker)
    except ValueError as error:
        raise InputError(f"{rig.where(key)}: {error}") from None


def _plan(
    rig: RigConfig,
    process: ServerProcess | WorkerProcess,
    variant: str,
    layers: list[tuple[str, Layer]],
    floor: int | None,
    under: Flags,
) -> ProcessPlan:
    """`under` are a preset's flags. They lie under the rig's own, and only a later layer can unset one."""
    if process.attached:
        return ProcessPlan(process)
    worker = isinstance(process, WorkerProcess)
    own_key = f"{rig.key_of(process)}."
    own = Layer(env=process.env, **{"worker_args" if worker else "args": process.args})  # type: ignore[arg-type]
    flags, env, unset = Flags(worker=worker), dict[str, str](), list[str]()
    for prefix, layer in (layers[0], (own_key, own), *layers[1:]):
        for edits in layer.edits:
            # A short flag such as -c means something else to a worker.
            gone = [name for name in edits.unset if name.startswith("--" if worker else "-")]
            key, words = ("worker_args", edits.worker_args) if worker else ("args", edits.args)
            flags = flags.without(gone).then(_parse(rig, prefix + key, words, worker=worker))
            unset += edits.unset
        flags = under.then(flags) if layer is own and not worker else flags
        for name, text in (layer.env | (layer.worker_env if worker else {})).items():
            env[name] = expand(rig, f"{prefix}env.{name}", text)
        env = {name: text for name, text in env.items() if not any(name in edits.unset for edits in layer.edits)}
    if process.gpu and (choosing := [name for name in _CHOOSE_CARDS if name in env]):
        raise InputError(f"{rig.where(own_key + 'gpu')} decides which card is guarded; remove {choosing[0]}")

    key, folder = _bin(rig, process, own_key, variant)
    is_builtin = expand(rig, key, folder) == BUILTIN
    if folder.startswith(IMAGE_PREFIX):
        folder = expand(rig, key, folder)
    else:
        folder = str(provision.builtin_bin(make=False)) if is_builtin else expand_path(rig, key, folder, process.host)
    floor = next(size for size in (floor, process.floor, rig.floor) if size is not None)
    flags = flags if worker else flags.without(["-m"])
    specs = {
        flag: value for flag in ("--mmproj", "-md") if (value := flags.value(flag) or "").startswith(f"{BUILTIN}:")
    }
    for flag, value in specs.items():
        specs[flag] = value.removeprefix(f"{BUILTIN}:")
        flags = flags.then(Flags.parse([flag, _builtin_path(rig, "args", specs[flag])]))
    return ProcessPlan(process, folder, key, is_builtin, flags, env, tuple(unset), floor, tuple(specs.values()))


def _bin(rig: RigConfig, process: ServerProcess | WorkerProcess, own_key: str, variant: str) -> tuple[str, str]:
    if variant in process.bin:
        return f"{own_key}bin.{variant}", process.bin[variant]
    if variant in process.image:
        return f"{own_key}image.{variant}", IMAGE_PREFIX + process.image[variant]
    if image := rig.variants.get(variant, Variant()).image:
        return f"variants.{variant}.image", IMAGE_PREFIX + image
    if folder := rig.variants.get(variant, Variant()).bin:
        return f"variants.{variant}.bin", folder
    if variant == CONTROL:
        return _bin(rig, process, own_key, CANDIDATE)
    raise InputError(f'{rig.where(f"variants.{variant}.bin")} is missing; name the folder of binaries, or "builtin"')


def _names_set(rig: RigConfig, key: str, layer: Layer) -> set[str]:
    def names(edits: FlagEdits) -> Iterable[str]:
        flags = _parse(rig, f"{key}.args", edits.args)
        yield from (flag.name for flag in flags if not flags.adds_up(flag.name) or isinstance(layer, Variant))
        yield from (flags.name_of(name) for name in edits.unset)
        yield from (f"the workers' {flag.name}" for flag in _parse(rig, key, edits.worker_args, worker=True))

    flags = {name for edits in layer.edits for name in names(edits)}
    return flags | {*layer.env, *layer.worker_env, *(["the model"] if layer.model else [])}


def _refuse_erased_difference(rig: RigConfig, variant: str, name: str) -> None:
    cell = rig.cells[name]
    swept = {Flags().name_of(cell.sweep.flag)} if cell.sweep and cell.sweep.flag else set()
    own = _names_set(rig, f"variants.{variant}", rig.variants.get(variant, Variant()))
    if erased := sorted(own & _names_set(rig, f"cells.{name}", cell) - swept):
        raise InputError(
            f"{rig.where(f'cells.{name}')} overrides {erased[0]}, which variant {variant!r} sets, and so erases the "
            "difference under test; take it out of the cell, or make it the cell's `sweep`"
        )
