"""Reads the files with which people start llama.cpp. Nothing in them is ever run.

Files -> commands (a reader for each kind) -> llama.cpp's programs (`wrappers`) -> rigs (`assemble`) -> TOML.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pytest_rig.llama.preset import looks_like_preset
from pytest_rig.tools.importers import compose, kubernetes, launchd, preset, swap, systemd
from pytest_rig.tools.importers.assemble import assemble
from pytest_rig.tools.importers.draft import Draft
from pytest_rig.tools.importers.flow import Shell
from pytest_rig.tools.importers.script import Script
from pytest_rig.tools.importers.source import Files, Source, Unreadable
from pytest_rig.tools.importers.statement import Program, Statement
from pytest_rig.tools.importers.windows import Batch, PowerShell
from pytest_rig.tools.importers.wrappers import programs_in

__all__ = ["KINDS", "Files", "Unreadable", "read"]

_SHELLS: dict[str, type[Script]] = {"sh": Shell, "bat": Batch, "powershell": PowerShell}
_TOGETHER = {"systemd": systemd.statements, "compose": compose.statements, "kubernetes": kubernetes.statements}
KINDS = (*_TOGETHER, "launchd", *_SHELLS, "llama-swap", "preset")
"""In the order in which they are read: a file comes before those that it may draw in."""
_SUFFIXES = {
    ".ini": "preset",
    ".bat": "bat",
    ".cmd": "bat",
    ".ps1": "powershell",
    ".sh": "sh",
    ".plist": "launchd",
    **dict.fromkeys((".service", ".container", ".pod", ".volume", ".network", ".image", ".build", ".kube"), "systemd"),
}
_FORMATS = (
    ("launchd", r"\A\s*<(\?xml|!|plist)"),
    ("kubernetes", r"^[ \t{]*[\"']?apiVersion[\"']? *:"),
    ("compose", r"^[ \t{]*[\"']?(services|include)[\"']? *:"),
    ("llama-swap", r"\A(?>(?s:.*?)^[ \t]*[\"']?models[\"']? *:)(?s:.*)\bcmd[\"']? *:"),
    ("systemd", r"^[ \t]*(\[(Unit|Service|Container)\][ \t]*$|ExecStart *=)"),
)
_UNREAD = (
    (
        "a Dockerfile; import the command or the compose file that runs its image",
        r"\A(?>(?s:.*?)^FROM )(?s:.*)^(RUN|CMD|ENTRYPOINT) ",
    ),
    ("supervisord's; import its `command` as a script", r"^\[program:"),
    (
        "YAML, but no compose file, Kubernetes object or llama-swap config",
        r"\A( *#.*\n|---\n|\n)*+[ -]*[\w-]+:( .*)?\n[ -]+[\w-]+:\s",
    ),
)
_NEEDS = {
    "preset": "a section with a `model`",
    "compose": "a service that runs llama-server",
    "kubernetes": "a `kind: Pod`, or a workload's template, with a container that runs llama-server",
    "systemd": "an ExecStart= or an Image= that runs llama-server",
    "llama-swap": "a model whose `cmd` runs llama-server",
}
_SIGNS = (
    ("powershell", r"\s`[ \t]*$|\$env:|^PS[ >]|^[ \t]*\$\w+[ \t]*=|^[ \t]*(Start-Process|& )"),
    ("sh", r"\A#!|\s\\[ \t]*$|^[ \t]*export "),
    ("bat", r"\^[ \t]*$|^[ \t]*(@echo |rem |::|set \"?\w+=)|%\w\w+%|^[a-z]:\\.*>"),
    ("powershell", r"server\.exe\b.* '"),
    ("bat", r"(^|[\s\"])(\.|[a-z]:)\\|server\.exe\b"),
)


def _kind_of(source: Source, given: str | None) -> str:
    text, suffix = source.text, source.path.suffix.lower()
    writes_files = re.search(r"\A#!|<<-? *['\"]?\w+['\"]?( .*)?$", text, re.M) and suffix not in (".yml", ".yaml")
    shape = None if writes_files else next((kind for kind, sign in _FORMATS if re.search(sign, text, re.M)), None)
    if kind := given or _SUFFIXES.get(suffix):
        return shape if shape == "systemd" and kind in ("sh", "preset") else kind
    if shape:
        return shape
    for what, sign in _UNREAD:
        if not writes_files and (re.search(sign, text, re.M) or ("YAML" in what and suffix in (".yml", ".yaml"))):
            raise source.refuse(0, f"is {what}")
    if looks_like_preset(text):
        return "preset"
    return next((kind for kind, sign in _SIGNS if re.search(sign, text, re.I | re.M)), "sh")


def _programs(kind: str, source: Source) -> list[Program]:
    if kind == "preset":
        return preset.programs_in(source)
    if kind == "llama-swap":
        return programs_in(swap.statements(source, Statement(source)))
    if kind == "launchd":
        return programs_in(launchd.statements(source))
    return programs_in(_SHELLS[kind](source.text, Statement(source)))


def _all_programs(kinds: dict[Source, str]) -> Iterator[Program]:
    """A file that another draws in is read only there."""
    alone: dict[Source, list[Program]] = {}
    for kind in KINDS:
        sources = [source for source in kinds if kinds[source] == kind and not source.is_used]
        if kind in _TOGETHER:
            yield from programs_in(_TOGETHER[kind](sources))
        else:
            alone |= {source: _programs(kind, source) for source in sources if not source.is_used}
    yield from (program for source, programs in alone.items() if not source.is_used for program in programs)


def read(files: Files, kind: str | None = None, cards: Sequence[str] = ()) -> list[Draft]:
    """The rigs. `cards` are this machine's GPUs. What could not be placed is noted in each file's `Source`."""
    kinds = {source: _kind_of(source, kind) for source in files.given}
    try:
        programs = list(_all_programs(kinds))
    except RecursionError:
        raise files.given[0].refuse(0, "is nested too deeply, or refers to itself") from None
    for program in programs:
        if program.doubt:
            raise program.refuse(program.doubt)
    drafts = assemble(programs, cards)
    for source in files.given:
        if not drafts or not (source.is_used or any(program.origin is source for program in programs)):
            hint = _NEEDS.get(kinds[source], "a llama-server command outside comments")
            hint = f"{hint}, or another file that names it" if files.given[1:] else hint
            seen = "".join(f"\n  {note}" for note in source.notes[:5])
            raise source.refuse(0, f"no launch was found (read as {kinds[source]}); it needs {hint}{seen}")
    return drafts
