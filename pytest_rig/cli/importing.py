"""Turn the files with which you start llama.cpp into rig TOML.

It reads scripts (sh, .bat, PowerShell), compose files, quadlets, systemd units, launchd plists, Kubernetes pods,
llama-swap's config and llama.cpp's presets, and runs nothing. The TOML goes to stdout, ready for `>> rigs.toml`; what
could not be placed is listed in its comments and on stderr.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import re
import stat
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_rig.agent.secrets import MASK, Secrets
from pytest_rig.cli.init import gpus_here
from pytest_rig.config.load import FORMAT, parse_config
from pytest_rig.core.outcomes import InputError
from pytest_rig.core.text import LIMIT, decode, read_text
from pytest_rig.llama.flags import Flag, Flags, stock_flags
from pytest_rig.report.digest import printable
from pytest_rig.tools import importers as pasted
from pytest_rig.tools.importers.draft import Draft, comments
from pytest_rig.tools.importers.source import STDIN
from pytest_rig.tools.importers.words import REFERENCE, live

_WORTH_HUNTING = 8
"""A shorter secret would be found in ordinary words."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="+", metavar="FILE", help="or - for stdin")
    parser.add_argument("--name", help="of the rig; default: the file's, or each model's or service's")
    parser.add_argument("--kind", choices=pasted.KINDS, help="of every FILE; default: told from each")


def _rewrite(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Every text in a draft's keys. `change` is also given the flag or the variable whose value it is."""
    if isinstance(value, Flags):
        return Flags(tuple(_rewrite(flag, change) for flag in value), value.worker)
    if isinstance(value, Flag):
        head, equals, attached = value.words[0].partition("=")
        values = (change(value.name, word) for word in value.words[1:])
        return Flag(value.name, (head + equals + (attached and change(value.name, attached)), *values))
    if isinstance(value, dict):
        return {name: _rewrite(each, change, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_rewrite(each, change) for each in value]
    return change(key, value) if isinstance(value, str) else value


def _hide_secrets(draft: Draft) -> None:
    """rigs.toml gets committed, so each secret becomes a variable, also where it is repeated."""
    variables: dict[str, str] = {}
    wanted: dict[str, None] = {}

    def where_given(key: str, text: str) -> str:
        reference = REFERENCE.fullmatch(text)
        value = (reference[2] or "") if reference else text
        masked = Secrets().masked_env({key: value})[key]
        if not value or masked == value:
            return text
        stock = stock_flags().get(key)
        name = (stock and stock.variable) or re.sub(r"[^A-Za-z0-9]+", "_", key).strip("_").upper()
        name = reference[1] if reference else name if masked == MASK and name[:1].isalpha() else f"SECRET_IN_{name}"
        if value not in variables:
            names = (name + (f"_{number}" if number > 1 else "") for number in itertools.count(1))
            variables[value] = next(each for each in names if each not in variables.values())
        return live(variables[value]) if reference else masked.replace(MASK, live(variables[value]))

    def where_repeated(key: str, text: str) -> str:
        for secret, name in variables.items():
            is_its_source = text == secret and key in draft.keys.get("env", ()) and not secret.isdigit()
            text = text.replace(secret, live(name)) if len(secret) >= _WORTH_HUNTING or is_its_source else text
        wanted.update(dict.fromkeys(found[1] for found in REFERENCE.finditer(text) if found[2] is None))
        return text

    draft.keys = _rewrite(_rewrite(draft.keys, where_given), where_repeated)
    draft.bin = where_repeated("bin", draft.bin)
    if wanted:
        why = " (secrets are never written here)" if variables else ""
        draft.notes.append(f"before a run, export {', '.join(wanted)}{why}")


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip(".+-") or "imported"


def _names(drafts: list[Draft], given: str | None) -> Iterator[str]:
    taken = set()
    for draft in drafts:
        title = _slug(draft.title) if draft.title and draft.title != "default" else None
        first = name = (
            f"{given}-{title}" if given and title and len(drafts) > 1 else given or title or _slug(draft.stem)
        )
        for number in range(2, len(drafts) + 2):
            name = f"{first}-{number}" if name in taken else name
        taken.add(name)
        yield name


def _already_in_stdout() -> bytes | None:
    """What `>>` would add to. None if stdout is no file, or one that cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            with open(f"/proc/self/fd/{sys.stdout.fileno()}", "rb") as file:
                return file.read(LIMIT)
    return None


def _rigs_in(data: bytes) -> list[str]:
    try:
        rigs = tomllib.loads(decode(data, "stdout")).get("rigs")
    except (InputError, tomllib.TOMLDecodeError):
        return []
    return list(rigs) if isinstance(rigs, dict) else []


def _write(text: str, names: list[str]) -> None:
    """In such a way that a file that it is added to stays valid. `format` may only stand at a file's top."""
    before = _already_in_stdout()
    for name in set(names) & set(_rigs_in(before or b"")):
        raise InputError(f"the file that this is added to has a rig {name!r} already; give another --name")
    encoding = json.detect_encoding(before or b"").removesuffix("-sig")
    if before and encoding in ("utf-16", "utf-32"):
        encoding += "-le" if before[0] == 0xFF else "-be"
    opening = f"format = {FORMAT}\n\n" if before == b"" else "\n"
    sys.stdout.buffer.write((opening + text).encode(encoding))
    sys.stdout.buffer.flush()


def run(args: argparse.Namespace) -> int:
    if args.name is not None and _slug(args.name) != args.name:
        raise InputError(f"--name: {args.name!r} cannot name a rig; try {_slug(args.name)!r}")
    files = pasted.Files(
        (STDIN, decode(sys.stdin.buffer.read(LIMIT + 1), STDIN)) if name == "-" else (Path(name), read_text(Path(name)))
        for name in args.file
    )
    try:
        drafts = pasted.read(files, args.kind, [gpu["uuid"] for gpu in gpus_here()])
    except pasted.Unreadable as error:
        raise InputError(printable(str(error))) from None
    names = list(_names(drafts, args.name))
    for draft in drafts:
        _hide_secrets(draft)
    origin = ", ".join(source.path.name for source in files.all)
    notes = [(source.path, note) for source in files.all for note in source.notes]
    placed = (f"NOTE: {f'{path.name}: ' if files.all[1:] else ''}{note}" for path, note in notes)
    text = comments([f"Imported from {origin}.", *placed])
    text += "\n".join(draft.toml(name) for name, draft in zip(names, drafts, strict=True))
    parse_config(text, Path(f"the TOML made from {origin}"))
    _write(text, names)
    said = [f"{path}: {note}" for path, note in notes]
    said += [f"{name}: {note}" for name, draft in zip(names, drafts, strict=True) for note in draft.notes]
    print(printable("\n".join([*said, f"next: pytest-rig check --rig={names[0]}"])), file=sys.stderr)
    return 0
