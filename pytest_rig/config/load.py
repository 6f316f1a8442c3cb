"""rigs.toml -> frozen, validated objects."""

from __future__ import annotations

import contextlib
import dataclasses
import graphlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError

from pytest_rig.config import messages
from pytest_rig.config.extends import BadExtends, flatten
from pytest_rig.config.fields import Name, Table, Texts, suggest
from pytest_rig.config.gates import STANDARD_GATES, Gate, declared_by_user, in_order, with_needs
from pytest_rig.config.layers import IMAGE, IMAGE_PREFIX, Variant
from pytest_rig.config.rig import RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text

FORMAT = 1
_DEEPEST_KEY = 20


class GateTable(Table):
    title: str | None = None
    """What reports call it."""
    needs: Texts | None = None
    """The gates whose failure blocks it."""
    required: bool | None = None
    """Whether a release needs a result from it. By default, false for a gate of your own.

    If false, its tests count only where they exist. A standard gate keeps its own rule unless this is set.
    """


class Document(Table):
    """The file's top level. Rigs are validated one by one, once `extends` is resolved."""

    format: int = FORMAT
    gates: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")], GateTable] = Field(default_factory=dict)
    rigs: dict[Name, dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """A whole rigs.toml."""

    path: Path
    rigs: dict[str, RigConfig]
    gates: dict[str, Gate]
    """In the order in which they run."""

    def rig(self, name: str) -> RigConfig:
        if name not in self.rigs:
            raise InputError(f"{self.path}: there is no rig {name!r}; choose one of: {', '.join(self.rigs)}")
        return self.rigs[name]

    def select(self, names: str, bins: Mapping[str, str | None] | None = None) -> list[RigConfig]:
        """The rigs in a comma-separated list, with the folders given in `bins` replacing those variants' own."""
        rigs = [self.rig(name) for name in dict.fromkeys(name.strip() for name in names.split(","))]
        for variant, folder in (bins or {}).items():
            if folder:
                rigs = [_with_bin(rig, variant, folder) for rig in rigs]
        return rigs


_Process = TypeVar("_Process", ServerProcess, WorkerProcess)


def _with_bin(rig: RigConfig, name: str, folder: str) -> RigConfig:
    """The rig, with every process of one variant running a build from the command line: a folder or `image:NAME`."""
    if folder.startswith(IMAGE_PREFIX) and not re.match(IMAGE, folder.removeprefix(IMAGE_PREFIX)):
        raise InputError(f"{folder!r} names no image; write it like image:localhost/llama:b1234")
    folder = whole_path(folder).replace("${", "$${")  # the shell has filled in its variables already
    variant = rig.variants.get(name, Variant()).model_copy(update={"bin": folder, "image": None})
    changes = {
        "variants": rig.variants | {name: variant},
        "server": _without_own_build(rig.server, name),
        "workers": tuple(_without_own_build(worker, name) for worker in rig.workers),
    }
    return rig.model_copy(update=changes)


def whole_path(build: str) -> str:
    """A build from the command line, where a relative folder starts in the current one."""
    if build == "builtin" or build.startswith(("~", IMAGE_PREFIX)) or has_drive(build):
        return build
    return os.path.abspath(build)


def _without_own_build(process: _Process, variant: str) -> _Process:
    """The process without the `bin` or `image` that its own table gives for this variant."""
    folders = {name: folder for name, folder in process.bin.items() if name != variant}
    images = {name: image for name, image in process.image.items() if name != variant}
    return process.model_copy(update={"bin": folders, "image": images})


def nearest_config() -> Path:
    """The rigs.toml in the current folder or the nearest one above it. If there is none, the path where it would be."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "rigs.toml").exists():
            return folder / "rigs.toml"
    return Path("rigs.toml")


def load_config(path: Path) -> Config:
    """Read and validate a rigs.toml. Raises InputError with the place and a likely fix."""
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise InputError(f"{path}: does not exist; write one with `pytest-rig init`, or name another file")
    return parse_config(read_text(path), path)


def parse_config(text: str, path: Path) -> Config:
    """Validate the text of a rigs.toml. `path` is for messages, and relative paths start in its folder."""
    raw = _parse_toml(text, path)
    with _mistakes_at(path, text, []):
        document = Document.model_validate(raw)
    with _mistakes_at(path, text, ["gates"]):
        gates = _gates(document.gates)
    with _mistakes_at(path, text, ["rigs"]):
        if not document.rigs:
            raise ValueError("no rig is defined; add a table such as [rigs.mine]")
        tables = flatten(document.rigs, "rigs")
    # Parents come first, so that a mistake is reported in the table that holds it.
    rigs = {name: _parse_rig(path, text, name, table) for name, table in tables.items()}

    cells = [name for rig in rigs.values() for name in rig.cells]
    variants = [name for rig in rigs.values() for name in rig.variant_names]
    for rig in rigs.values():
        rig.know_names({"cell": cells, "variant": variants})
    return Config(path, {name: rigs[name] for name in document.rigs}, gates)


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    """The file as plain values, if it is TOML in our format."""
    try:
        raw = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise messages.syntax_error(path, text, error) from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply to be a rigs.toml") from None
    except ValueError:
        raise InputError(f"{path}: holds a number that is too long to be read") from None
    for key in _garbled_keys(raw, ()):
        problem = "a backslash in double quotes became a control character; use single quotes, as in 'D:\\new'"
        raise messages.value_error(path, text, key, problem)

    given_format = raw.get("format", FORMAT)
    if given_format == str(FORMAT):
        raise messages.value_error(path, text, ["format"], "write format = 1, without quotes")
    if given_format != FORMAT:
        problem = f"this pytest-rig reads format {FORMAT}, not {given_format!r}; upgrade it, or write format = 1"
        raise messages.value_error(path, text, ["format"], problem)
    return raw


def _parse_rig(path: Path, text: str, name: str, table: dict[str, Any]) -> RigConfig:
    """Validate one rig, into which the rig that it extends is already merged."""
    for our_key in ("name", "file"):
        if our_key in table:
            problem = "unknown key; a rig is named by its table, as in [rigs.mine]"
            raise messages.value_error(path, text, ["rigs", name, our_key], problem)
    if isinstance(table.get("cells"), dict):
        with _mistakes_at(path, text, ["rigs", name, "cells"]):
            table = table | {"cells": flatten(table["cells"], "cells")}
    with _mistakes_at(path, text, ["rigs", name]):
        return RigConfig.model_validate(table | {"name": name, "file": path})


@contextlib.contextmanager
def _mistakes_at(path: Path, text: str, key: messages.Key) -> Iterator[None]:
    """Turn what validating the table at `key` raises into an InputError with the file and the line."""
    try:
        yield
    except ValidationError as error:
        raise messages.validation_error(path, text, key, error) from None
    except BadExtends as error:
        raise messages.value_error(path, text, [*key, error.name, "extends"], str(error)) from None
    except ValueError as error:
        raise messages.value_error(path, text, key, str(error)) from None
    except RecursionError:
        raise messages.value_error(path, text, key, "this chain of `extends` is too long") from None


def _garbled_keys(value: Any, key: tuple[str | int, ...]) -> Iterator[messages.Key]:
    """Yield the key of each string in which a backslash has become a control character.

    The path "D:\\tmp\\new.gguf" is valid TOML, with a tab and a newline in it.
    """
    if isinstance(value, dict | list) and len(key) < _DEEPEST_KEY:
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for name, child in children:
            yield from _garbled_keys(child, (*key, name))
    elif isinstance(value, str):
        is_path = key[-1] in ("model", "bin", "source") or key[-2:-1] == ("bin",)
        # Other text may hold tabs and newlines, but hardly right after a drive letter.
        pattern = r"[\0-\x1f]" if is_path else r"[\0\b\f]|(?:^|[ =])[A-Z]:[\t\n\r]\S"
        if re.search(pattern, value):
            yield key


def _gates(tables: Mapping[str, GateTable]) -> dict[str, Gate]:
    """The standard gates with the user's tables applied, in the order in which they run."""
    gates = dict(STANDARD_GATES)
    for name, table in tables.items():
        gates[name] = declared_by_user(gates.get(name, Gate(name)), table.title, table.needs, table.required)
    for name, gate in gates.items():
        for need in gate.needs:
            if need not in gates:
                raise ValueError(f"{name} needs {need!r}, which is no gate; {suggest(need, gates, 'gates')}")
    try:
        deciding = [name for name, gate in gates.items() if gate.decides]
        for name in deciding:
            # A gate that decides needs every gate that does not itself need it.
            ordered = {other: gates[other] for other in in_order(gates)}
            needs = tuple(other for other in gates if name not in with_needs(ordered, [other]))
            gates[name] = dataclasses.replace(gates[name], needs=needs)
        return {name: gates[name] for name in in_order(gates)}
    except graphlib.CycleError as error:
        raise ValueError(f"gates need each other in a circle: {' -> '.join(error.args[1][::-1])}") from None
