"""Validates llama.cpp builds on real hardware rigs.

This is what a rig test imports. Names load on first use, because every pytest run on the machine imports this module.
"""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "outcomes": "Cause Finding InputError Metric NotApplicable RigFault Verdict",
    "config.bars": "Bar at_least at_most near",
    "llama.reply": "Reply",
    "deploy.rig": "Rig",
    "deploy.server": "Server Worker",
    "deploy.trial": "Measure Result measures",
    "scenarios.scenario": "scenario",
    "scenarios.composition": "composition",
    "scenarios.feature": "feature_evidence tensor_overrides",
    "scenarios.depth": "answers_at_depth",
    "scenarios.independence": "independence",
    "scenarios.round_trip": "state_round_trip",
    "scenarios.sanity": "sanity",
    "scenarios.multiturn": "multiturn",
    "scenarios.prefill": "prefill",
    "scenarios.recall": "plant recall",
    "experiments.build": "build_identity own_tests",
    "experiments.kv_types": "attention_modes",
    "experiments.source": "protected_paths",
    "experiments.state": "state_parity",
    "experiments.sweep": "sweep",
    "experiments.parity": "parity",
    "experiments.speed": "speed",
    "experiments.quality": "quality",
    "experiments.modes": "launch_mode",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_all() -> None:
    """Imports every scenario, so that all their metrics are known."""
    for name in __all__:
        __getattr__(name)
