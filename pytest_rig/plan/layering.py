"""Merges the layers of a launch (rig, process, variant, cell, test) into its model, binaries, flags and variables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.config.layers import IMAGE_PREFIX, Layer, Overrides, Variant
from pytest_rig.config.rig import CANDIDATE, CONTROL, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import expand
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama import model_cache
from pytest_rig.llama.flags import Flags

KeyedLayer = tuple[str, Layer]
"""A layer after the start of its keys in rigs.toml, such as "cells.c.", which error messages need."""


@dataclass(frozen=True)
class Settings:
    """What the layers give one process."""

    flags: Flags
    env: dict[str, str]
    unset: tuple[str, ...]
    """Every flag and variable that some layer unsets."""


def parse_flags(rig: RigConfig, key: str, words: Iterable[str], *, worker: bool = False) -> Flags:
    """The arguments at this key of rigs.toml as flags, with `${NAME}` filled in."""
    try:
        return Flags.parse([expand(rig, key, word) for word in words], worker=worker)
    except ValueError as error:
        raise InputError(f"{rig.where(key)}: {error}") from None


def merge_settings(
    rig: RigConfig, process: ServerProcess | WorkerProcess, layers: Sequence[KeyedLayer], preset_flags: Flags
) -> Settings:
    """Apply the layers in order. The first is the rig's, and the process's own table comes right after it.

    A server's `preset_flags` lie under the flags of those two, so only a later layer can unset one.
    """
    is_worker = isinstance(process, WorkerProcess)
    if is_worker:
        own_layer = Layer(env=process.env, worker_args=process.args)
    else:
        own_layer = Layer(env=process.env, args=process.args)

    flags = Flags(worker=is_worker)
    env: dict[str, str] = {}
    unset: list[str] = []
    for prefix, layer in (layers[0], (f"{rig.key_of(process)}.", own_layer), *layers[1:]):
        flags = _edited_flags(rig, flags, prefix, layer)
        if layer is own_layer and not is_worker:
            flags = preset_flags.then(flags)

        variables = layer.env | layer.worker_env if is_worker else layer.env
        for name, text in variables.items():
            env[name] = expand(rig, f"{prefix}env.{name}", text)
        for edits in layer.edits:
            unset += edits.unset
            env = {name: text for name, text in env.items() if name not in edits.unset}
    return Settings(flags, env, tuple(unset))


def _edited_flags(rig: RigConfig, flags: Flags, prefix: str, layer: Layer) -> Flags:
    """The flags after one layer has unset and added its own."""
    for edits in layer.edits:
        if flags.worker:
            # A short flag such as -c means something else to a worker, so only long ones are taken from it.
            removed = [name for name in edits.unset if name.startswith("--")]
            added = parse_flags(rig, f"{prefix}worker_args", edits.worker_args, worker=True)
        else:
            removed = [name for name in edits.unset if name.startswith("-")]
            added = parse_flags(rig, f"{prefix}args", edits.args)
        flags = flags.without(removed).then(added)
    return flags


def last_overrides(layers: Sequence[KeyedLayer]) -> Overrides:
    """The `workers`, `floor` and `host_floor` of the last cell or test that sets each. None where none does."""
    values = {}
    for _, layer in layers:
        if isinstance(layer, Overrides):
            values.update(layer.model_dump(include={"workers", "floor", "host_floor"}, exclude_none=True))
    return Overrides.model_construct(**values)


def named_model(rig: RigConfig, layers: Sequence[KeyedLayer]) -> tuple[str, str]:
    """The key and the text of the last `model` or `-m` in the layers."""
    key = "model"
    text = ""
    for prefix, layer in layers:
        if layer.model:
            key = f"{prefix}model"
            text = layer.model
        for edits in layer.edits:
            if from_flag := parse_flags(rig, f"{prefix}args", edits.args).value("-m"):
                key = f"{prefix}args"
                text = from_flag
    return key, text


def last_model_source(rig: RigConfig, layers: Sequence[KeyedLayer]) -> tuple[bool, bool]:
    """Whether the last layer that chooses the model names a file, and whether it names a download such as `-hf`.

    The first layer is taken to do both, since the server's own table and a preset belong to it.
    """
    for prefix, layer in reversed(layers[1:]):
        flags = Flags()
        for edits in layer.edits:
            flags = flags.then(parse_flags(rig, f"{prefix}args", edits.args))
        has_file = bool(layer.model) or "-m" in flags
        has_download = any(name in flags.with_variables(layer.env) for name in model_cache.MODEL_FLAGS)
        if has_file or has_download:
            return has_file, has_download
    return True, True


def named_build(rig: RigConfig, process: ServerProcess | WorkerProcess, variant: str) -> tuple[str, str]:
    """The key and the text that name a process's binaries in a variant: a folder, "builtin" or `image:NAME`."""
    if variant in process.bin:
        return f"{rig.key_of(process)}.bin.{variant}", process.bin[variant]
    if variant in process.image:
        return f"{rig.key_of(process)}.image.{variant}", IMAGE_PREFIX + process.image[variant]
    table = rig.variants.get(variant, Variant())
    if table.image:
        return f"variants.{variant}.image", IMAGE_PREFIX + table.image
    if table.bin:
        return f"variants.{variant}.bin", table.bin
    if variant == CONTROL:
        return named_build(rig, process, CANDIDATE)
    where = rig.where(f"variants.{variant}.bin")
    raise InputError(f'{where} is missing; name the folder of binaries, or "builtin"')


def worker_names_by_endpoint(rig: RigConfig, layers: Sequence[KeyedLayer]) -> dict[str, str]:
    """The names of the rig's own workers, by each HOST:PORT at which production's server may know them."""
    names = {}
    for worker in rig.workers:
        if worker.attached:
            continue
        flags = merge_settings(rig, worker, layers, Flags()).flags
        port = flags.number("--port") or worker.port
        addresses = [worker.address, flags.value("--host"), (worker.host or "").rpartition("@")[2]]
        if worker.host == rig.server.host:
            addresses += ["127.0.0.1", "localhost"]
        for address in addresses:
            if address and port:
                names[f"{address}:{port}"] = worker.name
    return names


def with_worker_names(text: str, names_by_endpoint: Mapping[str, str]) -> str:
    """Replace each of these endpoints with `{NAME}`, so that the server finds our worker and not production's."""
    for endpoint, name in names_by_endpoint.items():
        text = re.sub(rf"(?<![\w.-]){re.escape(endpoint)}(?!\d)", f"{{{name}}}", text)
    return text


def refuse_erased_difference(rig: RigConfig, variant: str, cell_name: str) -> None:
    """Raise InputError if the cell overrides something that the variant sets, unless the cell sweeps it."""
    cell = rig.cells[cell_name]
    set_by_variant = _names_set(rig, f"variants.{variant}", rig.variants.get(variant, Variant()))
    set_by_cell = _names_set(rig, f"cells.{cell_name}", cell)
    if cell.sweep and cell.sweep.flag:
        set_by_cell.discard(Flags().name_of(cell.sweep.flag))
    erased = sorted(set_by_variant & set_by_cell)
    if erased:
        raise InputError(
            f"{rig.where(f'cells.{cell_name}')} overrides {erased[0]}, which variant {variant!r} sets, and so erases "
            "the difference under test; take it out of the cell, or make it the cell's `sweep`"
        )


def _names_set(rig: RigConfig, key: str, layer: Layer) -> set[str]:
    """The names of all that a layer sets or unsets: flags, variables and the model."""
    names = {*layer.env, *layer.worker_env}
    if layer.model:
        names.add("the model")
    for edits in layer.edits:
        flags = parse_flags(rig, f"{key}.args", edits.args)
        for flag in flags:
            # A cell's repeatable flag only adds to the variant's, so it erases nothing.
            if isinstance(layer, Variant) or not flags.adds_up(flag.name):
                names.add(flag.name)
        names.update(flags.name_of(name) for name in edits.unset)
        for flag in parse_flags(rig, key, edits.worker_args, worker=True):
            names.add(f"the workers' {flag.name}")
    return names
