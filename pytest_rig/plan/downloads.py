"""Puts the files of llama.cpp's cache in place of `-hf` and the like, so that no build chooses or downloads any.

What is found is remembered until this process ends. Both sides of a comparison then load the same files, even if
production updates its cache in between.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.agent import files
from pytest_rig.agent.wire import FileFacts
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.core.text import read_text
from pytest_rig.llama import model_cache
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.llama.model_cache import Disk, ModelCache, NotCached
from pytest_rig.plan import layering

NOT_LOOKED_UP = "llama.cpp's cache on the server's host could not be looked at"

_OTHER_SPELLINGS = {
    "LLAMA_ARG_HFD_REPO": "--spec-draft-hf",
    "LLAMA_ARG_NO_MMPROJ": "--no-mmproj",
    "LLAMA_ARG_NO_MMPROJ_AUTO": "--no-mmproj",
}
"""Variables that flags.txt lacks: those of older builds, and the negative form of a switch."""
_DECIDING_FLAGS = (*model_cache.FLAGS, "-m", "-md", "--mmproj", "--mmproj-auto", "--spec-type", "--spec-default")


@dataclass(frozen=True)
class Files:
    """The outcome of a look into the cache."""

    flags: Flags
    """`-m`, `--mmproj`, `-md` and `--spec-type`, as far as the cache decides them."""
    problem: str | None = None


class _LocalDisk:
    def listing(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def read_text(self, path: str, limit: int) -> str:
        return read_text(Path(path))[:limit]

    def inspect(self, paths: list[str]) -> list[FileFacts | None]:
        return [files.inspect(path) for path in paths]


_found: dict[object, Files] = {}
_remote_hosts: dict[str, tuple[Disk, Mapping[str, str]]] = {}


@contextlib.contextmanager
def looking_at(host: str, disk: Disk, env: Mapping[str, str]) -> Iterator[None]:
    """Within this, launches on another host are planned with its files, and with the environment of its login."""
    _remote_hosts[host] = (disk, env)
    try:
        yield
    finally:
        del _remote_hosts[host]


def with_cached_files(
    rig: RigConfig,
    layers: Sequence[layering.KeyedLayer],
    flags: Flags,
    env: dict[str, str],
    unset: Sequence[str],
    model: str,
) -> tuple[Flags, dict[str, str], Files]:
    """Return a server's flags and variables with files in place of `-hf` and the like, and what the cache has.

    `model` is the file that the layers name, if they do. A later layer's model replaces an earlier one's download.
    """
    if not names_a_download(_settings_of(flags, env)):
        return flags, env, Files(Flags())
    names_file, names_download = layering.last_model_source(rig, layers)
    if rig.is_stand_in:
        flags, env = _without_flags(flags, env, model_cache.FLAGS)
    elif not names_download:
        flags, env = _without_flags(flags, env, model_cache.MODEL_FLAGS)

    settings = _settings_of(flags, env)
    if model and names_file:
        settings = settings.then(Flags.parse(["-m", model]))
    cached = look_up(rig, settings, env) if names_a_download(settings) else Files(Flags())
    if cached.problem:
        return flags, env, cached

    flags, env = _without_flags(flags, env, model_cache.FLAGS)
    flags = flags.then(cached.flags.without(["-m", *unset]))
    repository = settings.value("-hf") or settings.value("-dr")
    if repository and "--alias" not in settings:  # it is the name by which production's clients know the model
        flags = flags.then(Flags.parse(["--alias", repository]))
    # The cache may be another user's, in which a driver must not keep its shaders.
    env = {name: value for name, value in env.items() if name not in model_cache.VARIABLES}
    return flags, env, cached


def _settings_of(flags: Flags, env: Mapping[str, str]) -> Flags:
    """Return a server's flags with those that its variables stand for, in the spellings of all builds."""
    settings = flags.with_variables(env)
    for variable, spelling in _OTHER_SPELLINGS.items():
        if variable in env and spelling not in settings:
            value = [env[variable]] if stock_flags()[spelling].takes_value else []
            settings = settings.then(Flags.parse([spelling, *value]))
    return settings


def names_a_download(settings: Flags) -> bool:
    return any(settings.value(name) for name in model_cache.FLAGS)


def _without_flags(flags: Flags, env: Mapping[str, str], names: tuple[str, ...]) -> tuple[Flags, dict[str, str]]:
    """Return a server's flags and variables without these flags, in either form."""
    variables = [stock_flags()[name].variable for name in names]
    variables += [variable for variable, spelling in _OTHER_SPELLINGS.items() if spelling in names]
    return flags.without(names), {name: value for name, value in env.items() if name not in variables}


def look_up(rig: RigConfig, settings: Flags, env: Mapping[str, str]) -> Files:
    """Return the files that a server with these flags and variables takes from the cache on the rig's server host."""
    host = rig.server.host
    own = {name: env[name] for name in model_cache.FOLDER_VARIABLES if env.get(name)}
    disk: Disk | None = _LocalDisk()
    login: Mapping[str, str] = {"HOME": os.path.expanduser("~")}
    if host:
        disk, login = _remote_hosts.get(host, (None, {}))
    elif not own:  # a script that sets none of them gets those of the user's shell
        own = {name: os.environ[name] for name in (*model_cache.VARIABLES, "HOME") if os.environ.get(name)}

    deciding = tuple(flag for name in _DECIDING_FLAGS for flag in settings.all(name))
    key = (rig.file, host, deciding, tuple(own.items()))
    if key not in _found:
        if disk is None:
            return Files(Flags(), NOT_LOOKED_UP)
        folders = {name: _whole_path(rig, path, login["HOME"]) for name, path in own.items()}
        try:
            _found[key] = Files(ModelCache(disk, {**login, **folders}).as_files(settings))
        except NotCached as error:
            _found[key] = Files(Flags(), str(error))
        except (OSError, InputError, RigFault) as error:
            _found[key] = Files(Flags(), f"llama.cpp's cache cannot be read: {error}")
    return _found[key]


def _whole_path(rig: RigConfig, path: str, home: str) -> str:
    """Return the folder that a variable names. A process starts in the folder of rigs.toml."""
    if path == "~" or path.startswith("~/"):
        return home + path[1:]
    if path.startswith("~"):
        return path if rig.server.host else os.path.expanduser(path)
    return path if has_drive(path) else posixpath.join(rig.file.parent, path)
