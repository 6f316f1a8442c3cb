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
"""Outside quotes."""


@dataclass(frozen=True)
class Change:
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
        return self.flags.number("-c") or 0

    def at(self, context: int | None) -> Change:
        """With this `-c`, or with none."""
        first = ("-c", str(context)) if context else ()
        return Change((*first, *self.flags.without(["-c"]).argv), self.worker_args)

    def __str__(self) -> str:
        workers = [f"workers: {shlex.join(self.worker_args)}"] * bool(self.worker_args)
        return "; ".join(filter(None, [shlex.join(self.args), *workers])) or "today's launch"


def alternatives(text: str, *, worker: bool = False) -> list[Change]:
    """Of `-ub 256|512` or `-fa on -ub 256|-fa off`. A bare value goes to the last flag; an empty one is today's."""
    found: list[tuple[str, ...]] = []
    try:
        parts = [split_arguments(part) for part in _BAR.split(text)]
        if len(parts) == 1 and re.search(r",|\s[\w.]+\s+[\w.]+\s*$", text):  # llama.cpp would read 256,512 as 256
            raise ValueError("put | between the values; or, if that is one value, after it")
        for words in filter(None, parts):
            stem = found[-1][:-1] if found and not is_flag(words[0]) else ()
            flags = Flags.parse([word for each in (*stem, *words) for word in _apart(each)], worker=worker)
            found.append(tuple(flags.argv))
        if not found:
            raise ValueError("it names no flag")
    except ValueError as error:
        raise InputError(f'cannot try {text!r}: {error}; write it like "-ub 256|512|1024"') from None
    return [Change((), words) if worker else Change(words) for words in found] + [Change()] * (() in parts)


def _apart(word: str) -> list[str]:
    """llama.cpp takes no `--flag=value`."""
    return word.split("=", 1) if is_flag(word) else [word]


def combinations(axes: Sequence[Sequence[Change]]) -> list[Change]:
    if (count := math.prod(map(len, axes))) > _MOST_LAUNCHES:
        raise InputError(f"these values make {count} launches, and {_MOST_LAUNCHES} are the most; tune fewer at a time")
    return [
        Change(sum((each.args for each in point), ()), sum((each.worker_args for each in point), ()))
        for point in itertools.product(*axes)
    ]
