"""What a build can do, by its own `--help`. Every way in which builds' command lines differ is settled here."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.llama.flags import Flag

_ENTRY = re.compile(r"^ {0,12}(-[\w.-]+(?:(?:, *| +)-[\w.-]+)*)(.*(?:\n {20}.*)*)", re.M)
"""One option in the help: its spellings, then a description that goes on in deeply indented lines."""


@dataclass(frozen=True)
class Option:
    """One entry of a program's `--help`."""

    spellings: tuple[str, ...]
    description: str
    """With the name of its value first, if it takes one."""

    @property
    def name(self) -> str:
        """The first long spelling, or else the first."""
        long_spellings = [spelling for spelling in self.spellings if spelling.startswith("--")]
        return (long_spellings or self.spellings)[0]

    @property
    def takes_value(self) -> bool:
        # A value's name follows after one space; a description follows after several.
        return bool(re.match(r",? \S", self.description))

    @property
    def default(self) -> str | None:
        """The default that the description states, if it does."""
        match = re.search(r"\bdefault: ([^,;)]+)", " ".join(self.description.split()))
        return match[1].strip() if match else None


@dataclass(frozen=True)
class Abilities:
    """A program's `--help`, as answers to questions. A build number would say nothing about a fork's flags."""

    text: str

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        """By every spelling. Removed flags stay in the help, and are left out here."""
        by_spelling: dict[str, Option] = {}
        for match in _ENTRY.finditer(self.text):
            option = Option(tuple(re.split(r"[, ]+", match[1])), match[2])
            if "has been removed" in option.description:
                continue
            for spelling in option.spellings:
                by_spelling.setdefault(spelling, option)
        return by_spelling

    def knows(self, spelling: str) -> bool:
        return spelling in self.options

    def require(self, spelling: str) -> None:
        """Skip the current test unless the build has this flag."""
        if not self.knows(spelling):
            raise NotApplicable(f"the build has no {spelling}")

    def takes_value(self, spelling: str) -> bool:
        return self.knows(spelling) and self.options[spelling].takes_value

    def describes(self, flag: Flag) -> bool:
        """Whether the help shows the flag as it is used: known, and with a value exactly if it takes one."""
        if not self.knows(flag.spelling) or "=" in flag.words[0]:
            return False
        has_value = len(flag.words) > 1
        return has_value == self.takes_value(flag.spelling)

    @property
    def has_trace_level(self) -> bool:
        """Whether log level 4 is needed for buffer sizes. In other builds, 4 means a line for every token.

        The first such builds, like 9222, still call that level "debug", but can already turn their log's prefix off.
        """
        return bool(re.search(r"\b4: trace", self.text)) or self.knows("--no-log-prefix")

    @property
    def flash_attention_on(self) -> list[str]:
        """The words that turn flash attention on. Old builds take the flag bare."""
        return ["-fa"] if re.search(r"--flash-attn {2,}enable", self.text) else ["-fa", "on"]

    @property
    def fits_unasked(self) -> bool:
        """Whether `--fit` is on by default. Where it is a bare switch, as in ik_llama.cpp, it is off unless given."""
        return self.takes_value("--fit")

    @property
    def has_checkpoints(self) -> bool:
        return self.knows("--ctx-checkpoints") or self.knows("--swa-checkpoints")

    @property
    def drops_cells_past_the_window(self) -> bool:
        """Whether a sliding-window model keeps only its window. A build without `--swa-full` keeps the whole cache."""
        return self.knows("--swa-full")
