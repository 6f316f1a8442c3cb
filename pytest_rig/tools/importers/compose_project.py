"""Loads compose files as compose does: variables are filled in, and `include`, `extends` and overrides are merged."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dotenv.parser import parse_stream

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.words import (
    NAME,
    open_variable,
    open_variable_or_default,
    path_from,
    split_at_colons,
    with_defaults,
)
from pytest_rig.tools.importers.yaml_tables import Table, only_document

_INTERPOLATION = re.compile(
    r"\$\$"
    rf"|\$(?P<bare_name>{NAME})"
    rf"|\$\{{(?P<name>{NAME})(?:(?P<colon>:?)(?P<operator>[-+?])(?P<operand>(?:\$\{{[^{{}}]*\}}|[^}}])*+))?\}}"
    r"|\$\{"  # one that compose cannot read
)
_LISTS_THAT_ARE_REPLACED = ("command", "entrypoint")


class EnvFile(NamedTuple):
    """An item of a service's `env_file`."""

    path: str
    is_required: bool


def load_project(sources: Sequence[Source], variables: Mapping[str, str]) -> Table:
    """Return the one table that some compose files come to. `variables` are those of the project's .env file.

    In each of its services, `environment` is a table, `env_file` a list of EnvFile, and `volumes` a list of texts.
    """
    project = Table(sources[0])
    for source in sources:
        table = _load_file(source, variables, sources[0].folder)
        for path in table.texts("include"):
            included = source.files.find(path_from(source.folder, path))
            if not included:
                raise source.refuse_missing(table.line_of("include"), path)
            own_variables = read_dotenv(source.files.at_path(path_from(included.folder, ".env")), variables)
            project = _merge_tables(project, load_project([included], {**own_variables, **variables}))
        services = table.table("services")
        services.update({name: _service_with_its_base(table, name, variables) for name in services})
        project = _merge_tables(project, table)
    return project


def read_dotenv(source: Source | None, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a .env file, whose values may use `variables` and earlier lines. Empty for no file."""
    if source is None:
        return {}
    values: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(source.text.replace("\u00a0", " "))):
        if entry.error:
            raise source.refuse(entry.original.line, "is not NAME=value")
        if not entry.key or entry.value is None:
            continue
        is_single_quoted = entry.original.string.partition("=")[2].lstrip().startswith("'")
        if is_single_quoted:
            values[entry.key] = entry.value
        else:
            values[entry.key] = _interpolate(entry.value, {**values, **variables}, source)
    return values


def _interpolate(text: str, variables: Mapping[str, str], source: Source) -> str:
    """Return the text with each $NAME and ${NAME...} filled in. One that is not in `variables` stays open."""

    def value_of(use: re.Match[str]) -> str:
        if use[0] == "$$":
            return "$"
        if use[0] == "${":
            raise source.refuse(0, "has a ${...} that compose cannot read; for a shell's own, write $${...}")
        name = use["bare_name"] or use["name"]
        operand = _interpolate(use["operand"] or "", variables, source)
        # With a colon, an empty variable counts as unset.
        is_set = bool(variables.get(name)) if use["colon"] else name in variables
        if use["operator"] == "+":
            if name not in variables:
                source.note(0, f"{name} is taken to be unset, since no .env file sets it")
            return operand if is_set else ""
        if use["operator"] == "-" and not is_set:
            # A default with blanks or quotes may be split into words later, so it cannot stay in one variable.
            if name in variables or re.search(r"[\s'\"]", operand):
                return operand
            return open_variable_or_default(name, operand)
        if name in variables:
            source.count_reread(0, variables[name])
            return variables[name]
        if name == "PWD":
            return source.folder or "."
        return open_variable(name)

    return _INTERPOLATION.sub(value_of, text)


def _load_file(source: Source, variables: Mapping[str, str], folder: str) -> Table:
    """Return one file's table, with one form for each key that has several. Its relative paths start at `folder`."""
    source.count_reread(0, "")
    table = only_document(source).map_texts(lambda text: _interpolate(text, variables, source))
    for name in table.table("services"):
        service = table.table("services", name)
        if isinstance(service.get("environment"), list):
            service["environment"] = _environment_table(service)
        if service.get("env_file"):
            service["env_file"] = [_env_file(item, folder) for item in service.as_list("env_file")]
        if service.get("volumes"):
            service["volumes"] = [_volume_text(item, folder) for item in service.as_list("volumes")]
    return table


def _environment_table(service: Table) -> Table:
    """Return a service's list of NAME=value as a table. A bare NAME has the value None."""
    environment = Table(service.source, service.line)
    for entry in service.texts("environment"):
        name, equals, value = entry.partition("=")
        environment[name] = value if equals else None
    return environment


def _env_file(item: object, folder: str) -> EnvFile:
    if isinstance(item, Table):
        return EnvFile(path_from(folder, item.text("path")), is_required=item.get("required") != "false")
    return EnvFile(path_from(folder, str(item)), is_required=True)


def _volume_text(volume: object, folder: str) -> str:
    """Return an item of `volumes` as SOURCE:TARGET, with a relative source starting at `folder`."""
    text = _short_form(volume) if isinstance(volume, Table) else str(volume)
    source, *rest = split_at_colons(text)
    if with_defaults(source).startswith("."):
        source = path_from(folder, with_defaults(source))
    return ":".join([source, *rest])


def _short_form(volume: Table) -> str:
    """Return a volume in the long syntax as SOURCE:TARGET; empty if it has no source."""
    source = volume.text("source")
    subpath = volume.table("volume").text("subpath")
    if not source:
        return ""
    if volume.get("type") == "bind" and re.match(r"\w[^:]", source):
        source = f"./{source}"  # in the short form, a bare name would be a named volume
    if subpath:
        source = f"{source}/{subpath}"
    return f"{source}:{volume.text('target')}"


def _service_with_its_base(table: Table, name: str, variables: Mapping[str, str]) -> Table:
    """Return a service of a file's table, merged with the service that it `extends`."""
    service = table.table("services", name)
    if not service.get("extends"):
        return service
    if isinstance(service["extends"], str):
        base_name = service["extends"]
    else:
        base_name = service.table("extends").text("service")
        if path := service.table("extends").text("file"):
            source = table.source.files.find(path_from(table.source.folder, path))
            if not source:
                raise table.source.refuse_missing(service.line, path)
            table = _load_file(source, variables, source.folder)
    if base_name not in table.table("services"):
        raise service.refuse("extends", f"names {base_name}, which is no service")
    return _merge_tables(_service_with_its_base(table, base_name, variables), service)


def _merge_tables(earlier: Table, later: Table) -> Table:
    """Return a new table in which `later` overrides `earlier`."""
    merged = earlier.map_texts(str)
    for key, value in later.items():
        if key in earlier and key not in later.replacing_keys:
            value = _merge_values(key, earlier[key], value)
        merged[key] = value
    # The merged table belongs to the earlier file, so lines of another file would mislead.
    if earlier.source is later.source:
        merged.key_lines = later.key_lines | earlier.key_lines
    return merged


def _merge_values(key: str, earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Table) and isinstance(later, Table):
        return _merge_tables(earlier, later)
    if isinstance(earlier, Table) and later is None:
        return earlier
    if isinstance(earlier, list) and isinstance(later, list) and key not in _LISTS_THAT_ARE_REPLACED:
        return earlier + [item for item in later if item not in earlier]
    return later
