"""Keeps the signs of trouble that one process has logged, and drops those from which it has recovered.

llama.cpp logs many errors that it then gets over, and a verbose log also holds prompts and replies, which may say
anything. So what a line means depends on the lines around it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pytest_rig.core.outcomes import Cause
from pytest_rig.llama.signs import KINDS, Kind, Sign

_LINES_KEPT = 3
_TEMPLATE_TOKENS = 64
"""Unrelated chats share about this many tokens, so to prefill them again is no loss."""


class Troubles:
    """The signs in one process's log so far. `Reading` gives it the lines, and tells it how far the process is."""

    def __init__(self, own_kinds: Sequence[Kind]) -> None:
        """`own_kinds` are the rig's `logs.patterns`, which come before the built-in kinds."""
        self.own_kinds = own_kinds
        self.is_over_metal_budget = False
        """Metal has warned that more is allocated than it recommends."""
        self.has_draft = False
        """The server has begun to set up a draft for speculative decoding."""
        self.cached_tokens: int | None = None
        """At most this much of the latest prompt was in the cache."""
        self._lines: dict[Kind, list[str]] = {}
        self._crash_lines: dict[Kind, str] = {}
        self._of_earlier_lives: set[Kind] = set()
        """Logged before the process was restarted. That the new one is well does not undo them."""
        self._maybe_quoted: set[Kind] = set()
        """Logged in what may be further lines of a prompt or a reply. They were just that, if the server goes on."""

    @property
    def signs(self) -> list[Sign]:
        """The signs that still stand, the most telling first."""
        if not self._lines:  # this is asked several times a second
            return []
        signs = []
        for kind in (*self.own_kinds, *KINDS.values()):
            if kind in self._lines:
                is_fatal = kind.fatal and kind not in self._maybe_quoted
                signs.append(Sign(kind.cause, is_fatal, tuple(self._lines[kind]), kind))
        return signs

    @property
    def crash_line(self) -> str | None:
        """The first line which shows that the process did not choose to end."""
        return next(iter(self._crash_lines.values()), None)

    def note(self, line: str, built_in_kinds: Sequence[Kind], *, previous_line: str, may_be_quoted: bool) -> None:
        """Take in a line, with the built-in kinds that it matches. It counts for one kind at most."""
        own_kinds = [kind for kind in self.own_kinds if re.search(kind.pattern, line)]
        kinds = [*own_kinds, *built_in_kinds]
        if not kinds or self._is_excused(kinds[0], line, previous_line):
            return
        kind = self._best_kind(kinds, line)

        if may_be_quoted and not own_kinds:
            if kind not in self._lines:
                self._maybe_quoted.add(kind)
        elif kind in self._maybe_quoted:
            self._forget(lambda each: each is kind)  # this line is sure, so it replaces the doubtful ones

        lines = self._lines.setdefault(kind, [])
        if len(lines) < _LINES_KEPT:
            lines.append(line)
        if any(each.crash for each in kinds):
            self._crash_lines.setdefault(kind, line)

    def began_loading(self, *, is_restart: bool) -> None:
        """The server begins to load its model. In a service's log, it may have run and ended before."""
        if is_restart:
            self._of_earlier_lives.update(self._lines)
        self._maybe_quoted.clear()  # the server did not go on after them, so they were its own words
        self.has_draft = False

    def served(self) -> None:
        """The server works on requests, so it has outlived all lines that only looked like its end."""
        if self._lines:
            self._forget(lambda kind: kind in self._maybe_quoted)
            self.recovered_from(lambda kind: kind.until == "served")

    def recovered_from(self, is_over: Callable[[Kind], bool]) -> None:
        """Forget the kinds for which `is_over` holds, but for fatal ones. After a real crash nothing is forgotten."""
        has_crashed = any(kind not in self._maybe_quoted for kind in self._crash_lines)
        if not has_crashed:
            self._forget(lambda kind: is_over(kind) and not kind.fatal and kind not in self._of_earlier_lives)

    def _forget(self, is_over: Callable[[Kind], bool]) -> None:
        for kind in list(filter(is_over, self._lines)):
            del self._lines[kind]
            self._crash_lines.pop(kind, None)
            self._maybe_quoted.discard(kind)

    def _best_kind(self, kinds: Sequence[Kind], line: str) -> Kind:
        """Return the kind that a line counts for, of those that it matches."""
        for kind in kinds:
            # Whatever made a GPU's backend fail to start, the server goes on without it.
            if kind.is_from_rig or kind.cause is Cause.CPU_FALLBACK:
                return kind
        if self.is_over_metal_budget and kinds[0] is KINDS["gpu-fault"] and "failed with status 5" in line:
            return KINDS["metal-memory"]  # older builds give no reason
        return kinds[0]

    def _is_excused(self, kind: Kind, line: str, previous_line: str) -> bool:
        """Return whether what came before a line makes it harmless."""
        if kind is KINDS["prefilled-again"]:
            cached_tokens = self.cached_tokens
            self.cached_tokens = None
            return cached_tokens is not None and cached_tokens < _TEMPLATE_TOKENS
        if kind is KINDS["draft-dropped"]:
            # The server says this of such a context even if nobody has asked for speculation.
            return "not supported by this context" in line and not self.has_draft
        # Vulkan goes on without pinned memory, and gives its reason for that in a second line.
        is_a_reason = "ggml_vulkan: " in line and "allocation of size" not in line and not kind.fatal
        return is_a_reason and previous_line.endswith(("pinned memory", "pinned memory."))
