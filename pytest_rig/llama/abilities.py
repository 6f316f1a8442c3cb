"""What a build can do, by its own `--help`. Every way in which builds' command lines differ is settled here."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from pytest_rig.core.outcomes import NotApplicable
from pytest_rig.llama.flags import Flags

_ENTRY = re.compile(r"^ {0,12}(-[\w.-]+(?:(?:, *| +)-[\w.-]+)*)(.*(?:\n {20}.*)*)", re.M)
"""Spellings, then a description that goes on in deeply indented lines."""


@dataclass(frozen=True)
class Option:
    spellings: tuple[str, ...]
    description: str
    """With the name of its value first, if it takes one."""

    @property
    def name(self) -> str:
        return next((spelling for spelling in self.spellings if spelling.startswith("--")), self.spellings[0])

    @property
    def takes_value(self) -> bool:
        return bool(re.match(r",? \S", self.description))

    @property
    def default(self) -> str | None:
        match = re.search(r"\bdefault: ([^,;)]+)", " ".join(self.description.split()))
        return match[1].strip() if match else None


@dataclass(frozen=True)
class Abilities:
    """Build numbers say nothing about a fork's flags; this does."""

    text: str

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        """By every spelling. Removed flags stay in the help, and are left out here."""
        entries = (Option(tuple(re.split(r"[, ]+", match[1])), match[2]) for match in _ENTRY.finditer(self.text))
        living = [option for option in entries if "has been removed" not in option.description]
        return {spelling: option for option in reversed(living) for spelling in option.spellings}

    def knows(self, spelling: str) -> bool:
        return spelling in self.options

    def require(self, spelling: str) -> None:
        if not self.knows(spelling):
            raise NotApplicable(f"the build has no {spelling}")

    def lacks(self, flags: Flags) -> list[str]:
        return list(dict.fromkeys(flag.spelling for flag in flags if not self.knows(flag.spelling)))

    def _takes_value(self, spelling: str) -> bool:
        return self.knows(spelling) and self.options[spelling].takes_value

    @property
    def has_trace_level(self) -> bool:
        """Such builds print buffer sizes only from level 4 on. In the others, 4 means a line for every token.

        The first of them, such as 9222, still call that level "debug", but can already turn their log's prefix off.
        """
        return bool(re.search(r"\b4: trace", self.text)) or self.knows("--no-log-prefix")

    @property
    def flash_attention_on(self) -> list[str]:
        """Old builds take the flag bare."""
        return ["-fa"] if re.search(r"--flash-attn {2,}enable", self.text) else ["-fa", "on"]

    @property
    def fits_unasked(self) -> bool:
        """Where `--fit` is a bare switch, as in ik_llama.cpp, it is off unless given."""
        return self._takes_value("--fit")

    @property
    def has_checkpoints(self) -> bool:
        return self.knows("--ctx-checkpoints") or self.knows("--swa-checkpoints")

    @property
    def drops_cells_past_the_window(self) -> bool:
        """A build without the switch keeps a sliding-window model's whole cache."""
        return self.knows("--swa-full")
