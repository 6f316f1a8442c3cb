"""What a test's `launch` and `requires` markers ask of a rig."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import BASELINE, CANDIDATE, CONTROL, RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.plan.launch import Request, resolve, variants_of
from pytest_rig.plan.requirements import NOT_OURS, Undefined, why_rig_cannot_run

# For each word that `requires` takes: how to tell that a rig has it, and the reason for the skip if not.
_NEEDS: dict[str, tuple[Callable[[RigConfig, Request], object], str]] = {
    "workers": (lambda rig, request: resolve(rig, request).workers, "the rig has no RPC workers"),
    "gpu": (lambda rig, _: any(p.gpu or p.memory for p in rig.processes), "the rig has no GPU"),
    "ownership": (lambda rig, _: not rig.server.attached, NOT_OURS),
    "language": (
        lambda rig, request: resolve(rig, request).writes_language,
        "the model is generated, and knows no language",
    ),
    "recall": (lambda rig, request: resolve(rig, request).can_recall, "the model's weights are random"),
    "production": (lambda rig, _: rig.production, "the rig has no [production]"),
    "feature": (lambda rig, _: rig.feature, "the rig has no [feature]"),
}
_SERVER_FIXTURES = {"llama_server", "rpc_workers"}


@dataclass(frozen=True)
class Requirements:
    """What one test needs of one rig."""

    request: Request
    """The launch that `llama_server` gives."""
    boots: tuple[Request, ...]
    """Every launch that the test is known to use."""
    skip_reason: str | None
    """What the rig lacks for this test, if anything."""
    fresh: bool = False
    any_boot: bool = False
    """The test only looks at what its launches loaded, so an earlier boot will do."""
    runs_last: bool = False
    build_flags: tuple[str, ...] = ()
    """The test is skipped unless the server's `--help` has these."""
    is_mistaken: bool = False
    """No rig in the file has what it needs, so it is an error and no skip."""


def requirements_of(item: pytest.Item, rig: RigConfig) -> Requirements:
    """Reads the test's markers. Raises InputError if one of them is wrongly written."""
    try:
        return _read_markers(item, rig)
    except Undefined as error:
        return Requirements(Request(), (), str(error), is_mistaken=True)


def _read_markers(item: pytest.Item, rig: RigConfig) -> Requirements:
    options = _launch_options(item, rig)
    fresh = bool(options.pop("fresh", False))
    any_boot = bool(options.pop("any_boot", False))
    variants = _variants(options.pop("variants", ()), rig)
    request = Request.of(**options)
    if not variants and _SERVER_FIXTURES & set(getattr(item, "fixturenames", ())):
        variants = [request.variant]
    boots = tuple(Request(variant, request.cell, request.overrides) for variant in variants)

    marks = list(item.iter_markers("requires"))
    needs = [need for mark in marks for need in mark.args]
    if fresh:
        needs.append("ownership")
    keywords = [pair for mark in marks for pair in mark.kwargs.items()]

    def reasons() -> Iterator[str | None]:
        """Lazily, as a later need cannot be looked up on a rig that lacks the launch."""
        for each in (request, *boots):
            yield why_rig_cannot_run(rig, each)
        for need in needs:
            yield _unmet(rig, request, need)
        for key, value in keywords:
            yield _unmet_keyword(rig, request, key, value)

    return Requirements(
        request,
        boots,
        skip_reason=next((reason for reason in reasons() if reason), None),
        fresh=fresh,
        any_boot=any_boot,
        runs_last="production" in needs,
        build_flags=tuple(value for key, value in keywords if key == "build_flag"),
    )


def _launch_options(item: pytest.Item, rig: RigConfig) -> dict[str, Any]:
    """The keywords of the test's `launch` markers, with its cell settled. The function's override the module's."""
    options: dict[str, Any] = {}
    for mark in reversed(list(item.iter_markers("launch"))):
        if mark.args:
            raise InputError(f"launch{mark.args}: takes keywords only, such as launch(cell={mark.args[0]!r})")
        options |= mark.kwargs

    optional_cell = options.pop("cell_if_defined", None)
    if optional_cell in rig.cells and not rig.server.attached:
        options.setdefault("cell", optional_cell)
    each = item.get_closest_marker("each")
    if each and each.args[0] == "cell":
        options.setdefault("cell", item.callspec.params["cell"])  # type: ignore[attr-defined]
    return options


def _variants(value: object, rig: RigConfig) -> Sequence[str]:
    """The names that `launch(variants=value)` stands for."""
    if value == "all":
        return variants_of(rig)[::-1]  # the candidate last, so that it is still up for the next test
    if not isinstance(value, list | tuple):
        raise InputError(f'launch(variants={value!r}): give a list of names, or "all"')
    return value


def _unmet(rig: RigConfig, request: Request, need: str) -> str | None:
    """Why the rig does not meet `requires(need)`, or None if it does."""
    if need in (BASELINE, CANDIDATE, CONTROL):
        return why_rig_cannot_run(rig, Request(need))
    if need not in _NEEDS:
        raise InputError(f"requires({need!r}): {suggest(str(need), [*_NEEDS, BASELINE, CONTROL], 'needs')}")
    has, reason = _NEEDS[need]
    return None if has(rig, request) else reason


def _unmet_keyword(rig: RigConfig, request: Request, key: str, value: Any) -> str | None:
    """Why the rig does not meet `requires(key=value)`, or None if it does."""
    if key == "variant":
        return why_rig_cannot_run(rig, Request(value))
    if key == "workers":
        return None if len(resolve(rig, request).workers) >= value else f"needs {value} RPC workers"
    if key == "build_flag":
        return None  # only the binary can say, so the runner asks it
    if key == "flag":
        return None if value in resolve(rig, request).server.flags else f"the launch has no {value}"
    if key == "setting":
        return None if _is_set(rig, value) else f"the rig sets no {value}"
    return _unmet(rig, request, key) if value else None


def _is_set(rig: RigConfig, dotted_key: str) -> bool:
    """Whether a key such as `perf.in_cells` has a value that is neither empty nor false."""
    value: object = rig
    for name in dotted_key.split("."):
        if not hasattr(value, name):
            raise InputError(f"requires(setting={dotted_key!r}): a rig has no such key")
        value = getattr(value, name)
        if not value:
            return False
    return True
