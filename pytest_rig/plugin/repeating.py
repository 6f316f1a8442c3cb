"""Turns a pytest test into a function that can be called again, on another build."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import pytest

from pytest_rig.config.rig import CANDIDATE
from pytest_rig.core.outcomes import NotApplicable, RigFault
from pytest_rig.plugin.markers import Requirements
from pytest_rig.plugin.verdicts import findings_in
from pytest_rig.runtime.repeatable import RepeatableTest
from pytest_rig.runtime.rig import Rig


def repeatable(item: pytest.Item, needs: Requirements) -> RepeatableTest | None:
    """The test with our fixtures made anew and its other arguments as they were, or None if it cannot be repeated."""
    if not isinstance(item, pytest.Function) or needs.request.variant != CANDIDATE or needs.runs_last:
        return None
    makers: dict[str, Callable[[Rig], object]] = {
        "rig": lambda rig: rig,
        "judge": lambda rig: rig.judge,
        "llama_server": lambda rig: rig.serve(rig.resolve(needs.request), fresh=needs.fresh),
        "rpc_workers": lambda rig: rig.serve(rig.resolve(needs.request)).workers,
    }
    function = item.obj
    arguments = list(inspect.signature(function).parameters)
    ours = [name for name in arguments if name in makers]
    others = [name for name in arguments if name not in makers]
    if not ours or any(_is_made_for_the_candidate(item, name) for name in others):
        return None

    # A fixture is missing from `funcargs` if the launch failed before it was made.
    known = dict(getattr(getattr(item, "callspec", None), "params", {})) | (item.funcargs or {})
    if any(name not in known for name in others):
        return None
    values = {name: known[name] for name in others}

    def run(rig: Rig) -> None:
        try:
            function(**values, **{name: makers[name](rig) for name in ours})
        except (AssertionError, pytest.fail.Exception) as error:
            raise RigFault(*findings_in(error)) from None
        except pytest.skip.Exception as error:
            raise NotApplicable(str(error)) from None

    return RepeatableTest(item.name, needs.request.cell, run)


def _is_made_for_the_candidate(item: pytest.Function, fixture: str) -> bool:
    """Whether a fixture may rest on one of ours, directly or through others. Its value would lead to the candidate."""
    definitions = item._fixtureinfo.name2fixturedefs  # pytest has no public way to ask what a fixture needs
    needed = {fixture}
    waiting = [fixture]
    while waiting:
        for definition in definitions.get(waiting.pop(), ()):
            if not definition.func.__module__.startswith("_pytest."):  # as are tmp_path, and each parameter
                waiting += set(definition.argnames) - needed
                needed.update(definition.argnames)
    # Through `request`, a fixture may have fetched any other.
    return "_rig_test" in needed or "request" in needed
