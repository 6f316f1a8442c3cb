"""Names that would pass in silence: a gate that has no test, and a marker or a metric that is nearly ours."""

from __future__ import annotations

import ast
import contextlib
import difflib
from collections.abc import Collection, Iterator, Sequence

import pytest

import pytest_rig.api  # noqa: F401 (every scenario declares its metrics when it is imported)
from pytest_rig.config.fields import suggest
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError
from pytest_rig.judge.bars import kind_of
from pytest_rig.judge.results import MEASURES
from pytest_rig.record.model import ConfiguredBar

_OF_RIG_TESTS = ("launch", "requires", "each", "smoke")


def names_in(expression: str) -> list[str]:
    """The markers that `-m` asks for, as against those that it rules out."""

    def walk(node: ast.AST, wanted: bool) -> Iterator[str]:
        if isinstance(node, ast.Name) and wanted:
            yield node.id
        for child in [node.func] if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from walk(child, wanted != isinstance(node, ast.UnaryOp))

    with contextlib.suppress(SyntaxError):
        return list(walk(ast.parse(" ".join(expression.split())), True))
    return []


def _registered(config: pytest.Config) -> set[str]:
    return {line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers")}


def refuse_gates_without_tests(
    config: pytest.Config, named: Sequence[str], items: Sequence[pytest.Item], gates: Collection[str]
) -> None:
    """`named` may hold other markers than gates. One that is registered may well have no test."""
    used = {mark.name for item in items for mark in item.iter_markers()}
    for name in (name for name in named if name not in used):
        if name in gates:
            raise InputError(f"{name} was asked for, and no test has that marker; `pytest-rig init --update` adds it")
        if name not in _registered(config):
            raise InputError(f"-m: no test has the marker {name!r}; {suggest(name, gates, 'gates')}")


def refuse_misspelt_markers(item: pytest.Item, gates: Collection[str], *, is_rig_test: bool) -> None:
    registered = _registered(item.config)
    for name in (mark.name for mark in item.iter_markers() if mark.name not in registered):
        ours = [*gates, *_OF_RIG_TESTS * is_rig_test]
        if close := difflib.get_close_matches(name.lower(), ours, 1, 0.7):
            fix = f"did you mean {close[0]!r}? If not, register it in pytest's `markers` or in rigs.toml's [gates]"
            raise InputError(f"{item.nodeid}: there is no marker {name!r}; {fix}")


def refuse_misspelt_bars(rig: RigConfig, bars: Sequence[ConfiguredBar]) -> None:
    """Any other unknown name may be a test's own metric, and is an error only once the run has not measured it."""
    known = [*MEASURES, *rig.logs.events]
    for bar in (bar for bar in bars if kind_of(bar.metric) not in known):
        name = kind_of(bar.metric)
        if (close := difflib.get_close_matches(name, known, 1, 0.85)) and close[0] not in name:
            fix = f"did you mean {close[0]!r}? A metric of your own is declared with `measures`"
            raise InputError(f"{rig.where(bar.key)}: nothing measures {name!r}; {fix}")
