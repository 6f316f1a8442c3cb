"""Flags on top of today's launch, and the lists of them that a user gives."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.config.fields import split_arguments
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama.flags import Flags, is_flag

_MOST_LAUNCHES = 64
_BAR = re.compile(r"""\|(?=(?:[^'"]|'[^']*'|"[^"]*")*$)""")
"""A | outside quotes."""
_LOOKS_LIKE_A_LIST = re.compile(r",|\s[\w.]+\s+[\w.]+\s*$")
"""A comma, or two values in a row. llama.cpp would read `256,512` as 256."""


@dataclass(frozen=True)
class Change:
    """Words to add to the server's flags and to the workers'. An empty one is today's launch."""

    args: tuple[str, ...] = ()
    worker_args: tuple[str, ...] = ()

    @property
    def flags(self) -> Flags:
        return Flags.parse(self.args)

    @property
    def worker_flags(self) -> Flags:
        return Flags.parse(self.worker_args, worker=True)

    @property
    def context(self) -> int:
        """Its `-c`, or 0."""
        return self.flags.number("-c") or 0

    def at(self, context: int | None) -> Change:
        """The same change with this `-c`, or with none."""
        first = ("-c", str(context)) if context else ()
        return Change((*first, *self.flags.without(["-c"]).argv), self.worker_args)

    def __str__(self) -> str:
        parts = []
        if self.args:
            parts.append(shlex.join(self.args))
        if self.worker_args:
            parts.append(f"workers: {shlex.join(self.worker_args)}")
        return "; ".join(parts) or "today's launch"


def alternatives(text: str, *, worker: bool = False) -> list[Change]:
    """The changes that a text such as `-ub 256|512` or `-fa on -ub 256|-fa off` lists.

    A bare value replaces the last value of the alternative before it. An empty alternative is today's launch.
    """
    try:
        parts = [split_arguments(part) for part in _BAR.split(text)]
        if len(parts) == 1 and _LOOKS_LIKE_A_LIST.search(text):
            raise ValueError("put | between the values; or, if that is one value, after it")
        listed = _spelt_out([words for words in parts if words], worker)
    except ValueError as error:
        raise InputError(f'cannot try {text!r}: {error}; write it like "-ub 256|512|1024"') from None
    changes = [Change(worker_args=words) if worker else Change(args=words) for words in listed]
    if not all(parts):
        changes.append(Change())
    return changes


def _spelt_out(parts: Sequence[Sequence[str]], worker: bool) -> list[tuple[str, ...]]:
    """Each alternative as whole flags. Raises ValueError if there is none, or one is no list of flags."""
    if not parts:
        raise ValueError("it names no flag")
    found: list[tuple[str, ...]] = []
    for part in parts:
        is_bare_value = found and not is_flag(part[0])
        given = [*found[-1][:-1], *part] if is_bare_value else part
        words = []
        for word in given:
            words += word.split("=", 1) if is_flag(word) else [word]  # llama.cpp takes no `--flag=value`
        found.append(tuple(Flags.parse(words, worker=worker).argv))
    return found


def combinations(axes: Sequence[Sequence[Change]]) -> list[Change]:
    """Every way to take one change from each list, each joined into one change."""
    count = math.prod(len(axis) for axis in axes)
    if count > _MOST_LAUNCHES:
        raise InputError(f"these values make {count} launches, and {_MOST_LAUNCHES} are the most; tune fewer at a time")
    combined = []
    for point in itertools.product(*axes):
        args: list[str] = []
        worker_args: list[str] = []
        for change in point:
            args += change.args
            worker_args += change.worker_args
        combined.append(Change(tuple(args), tuple(worker_args)))
    return combined
