"""Points every file that a launch would write into our scratch folder, so that production's files stay as they are.

Logs, saved slots and backends' dumps start empty. A cache that is read at the start, such as `--lookup-cache-dynamic`,
is copied for each boot. A worker's `-c` cache starts empty in each run, and needs disk for its share of the weights.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flag, Flags
from pytest_rig.llama.preset import setting_as_flag

WRITING_FLAGS = (*paths.WRITTEN, *paths.WRITTEN_IN)

_NOT_PATHS = ("", "0", "1", "default", "off", "none", "disable", "disabled")
"""With one of these values, a variable that can name a path only switches something on or off."""
_PRESET_SETTING = re.compile(r"^([ \t]*([\w.-]+)[ \t]*=[ \t]*)([^;#\n]*)", re.M)
"""A line of a router's preset: all that precedes the value, the key, and the value."""


def scratch_name(path: str) -> str:
    """The name of the file in the scratch folder that takes the place of `path`. Each path gets a name of its own."""
    digest = hashlib.sha256(path.encode(errors="replace")).hexdigest()[:8]
    last_part = re.split(r"[/\\]", path)[-1]
    readable = re.sub(r"[^A-Za-z0-9._-]", "_", last_part)[-40:]
    return f"{digest}-{readable}"


def _our_place(flag_name: str, path: str, scratch: str) -> str:
    """The value that a writing flag gets instead of `path`."""
    if flag_name in paths.WRITTEN_IN:
        return scratch
    return f"{scratch}/{scratch_name(path)}"


def redirected_flags(flags: Flags, scratch: str) -> Flags:
    """A server's flags, with every path that would be written replaced by one in `scratch`."""
    items = []
    for flag in flags:
        if flag.name in WRITING_FLAGS and flag.value:
            items.append(Flag(flag.name, (flag.spelling, _our_place(flag.name, flag.value, scratch))))
        else:
            items.append(flag)
    return Flags(tuple(items))


def redirected_variables(env: Mapping[str, str], scratch: str) -> dict[str, str]:
    """An environment, with every path that would be written replaced by one in `scratch`."""
    redirected = dict(env)
    for name, value in env.items():
        if name in paths.WRITING_FLAGS_BY_VARIABLE:
            redirected[name] = _our_place(paths.WRITING_FLAGS_BY_VARIABLE[name], value, scratch)
        elif value in _NOT_PATHS and name != "LLAMA_ARG_LOG_FILE":
            continue
        elif name in (*paths.VARIABLES_WRITTEN, *paths.NEWER_VARIABLES_WRITTEN):
            redirected[name] = f"{scratch}/{scratch_name(value)}"
        elif name in paths.VARIABLES_WRITTEN_IN:
            redirected[name] = scratch
    return redirected


def _flag_of_setting(key: str, value: str) -> str:
    """The name of the flag that a preset's line sets. Its key may be the flag's variable, in any build."""
    flag_name, _ = setting_as_flag(key, value)
    return paths.WRITING_FLAGS_BY_VARIABLE.get(key, flag_name)


def paths_written_by(settings: str) -> list[str]:
    """The paths that the text of a preset or of llama.cpp's config.ini has the program write."""
    written = []
    for _, key, value in _PRESET_SETTING.findall(settings):
        if _flag_of_setting(key, value) in WRITING_FLAGS and value.strip():
            written.append(value.strip())
    return written


def redirected_preset(text: str, scratch: str) -> str:
    """A router's preset, with every path that a child would write replaced by one in `scratch`."""

    def redirect(setting: re.Match[str]) -> str:
        start, key, value = setting.groups()
        flag_name = _flag_of_setting(key, value)
        if flag_name not in WRITING_FLAGS or not value.strip():
            return setting[0]
        return start + _our_place(flag_name, value.strip(), scratch)

    return _PRESET_SETTING.sub(redirect, text)
