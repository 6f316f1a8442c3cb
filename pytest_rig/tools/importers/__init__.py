"""Reads the files with which people start llama.cpp. Nothing in them is ever run.

The steps: `kinds` tells each file's kind; that kind's reader turns it into commands; `wrappers` finds llama.cpp's
programs among them; `assemble` joins servers and workers into rigs; and `draft` writes those as TOML.

`--host` and `--port` become `address` and `port`, and CUDA_VISIBLE_DEVICES and the like become `gpu`, with the cards in
the same order. A container's mounts become the host's paths, and its limits `containers.args`. Where production runs as
another user or in a container, a variable is set that leads to its cache of models.

A launch is refused if it depends on any of these:

- a loop over an unknown list, `xargs`, `pdsh` or `docker exec`;
- a variable to which branches give different values, or flags from a command's output or a missing file;
- mounts that hide a path, such as `volumes_from`;
- another language, such as Nix, Ansible or a Dockerfile;
- a file over 1 MiB, or loops and included files that come to over 256 KiB.
"""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.tools.importers import compose, kubernetes, launchd, llama_swap, preset, systemd, windows_xml
from pytest_rig.tools.importers.assemble import assemble
from pytest_rig.tools.importers.batch import Batch
from pytest_rig.tools.importers.draft import Draft
from pytest_rig.tools.importers.kinds import kind_of
from pytest_rig.tools.importers.posix_flow import Shell
from pytest_rig.tools.importers.powershell import PowerShell
from pytest_rig.tools.importers.script import Script
from pytest_rig.tools.importers.source import Files, Source, Unreadable
from pytest_rig.tools.importers.statement import Program, Statement
from pytest_rig.tools.importers.wrappers import programs_in

__all__ = ["KINDS", "Files", "Unreadable", "read"]

_READ_TOGETHER = {"systemd": systemd.statements, "compose": compose.statements, "kubernetes": kubernetes.statements}
"""The readers that get all the files of their kind at once, since those refer to each other."""
_SERVICE_FILES = {"launchd": launchd.statements, "windows-service": windows_xml.statements}
_SHELLS: dict[str, type[Script]] = {"sh": Shell, "bat": Batch, "powershell": PowerShell}
KINDS = (*_READ_TOGETHER, *_SERVICE_FILES, *_SHELLS, "llama-swap", "preset")
"""In the order in which they are read: a file comes before those that it may include."""

_WHAT_A_LAUNCH_NEEDS = {
    "preset": "a section with a `model`",
    "compose": "a service that runs llama-server",
    "kubernetes": "a `kind: Pod`, or a workload's template, with a container that runs llama-server",
    "systemd": "an ExecStart= or an Image= that runs llama-server",
    "llama-swap": "a model whose `cmd` runs llama-server",
    "windows-service": "WinSW's <executable>, or a task's <Command>, that runs llama-server",
}
_NOTES_IN_A_REFUSAL = 5


def read(files: Files, kind: str | None = None, cards: Sequence[str] = ()) -> list[Draft]:
    """Return the rigs that the files describe, or raise Unreadable.

    `kind` is that of every file, or None to tell it from each. `cards` are this machine's GPUs. What was left out is
    noted on each file's `Source`.
    """
    if not any(source.text.strip() for source in files.given):
        raise files.given[0].refuse(0, "is empty, so no launch was found")
    kinds = {source: kind or kind_of(source) for source in files.given}
    try:
        programs = _all_programs(kinds)
    except RecursionError:
        raise files.given[0].refuse(0, "is nested too deeply, or refers to itself") from None
    for program in programs:
        if program.doubt:
            raise program.refuse(program.doubt)

    drafts = assemble(programs, cards)
    for source in files.given:
        has_contributed = source.is_included or any(program.origin is source for program in programs)
        if not drafts or not has_contributed:
            raise _no_launch_found(source, kinds[source])
    return drafts


def _all_programs(kinds: dict[Source, str]) -> list[Program]:
    """Return the programs of all files. A file that another one includes counts only there, not on its own."""
    programs = []
    programs_by_file = {}
    for kind in KINDS:
        sources = [source for source in kinds if kinds[source] == kind and not source.is_included]
        if kind in _READ_TOGETHER:
            programs += programs_in(_READ_TOGETHER[kind](sources))
            continue
        for source in sources:
            if not source.is_included:  # an earlier file of this kind may have included it by now
                programs_by_file[source] = _programs_of_one_file(source, kind)
    for source, own_programs in programs_by_file.items():
        if not source.is_included:
            programs += own_programs
    return programs


def _programs_of_one_file(source: Source, kind: str) -> list[Program]:
    if kind == "preset":
        return preset.programs_in(source)
    if kind == "llama-swap":
        return programs_in(llama_swap.statements(source, Statement(source)))
    if kind in _SERVICE_FILES:
        return programs_in(_SERVICE_FILES[kind](source))
    return programs_in(_SHELLS[kind](source.text, Statement(source)))


def _no_launch_found(source: Source, kind: str) -> Unreadable:
    """Return the error for a file that adds nothing. It says what such a file needs, and what was seen instead."""
    needed = _WHAT_A_LAUNCH_NEEDS.get(kind, "a llama-server command outside comments")
    if len(source.files.given) > 1:
        needed += ", or another file that names it"
    seen = "".join(f"\n  {note}" for note in source.notes[:_NOTES_IN_A_REFUSAL])
    return source.refuse(0, f"no launch was found (read as {kind}); it needs {needed}{seen}")
