"""`${NAME}`, `${NAME:-default}`, `~` and relative paths. They are resolved on use, so only the selected rig's must."""

from __future__ import annotations

import os
import re

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError

_VARIABLE = re.compile(r"\$(\$)?\{([A-Za-z_]\w*)(?::-([^}]*))?\}")


def expand(rig: RigConfig, key: str, text: str) -> str:
    """Fill in the environment variables in `text`, the value of `key`. `$${NAME}` stays as the text `${NAME}`."""

    def value(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if default is None and name not in os.environ:
            raise InputError(f"{rig.where(key)}: ${{{name}}} is not set; export it, or write ${{{name}:-default}}")
        return os.environ.get(name) or default or ""

    return _VARIABLE.sub(value, text)


def escape(text: str) -> str:
    """The spelling that `expand` turns back into this text."""
    return _VARIABLE.sub(lambda match: f"${match[0]}", text)


def has_drive(path: str) -> bool:
    """Whether a path begins as a whole path does on Windows: with a drive letter, or a share."""
    return bool(re.match(r"[A-Za-z]:[\\/]|\\\\", path))


def expand_path(rig: RigConfig, key: str, text: str, host: str | None = None) -> str:
    """The whole path that `text`, the value of `key`, names. A relative one starts in the folder of rigs.toml.

    On another host `~` is left for that host to resolve. A path with a drive letter is never relative.
    """
    path = expand(rig, key, text)
    if (host is not None and path.startswith("~")) or has_drive(path):
        return path
    return os.path.abspath(rig.file.parent / os.path.expanduser(path))
