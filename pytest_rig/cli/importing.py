"""Turn the files with which you start llama.cpp into rig TOML.

It reads scripts (sh, .bat, PowerShell), compose files, quadlets, systemd units, launchd plists, Windows services,
Kubernetes pods, llama-swap's config and llama.cpp's presets, and runs nothing. The TOML goes to stdout, ready for
`>> rigs.toml`; what was left out is listed in its comments and on stderr.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import stat
import sys
import tomllib
from pathlib import Path

from pytest_rig.cli.init import gpus_here
from pytest_rig.config.load import FORMAT, parse_config
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import LIMIT, decode, encode_like, read_text
from pytest_rig.report.digest import printable
from pytest_rig.tools import importers
from pytest_rig.tools.importers.draft import Draft, as_comments
from pytest_rig.tools.importers.secrets import hide_secrets
from pytest_rig.tools.importers.source import STDIN, Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="+", metavar="FILE", help="a launch file, or - for stdin")
    parser.add_argument("--name", help="the rig's name; default: the file's, or each model's or service's")
    parser.add_argument("--kind", choices=importers.KINDS, help="the kind of every FILE; default: detected")


def run(args: argparse.Namespace) -> int:
    if args.name is not None and _as_rig_name(args.name) != args.name:
        raise InputError(f"--name: {args.name!r} cannot name a rig; try {_as_rig_name(args.name)!r}")
    files = importers.Files(_read_input(name) for name in args.file)
    try:
        drafts = importers.read(files, args.kind, [gpu["uuid"] for gpu in gpus_here()])
    except importers.Unreadable as error:
        raise InputError(printable(str(error))) from None
    for draft in drafts:
        hide_secrets(draft)
    rigs = _name_rigs(drafts, args.name)
    _write_toml(_toml_text(files.all, rigs), list(rigs))
    _print_notes(files.all, rigs)
    return 0


def _read_input(name: str) -> tuple[Path, str]:
    """Return the path and the text of a FILE argument."""
    if name != "-":
        return Path(name), read_text(Path(name))
    if sys.stdin is None:
        raise InputError("standard input is closed; name a file, or pipe one in")
    return STDIN, decode(sys.stdin.buffer.read(LIMIT + 1), STDIN)


def _as_rig_name(text: str) -> str:
    """Return the text with dashes for all that a rig's name may not hold."""
    return re.sub(r"[^\w.+-]+", "-", text).strip(".+-") or "imported"


def _name_rigs(drafts: list[Draft], given_name: str | None) -> dict[str, Draft]:
    """Return the drafts by name: --name, the model's or service's own, or the file's. A repeated one gets a number."""
    rigs: dict[str, Draft] = {}
    for draft in drafts:
        title = _as_rig_name(draft.title) if draft.title and draft.title != "default" else None
        if given_name and title and len(drafts) > 1:
            preferred = f"{given_name}-{title}"
        else:
            preferred = given_name or title or _as_rig_name(draft.file_stem)
        name = preferred
        number = 1
        while name in rigs:
            number += 1
            name = f"{preferred}-{number}"
        rigs[name] = draft
    return rigs


def _toml_text(sources: list[Source], rigs: dict[str, Draft]) -> str:
    """Return the TOML of all the rigs, with the notes on the files at its top. Raises if it would not load."""
    file_names = ", ".join(source.path.name for source in sources)
    header = [f"Imported from {file_names}."]
    for source in sources:
        prefix = f"{source.path.name}: " if len(sources) > 1 else ""
        header += [f"NOTE: {prefix}{note}" for note in source.notes]
    text = as_comments(header) + "\n".join(draft.toml(name) for name, draft in rigs.items())
    parse_config(text, Path(f"the TOML made from {file_names}"))
    return text


def _print_notes(sources: list[Source], rigs: dict[str, Draft]) -> None:
    """Print the notes and the next step on stderr. The TOML has the notes too, so a failure here is no error."""
    lines = []
    for source in sources:
        lines += [f"{source.path}: {note}" for note in source.notes]
    for name, draft in rigs.items():
        lines += [f"{name}: {note}" for note in draft.notes]
    lines.append(f"next: pytest-rig check --rig={next(iter(rigs))}")
    if sys.stderr is not None:  # with None, print would write to stdout
        with contextlib.suppress(OSError):
            print(printable("\n".join(lines)), file=sys.stderr)


def _write_toml(text: str, rig_names: list[str]) -> None:
    """Write the TOML to stdout. If that is a file, as after `>> rigs.toml`, the file stays valid whatever happens."""
    descriptor = _stdout_file()
    if descriptor is None:
        sys.stdout.buffer.write(f"\n{text}".encode())
        sys.stdout.buffer.flush()
        return
    if os.fstat(descriptor).st_size == 0:
        _append_all_or_nothing(descriptor, f"format = {FORMAT}\n\n{text}".encode())  # `format` must be at the top
        return

    existing = _read_back(descriptor)
    existing_names = _rig_names_in(existing)
    for name in rig_names:
        if name in existing_names:
            raise InputError(f"the file that this is added to has a rig {name!r} already; give another --name")
    _append_all_or_nothing(descriptor, encode_like(existing, f"\n{text}"))


def _stdout_file() -> int | None:
    """Return stdout's descriptor if it is a regular file, and None if it is a terminal, a pipe or anything else."""
    with contextlib.suppress(OSError, ValueError):
        descriptor = sys.stdout.fileno()
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return descriptor
    return None


def _read_back(descriptor: int) -> bytes:
    """Return the content of a file that is open for writing only; empty if we may not read it."""
    try:
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:
            return file.read(LIMIT)
    except OSError:
        return b""


def _rig_names_in(content: bytes) -> list[str]:
    """Return the names of the rigs in a file's content; none if it is no valid TOML."""
    try:
        rigs = tomllib.loads(decode(content, "stdout")).get("rigs")
    except (InputError, tomllib.TOMLDecodeError):
        return []
    return list(rigs) if isinstance(rigs, dict) else []


def _append_all_or_nothing(descriptor: int, data: bytes) -> None:
    """Append to a file. After an error, such as a full disk, the file is cut back to what it was.

    Half a rig could break the whole of rigs.toml, or worse, load as another launch. Python's buffer is bypassed, since
    it would write the rest later.
    """
    size_before = os.fstat(descriptor).st_size
    try:
        while data:
            written = os.write(descriptor, data)
            data = data[written:]
    except OSError as error:
        os.ftruncate(descriptor, size_before)
        raise InputError(f"the output cannot be written: {error.strerror}; its file is left as it was") from None
