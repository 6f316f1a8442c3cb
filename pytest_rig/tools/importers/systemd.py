"""The commands of systemd's services. Podman's quadlets are units too, and are handed on to `quadlet`.

Settings may come in any order. Specifiers such as %h and %i, Environment, EnvironmentFile, WorkingDirectory, drop-ins
and the output of `systemctl cat` are understood. RootDirectory and BindPaths are refused, as they hide where a path is.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from pytest_rig.tools.importers import quadlet
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Service, Statement
from pytest_rig.tools.importers.systemd_syntax import Setting
from pytest_rig.tools.importers.systemd_unit import HOME, LoadedUnit

_KEYS_THAT_MOVE_PATHS = ("RootDirectory", "RootImage", "BindPaths", "BindReadOnlyPaths")
_RESOURCE_LIMIT = re.compile(
    r"CPU[A-Z]\w+|Allowed\w+|NUMA\w+|Memory(Max|High|SwapMax|Limit)|Nice|LimitMEMLOCK|DeviceAllow"
)
_PARTS_OF_A_QUADLET = (".pod", ".volume", ".network", ".image", ".build")
"""The suffixes of files that run nothing themselves, and are read when a .container file names them."""
_EXEC_PREFIXES = "@-:+!"


def statements(sources: Sequence[Source]) -> Iterator[Statement]:
    """Yield the commands of all the given units, each with the drop-ins that belong to it."""
    units = []
    drop_ins = []
    for source in sources:
        if source.path.suffix in _PARTS_OF_A_QUADLET:
            source.is_included = True
        elif source.path.suffix == ".conf":
            drop_ins.append(source)
        else:
            units.append(source)
    units = units or _units_beside(drop_ins)
    if drop_ins and not units:
        units = [drop_ins.pop(0)]
        units[0].note(0, "if this is a drop-in, give its unit too: that may set more")

    loose = [source for source in drop_ins if not re.search(r"\.(service|container)\.d$", source.folder)]
    if loose and len(units) > 1:
        raise loose[0].refuse(0, "which unit this drop-in belongs to is not known; put it in a folder NAME.service.d")
    for source in units:
        yield from _unit_statements(LoadedUnit(source, drop_ins, loose))


def _units_beside(drop_ins: list[Source]) -> list[Source]:
    """Return the file NAME.service beside each folder NAME.service.d that holds one of the drop-ins."""
    units = []
    for drop_in in drop_ins:
        if drop_in.folder.endswith(".d"):
            unit = drop_in.files.at_path(drop_in.folder.removesuffix(".d"))
            if unit and unit not in units:
                units.append(unit)
    return units


def _unit_statements(unit: LoadedUnit) -> Iterator[Statement]:
    settings = unit.settings
    _check_settings(unit)
    place = Statement(unit.source, env=unit.env, folder=_working_folder(unit), service=_controls(unit))
    if not unit.is_user_unit:
        user = settings.last("User")
        place.user = (unit.value_of(user) if user else "") or "root"
    if not place.service:
        place.note("no `production` is proposed, since the file's name does not tell the service's")
    if settings.keys(quadlet.SECTION):
        yield from quadlet.statements(unit, place)
        return
    starts = settings.all("ExecStart")
    if len(starts) > 1 and settings.value("Type") != "oneshot":
        raise starts[1].refuse("comes twice, which systemd refuses; an empty ExecStart= clears the first")
    for setting in settings.all("ExecStartPre") + starts:
        for words in _commands_in(unit, setting):
            yield dataclasses.replace(place, source=setting.source, line=setting.line, words=words)


def _check_settings(unit: LoadedUnit) -> None:
    """Refuse the settings that hide the launch or its paths, and note the resource limits, which are left out."""
    if pod_file := unit.settings.last("Yaml", "Kube"):
        raise pod_file.refuse(f"of this quadlet names {pod_file.value}; import that file")
    for key in unit.settings.keys("Service"):
        setting = unit.settings.all(key)[-1]
        if key in _KEYS_THAT_MOVE_PATHS:
            raise setting.refuse("moves the service's paths, and is not followed")
        if _RESOURCE_LIMIT.fullmatch(key):
            setting.note(f"{key}= is left out: a rig's processes are not run by systemd")


def _working_folder(unit: LoadedUnit) -> str:
    setting = unit.settings.last("WorkingDirectory")
    folder = unit.value_of(setting).removeprefix("-").replace(HOME, "~") if setting else ""
    if folder == "~":
        return "~" + unit.settings.value("User")
    if folder:
        return folder
    return "~" if unit.is_user_unit else "/"


def _controls(unit: LoadedUnit) -> Service | None:
    """Return how the service is stopped and started, or None if its name is not known."""
    name = unit.settings.value("ServiceName", quadlet.SECTION) or unit.name
    if not name or name.endswith("@"):
        return None
    systemctl = "systemctl --user" if unit.is_user_unit else "sudo -n systemctl"
    return Service(f"{systemctl} stop", f"{systemctl} start", f"{name}.service")


def _commands_in(unit: LoadedUnit, setting: Setting) -> Iterator[list[str]]:
    """Yield the words of each command in an ExecStart= or the like. A lone ; separates commands."""
    for is_separator, group in itertools.groupby(unit.words_of(setting), lambda word: word == ";"):
        if is_separator:
            continue
        first_word, *arguments = group
        program = first_word.lstrip(_EXEC_PREFIXES)
        prefixes = first_word[: len(first_word) - len(program)]
        if "@" in prefixes:  # the second word is then only the process's name
            arguments = arguments[1:]
        words = [program, *arguments]
        if ":" not in prefixes:  # that prefix turns variables off
            words = unit.fill_variables(setting, words)
        if words:
            yield words
