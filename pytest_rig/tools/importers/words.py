"""Words and paths that may hold a variable which the user's file leaves open."""

from __future__ import annotations

import posixpath
import re

LIVE = "\0"
"""Stands for the `$` of such a variable, to tell it from a `${...}` that is plain text."""
REFERENCE = re.compile(r"\0\{(\w+)(?::-([^}]*))?\}")
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ASSIGNMENT = re.compile(rf"({NAME})(\+?)=(.*)", re.DOTALL)
PLACEHOLDER = r"<[^\W\d](?:[\w ./:|'-]{0,60}\w)?>"
EVERYWHERE = ("0.0.0.0", "::", "[::]")


def live(name: str, default: str | None = None) -> str:
    return f"{LIVE}{{{name}{'' if default is None else f':-{default}'}}}"


def live_or_default(name: str, default: str) -> str:
    """rigs.toml has no nested variables and none that holds flags, so of those only the default can be kept."""
    return default if re.search(r"[\0}]|(^|\s)--?[A-Za-z]", default) else live(name, default)


def settled(text: str) -> str:
    """With each variable that has a default replaced by that."""
    return REFERENCE.sub(lambda found: found[0] if found[2] is None else found[2], text)


def variable_for(prefix: str, text: str) -> str:
    return prefix + re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_").removeprefix(prefix)


def at_home(text: str) -> str:
    return re.sub(r"^\0\{HOME\}(?=/|$)", "~", text)


def colon_parts(text: str) -> list[str]:
    """A colon in a variable's default, in an IPv6 address or after a drive letter divides nothing."""
    return re.findall(r"((?:^[A-Za-z]:(?=\\|/.*:/)|\0\{[^}]*\}|\[[^\]]*\]|[^:])*):", text + ":")


def host_and_port(endpoint: str) -> tuple[str, str]:
    *host, port = colon_parts(endpoint)
    return ":".join(host), port


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1", "[::1]", *EVERYWHERE) or address.startswith("127.")


def is_windows_path(path: str) -> bool:
    return bool(re.match(r"[A-Za-z]:/|[^/]*\\", path))


def is_relative(path: str) -> bool:
    return not re.match(r"[/~\\\0]|[A-Za-z]:|builtin:", path)


def under(folder: str, path: str) -> str:
    if not folder or not is_relative(path):
        return path
    if "\\" in folder:
        return "\\".join([folder.rstrip("\\"), *([path.removeprefix(".\\")] if path != "." else [])])
    return posixpath.join(folder, path) if LIVE in folder + path else posixpath.normpath(posixpath.join(folder, path))
