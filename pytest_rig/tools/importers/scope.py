"""The variables of a script at one point, and how they are combined where branches meet again."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.words import is_unknown


def loop_doubt(line: int) -> str:
    """Return the reason to refuse a launch that depends on the loop at this line."""
    return f"the loop at line {line} cannot be followed; write out each launch"


def branch_doubt(name: str, line: int) -> str:
    """Return the reason to refuse a launch that uses a variable whose value depends on the branch at this line."""
    return f"{name} depends on the branch at line {line}, which is not followed; keep only the value that you use"


@dataclass
class Scope:
    """What a script has set so far."""

    variables: dict[str, list[str]] = field(default_factory=dict)
    """Each value is a list, since it may be an array."""
    exported: set[str] = field(default_factory=set)
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a variable's value is not certain, by its name."""
    folder: str = ""
    folder_doubt: str | None = None
    """Why the working folder is not certain."""
    is_reachable: bool = True
    """False after `exit`, and in a branch that is known not to run."""

    def copy(self) -> Scope:
        """Return a scope that can be changed without changing this one. Values are never changed in place."""
        other = copy.copy(self)
        other.variables = dict(self.variables)
        other.exported = set(self.exported)
        other.doubts = dict(self.doubts)
        return other

    def restore_variable(self, name: str, earlier: Scope) -> None:
        """Give a variable the value and the doubt that it has in an earlier scope, or unset it."""
        self.variables.pop(name, None)
        self.doubts.pop(name, None)
        if name in earlier.variables:
            self.variables[name] = earlier.variables[name]
        if name in earlier.doubts:
            self.doubts[name] = earlier.doubts[name]


class Branch:
    """An `if`, `case` or `switch`. Each arm is read with the scope from before the branch."""

    def __init__(self, before: Scope, line: int) -> None:
        self._before = before.copy()
        self._line = line
        self._arms: list[Scope] = []
        self._one_arm_must_run = False

    def enter_arm(self, condition: bool | None) -> Scope:
        """Return the scope in which to read the next arm. `condition` is None if unknown, and True for an `else`."""
        scope = self._before.copy()
        if condition is False or self._one_arm_must_run:
            scope.is_reachable = False
        if condition:
            self._one_arm_must_run = True
        return scope

    def leave_arm(self, scope: Scope) -> None:
        """Record the scope with which an arm ended."""
        self._arms.append(scope)

    def join(self, source: Source) -> Scope:
        """Return the scope after the whole branch."""
        if self._one_arm_must_run:
            return join_scopes(self._arms, source, self._line)
        return join_scopes([*self._arms, self._before], source, self._line)


def join_scopes(scopes: Sequence[Scope], source: Source, line: int) -> Scope:
    """Return the scope at a point that is reached from any one of `scopes`.

    A variable to which they give different values gets a doubt. One that only some of them set is taken to be set.
    """
    reachable = [scope for scope in scopes if scope.is_reachable]
    if len(reachable) <= 1:
        return (reachable or scopes)[0].copy()

    joined = Scope(folder=reachable[0].folder)
    if any(scope.folder != joined.folder for scope in reachable):
        source.note(line, "the working folder depends on this branch; the first arm is taken to run")
    names: dict[str, None] = {}
    for scope in reachable:
        joined.folder_doubt = joined.folder_doubt or scope.folder_doubt
        joined.exported |= scope.exported
        names.update(dict.fromkeys(scope.variables))

    for name in names:
        values = _different_values(name, reachable)
        joined.variables[name] = values[0]
        doubts = [scope.doubts[name] for scope in reachable if name in scope.doubts]
        if doubts:
            joined.doubts[name] = doubts[0]
        elif len(values) > 1:
            joined.doubts[name] = branch_doubt(name, line)
        elif not all(name in scope.variables for scope in reachable):
            source.note(line, f"{name} is set only in a branch, which is taken to run")
    return joined


def _different_values(name: str, scopes: Sequence[Scope]) -> list[list[str]]:
    """Return the different values that the scopes give a variable."""
    values = []
    for scope in scopes:
        if name in scope.variables and scope.variables[name] not in values:
            values.append(scope.variables[name])
    # In `N=$1; if [ -z "$N" ]; then N=8; fi`, the 8 is the script's default, and no rival of the caller's value.
    known = [value for value in values if not is_unknown(" ".join(value))]
    return known or values
