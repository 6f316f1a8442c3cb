"""The two sides of an upgrade. Both have production's launch, so that what is tested is what will run."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Mapping
from typing import TypeVar

from pytest_rig.config.layers import Variant
from pytest_rig.config.load import Config
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig, ServerProcess, WorkerProcess
from pytest_rig.config.variables import escape, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.llama.programs import SERVER
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, has_variant, resolve, with_variables

_Process = TypeVar("_Process", ServerProcess, WorkerProcess)
_Value = TypeVar("_Value")


def link_on(rig: RigConfig, host: str | None) -> str | None:
    """The rig's `upgrade.link` as a whole path, or None. On another host it may start with ~."""
    if rig.upgrade.link is None:
        return None
    return expand_path(rig, "upgrade.link", rig.upgrade.link, host).rstrip("/")


def below(folder: str, path: str) -> str | None:
    """The rest of a path that lies in a folder: "" for the folder itself, and None for a path outside it."""
    if path == folder:
        return ""
    if path.startswith(f"{folder}/"):
        return path.removeprefix(f"{folder}/")
    return None


def link_is_the_program(link: str, process: ProcessPlan) -> bool:
    """Whether the link leads to llama-server itself, as one in a folder on PATH does, and not to a folder."""
    return not process.flags.worker and link == posixpath.join(process.bin, SERVER[0])


def starts_from_link(rig: RigConfig, process: ProcessPlan) -> bool:
    link = link_on(rig, process.host)
    if link is None:
        return False
    return below(link, process.bin) is not None or link_is_the_program(link, process)


def production_launch(rig: RigConfig) -> Launch:
    """The launch that production runs: that of the variant which starts from the link, or else the baseline.

    An imported rig has only a candidate, which is then the one.
    """
    if rig.server.attached:
        raise InputError(f"rig {rig.name} attaches to a running server; import the file that starts that server")
    variants = [name for name in (BASELINE, CANDIDATE) if has_variant(rig, name)] or [CANDIDATE]
    launches = [resolve(rig, Request(name)) for name in variants]
    for launch in launches:
        if starts_from_link(rig, launch.server):
            return launch
    return launches[0]


def with_production_on_both_sides(config: Config, name: str, builds: Mapping[str, str | None]) -> Config:
    """The file's rigs, of which one has production's launch as its baseline and as its candidate.

    `builds` are the folders that will replace the two sides' own. A variable that leads into the link, such as
    LD_LIBRARY_PATH, is made to lead into each, or the new server would be tested with the old libraries.
    """
    rig = config.rig(name)
    launch = production_launch(with_variables(rig))
    production = rig.variants.get(launch.variant, Variant()).model_copy(update={"commit": None, "source": None})
    # A key that the user has not set must stay unset, since a release then measures rounding.
    candidate = rig.variants.get(CANDIDATE, Variant())
    strictness = {key: getattr(candidate, key) for key in candidate.model_fields_set & {"exact", "tolerances"}}
    sides = {BASELINE: production, CANDIDATE: production.model_copy(update=strictness)}
    for side, folder in builds.items():
        if folder:
            sides[side] = _with_variables_into(sides[side], launch, folder)
    changes = {
        "variants": rig.variants | sides,
        "server": _with_build_of(rig.server, launch.variant),
        "workers": tuple(_with_build_of(worker, launch.variant) for worker in rig.workers),
    }
    return dataclasses.replace(config, rigs=config.rigs | {name: rig.model_copy(update=changes)})


def _with_build_of(process: _Process, variant: str) -> _Process:
    """The process, with the `bin` or `image` that its own table has for a variant given to both sides."""

    def for_both_sides(builds: Mapping[str, _Value]) -> dict[str, _Value]:
        others = {name: build for name, build in builds.items() if name not in (BASELINE, CANDIDATE)}
        if variant in builds:
            return others | dict.fromkeys((BASELINE, CANDIDATE), builds[variant])
        return others

    return process.model_copy(update={"bin": for_both_sides(process.bin), "image": for_both_sides(process.image)})


def _with_variables_into(variant: Variant, launch: Launch, folder: str) -> Variant:
    """The variant, with each variable that leads into the link leading into another build's folder."""
    env = dict(variant.env)
    worker_env = dict(variant.worker_env)
    for process in launch.owned:
        table = worker_env if process.flags.worker else env
        for name, value in process.env.items():
            moved = ":".join(_in_other_build(launch.rig, process, path, folder) for path in value.split(":"))
            if moved != value:
                table[name] = escape(moved)
    return variant.model_copy(update={"env": env, "worker_env": worker_env})


def _in_other_build(rig: RigConfig, process: ProcessPlan, path: str, folder: str) -> str:
    """What a path in production's build becomes in the build whose programs are in `folder`. Others stay."""
    link = link_on(rig, process.host) or process.bin
    programs = below(link, process.bin)
    rest = below(link, posixpath.normpath(path if process.host else os.path.expanduser(path)))
    if programs is None or rest is None:
        return path
    if programs and not folder.endswith(f"/{programs}"):
        return folder  # an archive, which has its libraries beside its programs
    return posixpath.normpath(posixpath.join(folder.removesuffix(programs), rest))
