"""NSSM, which runs a program as a Windows service. One service is described by several `nssm` commands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.windows_launchers import as_service
from pytest_rig.tools.importers.words import OPEN, program_name, split_argument_list, split_program

_ENVIRONMENT_SETTINGS = ("appenvironment", "appenvironmentextra")
_COMMAND_SETTINGS = ("application", "appparameters", "appdirectory")


def with_services_merged(commands: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the commands that are not NSSM's, and then one command for each service that NSSM's describe."""
    services: dict[str, _Service] = {}
    for command in commands:
        if not _runs_nssm(command.words):
            yield command
        elif len(command.words) > 2 and command.words[1].lower() in ("install", "set"):
            name = command.words[2].lower()
            services.setdefault(name, _Service(command)).apply(command)
    for service in services.values():
        yield service.command()


def _runs_nssm(words: list[str]) -> bool:
    """Return whether a command is NSSM's. Where an open variable holds the program, its arguments must tell."""
    name = program_name(words[0])
    if name.startswith(OPEN):
        return "nssm" in name or (len(words) > 3 and words[1] == "set" and words[3].lower() in _COMMAND_SETTINGS)
    return name.startswith("nssm")


class _Service:
    """The settings of one service, collected from its `nssm install` and `nssm set` commands."""

    def __init__(self, first_command: Statement) -> None:
        self._place = dataclasses.replace(first_command)
        self._settings: dict[str, list[str]] = {}
        self._env: dict[str, str] = {}

    def apply(self, command: Statement) -> None:
        _, verb, _, *operands = command.words
        if not operands:
            return
        setting = operands[0].lower()
        values = operands[1:]
        if verb.lower() == "install":
            self._set(command, "application", operands[:1])
            if values:
                self._set(command, "appparameters", values)
        elif setting in _COMMAND_SETTINGS:
            self._set(command, setting, values)
        elif setting in _ENVIRONMENT_SETTINGS:
            self._set_environment(values)
            self._place.doubt = self._place.doubt or command.doubt
        elif setting in ("appaffinity", "apppriority"):
            command.note(f"NSSM's {operands[0]} is left out")

    def _set(self, command: Statement, setting: str, values: list[str]) -> None:
        """Record a setting. Which of two values counts may depend on a branch, so that becomes a doubt."""
        if self._settings.get(setting, values) != values:
            self._place.doubt = f"NSSM is given a second value at line {command.line}; keep only the one that you use"
        self._place.doubt = self._place.doubt or command.doubt
        self._settings[setting] = values

    def _set_environment(self, values: list[str]) -> None:
        """Apply AppEnvironmentExtra. A list replaces the earlier one, unless it adds with + or removes with -."""
        if not values or not values[0].startswith(("+", "-")):
            self._env = {}
        for entry in "\n".join(values).splitlines():
            name, equals, value = entry.lstrip(":+-").partition("=")
            if entry.startswith("-"):
                self._env.pop(name, None)
            elif equals:
                self._env[name] = value

    def command(self) -> Statement:
        """Return the command that the service runs."""
        program = " ".join(self._settings.get("application", [])).strip('"')
        arguments = split_argument_list(self._settings.get("appparameters", []))
        is_server = program_name(program).startswith("llama-server") or program_name(program) == "llama"
        if not program or (is_server and not arguments and not self._env):
            raise self._place.refuse(
                "NSSM's program or its AppParameters are not in this file; import what `nssm dump SERVICE` prints"
            )
        program_folder, _ = split_program(program)
        folder = " ".join(self._settings.get("appdirectory", [])).strip('"') or program_folder or ""
        return as_service(self._place, [program, *arguments], folder, self._env)
