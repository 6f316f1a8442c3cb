"""What a test's `launch` and `requires` markers ask of a rig."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import BASELINE, CANDIDATE, CONTROL, RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import Request, resolve, variants_of
from pytest_rig.plan.requirements import NOT_OURS, Undefined, lack

_NEEDS: dict[str, tuple[Callable[[RigConfig, Request], object], str]] = {
    "workers": (lambda rig, request: resolve(rig, request).workers, "the rig has no RPC workers"),
    "gpu": (lambda rig, _: any(p.gpu or p.memory for p in rig.processes), "the rig has no GPU"),
    "ownership": (lambda rig, _: not rig.server.attached, NOT_OURS),
    "language": (lambda rig, request: resolve(rig, request).speaks, "the model is generated, and knows no language"),
    "recall": (lambda rig, request: resolve(rig, request).recalls, "the model's weights are random"),
    "production": (lambda rig, _: rig.production, "the rig has no [production]"),
    "feature": (lambda rig, _: rig.feature, "the rig has no [feature]"),
}
_SERVER_FIXTURES = {"llama_server", "rpc_workers"}


@dataclass(frozen=True)
class Requirements:
    request: Request
    """What `llama_server` is."""
    boots: tuple[Request, ...]
    """Every launch that the test is known to use."""
    lack: str | None
    """Why the test is skipped on this rig."""
    fresh: bool = False
    any_boot: bool = False
    """It only looks at what its launches loaded, so an earlier boot will do."""
    runs_last: bool = False
    build_flags: tuple[str, ...] = ()
    """The test is skipped unless the server's `--help` has them."""
    is_mistaken: bool = False
    """What it lacks, every rig does; so it is an error, and no skip."""


def requirements_of(item: pytest.Item, rig: RigConfig) -> Requirements:
    try:
        return _read(item, rig)
    except Undefined as error:
        return Requirements(Request(), (), str(error), is_mistaken=True)


def _read(item: pytest.Item, rig: RigConfig) -> Requirements:
    options: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers("launch"))):
        if mark.args:
            raise InputError(f"launch{mark.args}: takes keywords only, such as launch(cell={mark.args[0]!r})")
        options |= mark.kwargs
    fresh, any_boot = bool(options.pop("fresh", False)), bool(options.pop("any_boot", False))
    if (variants := options.pop("variants", ())) == "all":
        variants = variants_of(rig)[::-1]
    elif not isinstance(variants, list | tuple):
        raise InputError(f'launch(variants={variants!r}): give a list of names, or "all"')
    if (cell := options.pop("cell_if_defined", None)) in rig.cells and not rig.server.attached:
        options.setdefault("cell", cell)
    if (each := item.get_closest_marker("each")) and each.args[0] == "cell":
        options.setdefault("cell", item.callspec.params["cell"])  # type: ignore[attr-defined]
    request = Request.of(**options)
    if not variants and _SERVER_FIXTURES & set(getattr(item, "fixturenames", ())):
        variants = [request.variant]
    boots = tuple(Request(variant, request.cell, request.overrides) for variant in variants)

    marks = list(item.iter_markers("requires"))
    needs = [*(need for mark in marks for need in mark.args), *(["ownership"] if fresh else [])]
    reason = next(filter(None, (lack(rig, each) for each in (request, *boots))), None)
    reason = reason or next(filter(None, (_unmet(rig, request, need) for need in needs)), None)
    for key, value in (pair for mark in marks for pair in mark.kwargs.items()):
        reason = reason or _unmet_keyword(rig, request, key, value)
    build_flags = tuple(mark.kwargs["build_flag"] for mark in marks if "build_flag" in mark.kwargs)
    return Requirements(request, boots, reason, fresh, any_boot, "production" in needs, build_flags)


def _unmet(rig: RigConfig, request: Request, need: str) -> str | None:
    if need in (BASELINE, CANDIDATE, CONTROL):
        return lack(rig, Request(need))
    if need not in _NEEDS:
        raise InputError(f"requires({need!r}): {suggest(str(need), [*_NEEDS, BASELINE, CONTROL], 'needs')}")
    has, reason = _NEEDS[need]
    return None if has(rig, request) else reason


def _unmet_keyword(rig: RigConfig, request: Request, key: str, value: Any) -> str | None:
    if key == "variant":
        return lack(rig, Request(value))
    if key == "workers":
        return None if len(resolve(rig, request).workers) >= value else f"needs {value} RPC workers"
    if key == "build_flag":
        return None  # only the binary can say
    if key == "flag":
        return None if value in resolve(rig, request).server.flags else f"the launch has no {value}"
    if key == "setting":
        found: object = rig
        for name in value.split("."):
            if found and not hasattr(found, name):
                raise InputError(f"requires(setting={value!r}): a rig has no such key")
            found = found and getattr(found, name)
        return None if found else f"the rig sets no {value}"
    return _unmet(rig, request, key) if value else None
