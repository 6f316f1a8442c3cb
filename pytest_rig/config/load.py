"""rigs.toml -> frozen, validated objects."""

from __future__ import annotations

import dataclasses
import graphlib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from pytest_rig.config import messages
from pytest_rig.config.extends import BadExtends, flatten
from pytest_rig.config.fields import Name, Table, Texts, suggest
from pytest_rig.config.gates import STANDARD_GATES, Gate, declared_by_user, in_order, with_needs
from pytest_rig.config.layers import IMAGE, IMAGE_PREFIX, Variant
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import read_text

FORMAT = 1
_DEEPEST = 20


class GateTable(Table):
    title: str | None = None
    needs: Texts | None = None
    required: bool | None = None
    """Whether a release is not shown without a result from this gate."""


class Document(Table):
    """The file's top level. Rigs are validated one by one, once `extends` is resolved."""

    format: int = FORMAT
    gates: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")], GateTable] = Field(default_factory=dict)
    rigs: dict[Name, dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Config:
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


def _with_bin(rig: RigConfig, name: str, folder: str) -> RigConfig:
    if folder.startswith(IMAGE_PREFIX) and not re.match(IMAGE, folder.removeprefix(IMAGE_PREFIX)):
        raise InputError(f"{folder!r} names no image; write it like image:localhost/llama:b1234")
    if folder != "builtin" and not folder.startswith(("~", IMAGE_PREFIX)) and not has_drive(folder):
        folder = os.path.abspath(folder)
    variant = rig.variants.get(name, Variant()).model_copy(update={"bin": folder.replace("${", "$${"), "image": None})

    def others(builds: Mapping[str, str]) -> dict[str, str]:
        return {key: own for key, own in builds.items() if key != name}

    server, *workers = (p.model_copy(update={"bin": others(p.bin), "image": others(p.image)}) for p in rig.processes)
    changes = {"variants": rig.variants | {name: variant}, "server": server, "workers": tuple(workers)}
    return rig.model_copy(update=changes)


def nearest_config() -> Path:
    places = (folder / "rigs.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    return next(filter(Path.exists, places), Path("rigs.toml"))


def load_config(path: Path) -> Config:
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise InputError(f"{path}: does not exist; write one with `pytest-rig init`, or name another file")
    return parse_config(read_text(path), path)


def parse_config(text: str, path: Path) -> Config:
    try:
        raw = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise messages.syntax_error(path, text, error) from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply to be a rigs.toml") from None
    except ValueError:
        raise InputError(f"{path}: holds a number that is too long to be read") from None
    if garbled := next(_garbled(raw, ()), None):
        problem = "a backslash in double quotes became a control character; use single quotes, as in 'D:\\new'"
        raise messages.value_error(path, text, garbled, problem)
    if raw.get("format", FORMAT) != FORMAT:
        problem = f"this pytest-rig reads format {FORMAT}, not {raw['format']!r}; upgrade it, or write format = 1"
        problem = "write format = 1, without quotes" if raw["format"] == str(FORMAT) else problem
        raise messages.value_error(path, text, ["format"], problem)

    key: list[str] = []
    try:
        document = Document.model_validate(raw)
        key = ["gates"]
        gates = _gates(document.gates)
        key = ["rigs"]
        if not document.rigs:
            raise ValueError("no rig is defined; add a table such as [rigs.mine]")
        rigs = {}
        for name, table in flatten(document.rigs, "rigs").items():
            if "name" in table or "file" in table:
                key = ["rigs", name, "name" if "name" in table else "file"]
                raise ValueError("unknown key; a rig is named by its table, as in [rigs.mine]")
            key = ["rigs", name, "cells"]
            if isinstance(table.get("cells"), dict):
                table = table | {"cells": flatten(table["cells"], "cells")}
            key = ["rigs", name]
            rigs[name] = RigConfig.model_validate(table | {"name": name, "file": path})
    except ValidationError as error:
        raise messages.validation_error(path, text, key, error) from None
    except BadExtends as error:
        raise messages.value_error(path, text, [*key, error.name, "extends"], str(error)) from None
    except ValueError as error:
        raise messages.value_error(path, text, key, str(error)) from None
    except RecursionError:
        raise messages.value_error(path, text, key, "this chain of `extends` is too long") from None
    cells = [name for rig in rigs.values() for name in rig.cells]
    variants = [name for rig in rigs.values() for name in rig.variant_names]
    for rig in rigs.values():
        rig.know_names({"cell": cells, "variant": variants})
    return Config(path, {name: rigs[name] for name in document.rigs}, gates)


def _garbled(value: Any, key: tuple[str | int, ...]) -> Iterator[messages.Key]:
    """The path "D:\\tmp\\new.gguf" is valid TOML, with a tab and a newline in it."""
    if isinstance(value, dict | list) and len(key) < _DEEPEST:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _garbled(each, (*key, name))
    elif isinstance(value, str):
        is_path = key[-1] in ("model", "bin", "source") or key[-2:-1] == ("bin",)
        if re.search(r"[\0-\x1f]" if is_path else r"[\0\b\f]|(?:^|[ =])[A-Z]:[\t\n\r]\S", value):
            yield key


def _gates(tables: Mapping[str, GateTable]) -> dict[str, Gate]:
    gates = dict(STANDARD_GATES)
    for name, table in tables.items():
        gates[name] = declared_by_user(gates.get(name, Gate(name)), table.title, table.needs, table.required)
    for name, gate in gates.items():
        for need in gate.needs:
            if need not in gates:
                raise ValueError(f"{name} needs {need!r}, which is no gate; {suggest(need, gates, 'gates')}")
    try:
        for name in (name for name, gate in gates.items() if gate.decides):
            ordered = {each: gates[each] for each in in_order(gates)}
            needs = tuple(each for each in gates if name not in with_needs(ordered, [each]))
            gates[name] = dataclasses.replace(gates[name], needs=needs)
        return {name: gates[name] for name in in_order(gates)}
    except graphlib.CycleError as error:
        raise ValueError(f"gates need each other in a circle: {' -> '.join(error.args[1][::-1])}") from None
