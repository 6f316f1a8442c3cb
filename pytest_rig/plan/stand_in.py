"""The rig of a rehearsal: a user's builds and flags, on a generated model and one CPU core."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_rig.config.layers import Sizes, Variant
from pytest_rig.config.rig import RigConfig
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.plan.cards import without_cards
from pytest_rig.plan.launch import Launch, Request, resolve

_SLOT_CONTEXT = 16384
"""The most tokens that a slot holds. A template with tools is long, in a vocabulary of little more than bytes."""

_OF_THE_MODEL_OR_THE_HOST = re.compile(
    r"""
    model | ^--hf- | docker | mmproj | image | video | mtmd | lora | control-vector | lookup-cache | default$ | ^--fim-
    | ^--rope | ^--yarn | ^--override | logit-bias | draft | ^--spec-synth | embed | embd | rerank | pooling
    | ^--rpc | gpu | device | split | cpu | ^--fit | numa | ^--threads$ | ^--threads-batch | ^--prio | ^--poll
    | ^--ctx-size | per-slot | ^--shard$ | ^--ple$ | ^--moe-cache | ^--hfd- | ^--mcp-servers
    """,
    re.VERBOSE,
)
"""The names of flags that describe the real model, or where and how fast it runs, or that start other servers."""
_WITH_THEIR_OWN_CODE = re.compile(
    r"""
    --spec-(draft-model|type) | --mmproj | --lora(-scaled)? | --logit-bias | --override-kv | --kv-unified-per-slot
    | --embedding | --rerank | --.*-default | --fim-.*
    """,
    re.VERBOSE,
)
"""The names of flags that change a request's way through the server. The last two stand for many flags each."""
_FINDING_LIBRARIES = ("LD_LIBRARY_PATH", "PATH", "GGML_BACKEND_PATH")
"""Without these variables, a build might load another build's libraries."""


def stand_in_rig(rig: RigConfig, models: Mapping[str, str], *, only_stock_flags: bool = False) -> RigConfig:
    """The rig with these model files, by variant, and with no card, router, cell or bar.

    With `only_stock_flags`, a fork's own flags and most variables are left out too, as they may need a card.
    """
    variants = {}
    for name, model in models.items():
        launch = resolve(rig, Request(name))
        own = rig.variants.get(name, Variant())
        changes = {
            "model": _literal(model),
            "args": tuple(map(_literal, _server_flags(launch, only_stock_flags).argv)),
            "unset": launch.server.unset,
            "env": _variables(launch.server.env, only_stock_flags),
            "worker_args": ("-t", "1"),
            "worker_env": {},
            "inherited": (),
        }
        if launch.workers:
            changes["worker_env"] = _variables(launch.workers[0].env, only_stock_flags)
        variants[name] = own.model_copy(update=changes)

    emptied: dict[str, object] = {"args": (), "env": {}}
    of_the_rig: dict[str, object] = {
        **emptied,
        "model": None,
        "unset": (),
        "worker_args": (),
        "worker_env": {},
        "inherited": (),
        "variants": variants,
        "server": rig.server.model_copy(update=emptied),
        # An attached worker serves one client, which is production.
        "workers": tuple(worker.model_copy(update=emptied) for worker in rig.workers if not worker.attached),
        "router": None,
        "served_model": None,
        "cells": {},
        "sizes": Sizes(),
        "bars": {},
        "predict": False,
        "soak": rig.soak.model_copy(update={"duration": None}),
    }
    return without_cards(rig.as_stand_in(of_the_rig))


def serves_alike(rig: RigConfig, stand_in: RigConfig) -> bool:
    """Whether a request takes the same way through the stand-in's server as through the rig's own.

    A router, a draft model, an adapter and a projector each have code of their own. Nor does a stand-in keep every flag
    or variable in which the user has changed the candidate, or those of a fork that it cannot boot with.
    """
    launches = [resolve(rig, Request(name)) for name in stand_in.variants]
    if rig.router or len({(each.model, *each.server.settings.argv) for each in launches}) > 1:
        return False
    real = launches[-1].server
    kept = resolve(stand_in, launches[-1].request).server
    for flag in real.settings:
        has_its_own_code = _WITH_THEIR_OWN_CODE.fullmatch(flag.name) or flag.spelling not in stock_flags()
        if has_its_own_code and flag.name not in kept.settings:
            return False
    for name in real.env.keys() - kept.env.keys() - _variables_of_flags():
        is_under_test = any(each.server.env.get(name) != real.env[name] for each in launches)
        if is_under_test or name.startswith("LLAMA_"):
            return False
    return True


def _server_flags(launch: Launch, only_stock_flags: bool) -> Flags:
    """The launch's flags that mean the same for any model, and those that fit the generated one to one core."""
    settings = launch.server.settings
    dropped = []
    for flag in settings:
        is_unwanted = only_stock_flags and flag.spelling not in stock_flags()
        kinds = flag.value.split(",") if flag.name == "--spec-type" else []
        needs_a_draft = not all(kind.startswith("ngram") for kind in kinds)
        if is_unwanted or needs_a_draft or _OF_THE_MODEL_OR_THE_HOST.search(flag.name):
            dropped.append(flag.name)

    most = _SLOT_CONTEXT * max(1, settings.number("-np") or 1)
    context = min(most, settings.number("-c") or most)
    # A context that is short for the real model would be four times too short for this vocabulary.
    ours = ["-c", str(max(context, most // 2)), "-t", "1"]
    if any(not worker.attached for worker in launch.workers):
        ours += ["-ngl", "99"]
    return settings.without(dropped).then(Flags.parse(ours))


def _variables_of_flags() -> set[str]:
    """The variables that stand for a stock flag. `_server_flags` takes these in."""
    return {flag.variable for flag in stock_flags().values() if flag.variable}


def _variables(env: Mapping[str, str], only_for_libraries: bool) -> dict[str, str]:
    """The variables that mean the same for any model, and are no stock flag's."""
    kept = {}
    for name in env.keys() - _variables_of_flags():
        # Other builds have more of them, such as LLAMA_ARG_MODEL_DRAFT.
        as_flag = name.replace("LLAMA_ARG_", "--").replace("_", "-").lower()
        is_of_the_model = name.startswith("LLAMA_ARG_") and _OF_THE_MODEL_OR_THE_HOST.search(as_flag)
        if name in _FINDING_LIBRARIES or not (only_for_libraries or is_of_the_model):
            kept[name] = _literal(env[name])
    return dict(sorted(kept.items()))


def _literal(text: str) -> str:
    """The text has its variables filled in already, so what is left must not be expanded again."""
    return text.replace("${", "$${")
