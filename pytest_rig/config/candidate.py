"""`--rig-candidate-args` and `--rig-candidate-model`: another launch for the candidate, with no edit of rigs.toml."""

from __future__ import annotations

import os
from typing import Any

from pytest_rig.config.fields import split_arguments
from pytest_rig.config.layers import FlagEdits, Variant
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.variables import has_drive
from pytest_rig.core.outcomes import InputError


def with_changed_candidate(rig: RigConfig, args: str | None, model: str | None) -> RigConfig:
    """The rig with these flags added to its candidate's, and with this model in place of its candidate's.

    A rig with no baseline gets its unchanged candidate as one. The two sides may then run the same binaries.
    """
    if rig.server.attached:
        raise InputError(f"rig {rig.name} attaches to a running server, so its flags and model cannot be changed")
    if BASELINE not in rig.variant_names:
        rig = _with_candidate_as_baseline(rig)

    candidate = rig.variants.get(CANDIDATE, Variant())
    changes: dict[str, Any] = {}
    if args is not None:
        own = FlagEdits(args=candidate.args, unset=candidate.unset, worker_args=candidate.worker_args)
        changes = {"inherited": (*candidate.inherited, own), "args": _words(args), "unset": (), "worker_args": ()}
    if model is not None:
        changes["model"] = _model_path(model, is_on_this_machine=rig.server.host is None)
    variants = rig.variants | {CANDIDATE: candidate.model_copy(update=changes)}
    return rig.model_copy(update={"variants": variants, "build": rig.build.model_copy(update={"same_binaries": True})})


def _with_candidate_as_baseline(rig: RigConfig) -> RigConfig:
    def with_baseline(builds: dict[str, Any]) -> dict[str, Any]:
        return builds | {BASELINE: builds[CANDIDATE]} if CANDIDATE in builds else builds

    server, *workers = (
        process.model_copy(update={"bin": with_baseline(process.bin), "image": with_baseline(process.image)})
        for process in rig.processes
    )
    return rig.model_copy(update={"variants": with_baseline(rig.variants), "server": server, "workers": tuple(workers)})


def _words(args: str) -> tuple[str, ...]:
    try:
        words = split_arguments(args)
    except ValueError as error:
        raise InputError(f"--rig-candidate-args: {error}") from None
    if not words or not words[0].startswith("-"):
        raise InputError(f'--rig-candidate-args: {args!r} does not start with a flag; write it like "-c 8192"')
    return tuple(map(_literal, words))


def _model_path(model: str, *, is_on_this_machine: bool) -> str:
    """A path in rigs.toml starts from that file's folder, but one on the command line from the current folder."""
    if not model:
        raise InputError("--rig-candidate-model: name a GGUF file")
    if is_on_this_machine and not model.startswith(("builtin:", "~")) and not has_drive(model):
        model = os.path.abspath(model)
    return _literal(model)


def _literal(text: str) -> str:
    """The shell has filled in the variables already, so what is left must not be expanded as rigs.toml's are."""
    return text.replace("${", "$${")
