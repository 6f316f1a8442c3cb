"""The paths of the models that a launch names, where `builtin:SPEC` stands for a built-in one.

A flag that stands for a download, such as `--gpt-oss-20b-default`, is not resolved: the rig still needs a `model`.
"""

from __future__ import annotations

from collections.abc import Iterable

from pytest_rig import provision
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama import paths
from pytest_rig.llama.flags import Flags

_PREFIX = "builtin:"


def locate_model(rig: RigConfig, key: str, text: str) -> tuple[str, str | None, str | None]:
    """The model's path, its spec if it is built in, and the reason if another built-in model stands in for it."""
    name = expand(rig, key, text)
    if not name:
        return "", None, None
    if not name.startswith(_PREFIX):
        return expand_path(rig, key, text, rig.server.host), None, None
    spec = name.removeprefix(_PREFIX)
    path = _builtin_path(rig, key, spec)
    if replacement := provision.stand_in(spec):
        other_spec, reason = replacement
        return _builtin_path(rig, key, other_spec), other_spec, reason
    return path, spec, None


def _builtin_path(rig: RigConfig, key: str, spec: str) -> str:
    """Where a built-in model is, or will be once it is made."""
    try:
        return str(provision.builtin_model(spec, make=False))
    except InputError as error:
        raise InputError(f"{rig.where(key)}: {error}") from None


def with_builtin_paths(rig: RigConfig, flags: Flags) -> tuple[Flags, list[str]]:
    """A server's flags with the paths of a built-in projector and draft filled in, and the specs of those models."""
    specs = []
    for flag in ("--mmproj", "-md"):
        value = flags.value(flag) or ""
        if value.startswith(_PREFIX):
            spec = value.removeprefix(_PREFIX)
            specs.append(spec)
            flags = flags.then(Flags.parse([flag, _builtin_path(rig, "args", spec)]))
    return flags, specs


def files_of_router_models(rig: RigConfig, command_lines: Iterable[Flags]) -> tuple[list[str], list[str]]:
    """Every file that a router's children read with these flags, and the specs of the built-in models among them."""
    files = []
    specs = []
    for flags in command_lines:
        for _, path in paths.named(flags, paths.READ):
            if path.startswith(_PREFIX):
                spec = path.removeprefix(_PREFIX)
                specs.append(spec)
                files.append(_builtin_path(rig, "router", spec))
            else:
                files += paths.shards(path)
    return files, specs
