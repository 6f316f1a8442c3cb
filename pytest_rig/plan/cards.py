"""What a launch says about GPUs in its flags and variables, and the same rig with none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from pytest_rig.config.rig import RigConfig
from pytest_rig.llama.flags import Flags, stock_flags

ALL = "all"
"""As a process's `gpu`: whatever cards its host has, as for a program that is started without naming any."""
CARD_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
"""They choose the cards that CUDA and ROCm show to a process."""

# llama.cpp refuses a device that it does not have, and `-sm row` and `-sm tensor` need one.
_PLACING_FLAGS = ("--device", "-devd", "-mmdev", "-ot", "-otd", "-ts", "-mg", "-sm", "--fit-target")

_Table = TypeVar("_Table", bound=BaseModel)


def without_cards(rig: RigConfig) -> RigConfig:
    """Return the rig as it would run on hosts that have no GPU.

    Its processes are shown no card, lose the flags that place work on one, and are guarded by `host_floor` alone.
    """
    no_card = {"gpu": (), "memory": None, "floor": None, "ceiling": None}
    cells = {}
    for name, cell in rig.cells.items():
        matrix = {axis: _each_without_placing(switches) for axis, switches in cell.matrix.items()}
        cells[name] = _without_placing(cell).model_copy(update={"matrix": matrix})
    changes = {
        "floor": rig.host_floor,
        "server": _without_placing(rig.server).model_copy(update=no_card),
        "workers": tuple(_without_placing(worker, is_worker=True).model_copy(update=no_card) for worker in rig.workers),
        "variants": _each_without_placing(rig.variants),
        "cells": cells,
    }
    return _without_placing(rig).model_copy(update=changes)


def _each_without_placing(tables: Mapping[str, _Table]) -> dict[str, _Table]:
    return {name: _without_placing(table) for name, table in tables.items()}


def _without_placing(table: _Table, *, is_worker: bool = False) -> _Table:
    """Return a layer or a process's table without the flags and variables that show or name a card."""
    variables = {*CARD_VARIABLES, "GGML_VK_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"}
    variables.update(stock_flags()[flag].variable or "" for flag in _PLACING_FLAGS)
    changes: dict[str, Any] = {}
    for key, value in table:
        if key == "worker_args" or (key == "args" and is_worker):
            changes[key] = tuple(Flags.parse(value, worker=True).without(["--device"]).argv)
        elif key == "args":
            changes[key] = tuple(Flags.parse(value).without(_PLACING_FLAGS).argv)
        elif key in ("env", "worker_env"):
            changes[key] = {name: text for name, text in value.items() if name not in variables}
        elif key == "unset":  # to unset a variable that hides the cards would show them
            changes[key] = tuple(name for name in value if name not in variables)
        elif key == "inherited":
            changes[key] = tuple(_without_placing(edits) for edits in value)
        elif key == "floor":
            changes[key] = None
    return table.model_copy(update=changes)
