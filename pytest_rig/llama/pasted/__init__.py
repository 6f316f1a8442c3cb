"""Reads launch commands and presets as people paste them. Nothing in them is ever run.

Text -> commands (`posix`, `windows` or `preset`) -> llama.cpp's programs (`wrappers`) -> rigs (`assemble`) -> TOML.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_rig.llama.pasted import preset
from pytest_rig.llama.pasted.assemble import assemble
from pytest_rig.llama.pasted.draft import Draft
from pytest_rig.llama.pasted.posix import Posix
from pytest_rig.llama.pasted.script import Notes, Script, Unreadable
from pytest_rig.llama.pasted.windows import Batch, PowerShell
from pytest_rig.llama.pasted.wrappers import programs_in

__all__ = ["KINDS", "Unreadable", "kind_of", "read"]

_SHELLS: dict[str, type[Script]] = {"sh": Posix, "bat": Batch, "powershell": PowerShell}
KINDS = (*_SHELLS, "preset")
_SUFFIXES = {".ini": "preset", ".bat": "bat", ".cmd": "bat", ".ps1": "powershell", ".sh": "sh"}
_SIGNS = (
    ("powershell", r"\s`[ \t]*$|\$env:|^PS[ >]|^[ \t]*\$\w+[ \t]*=|^[ \t]*(Start-Process|& )"),
    ("sh", r"\A#!|\s\\[ \t]*$|^[ \t]*export "),
    ("bat", r"\^[ \t]*$|^[ \t]*(@echo |rem |::|set \"?\w+=)|%\w\w+%|^[a-z]:\\.*>"),
    ("powershell", r"server\.exe\b.* '"),
    ("bat", r"(^|[\s\"])(\.|[a-z]:)\\|server\.exe\b"),
)


def kind_of(text: str, suffix: str = "") -> str:
    if suffix.lower() in _SUFFIXES:
        return _SUFFIXES[suffix.lower()]
    if preset.looks_like_one(text):
        return "preset"
    return next((kind for kind, sign in _SIGNS if re.search(sign, text, re.I | re.M)), "sh")


def read(text: str, kind: str, cards: Sequence[str] = ()) -> tuple[list[Draft], list[str]]:
    """The rigs, and notes on what could not be placed. `cards` are this machine's GPUs."""
    notes = Notes()
    try:
        programs = (
            programs_in(_SHELLS[kind](text, notes), notes) if kind in _SHELLS else preset.programs_in(text, notes)
        )
    except RecursionError:
        raise Unreadable(None, "is nested too deeply to be a launch command") from None
    drafts = assemble(programs, notes, cards)
    if not drafts:
        hint = "a section with a `model`" if kind == "preset" else "a llama-server command outside comments"
        seen = "".join(f"\n  {note}" for note in notes.texts[:5])
        raise Unreadable(None, f"no launch was found (read as {kind}); it needs {hint}{seen}")
    return drafts, notes.texts
