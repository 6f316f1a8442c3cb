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

_OF_RIG_TESTS = ("launch", "requires", "each", "smoke", "rehearsed", "shares_boots")


def names_in(expression: str) -> list[str]:
    """The markers that `-m` asks for, as against those that it rules out."""

    def walk(node: ast.AST, wanted: bool) -> Iterator[str]:
        if isinstance(node, ast.Name) and wanted:
            yield node.id
        elif isinstance(node, ast.Call):  # marker(key=value)
            yield from walk(node.func, wanted)
        elif isinstance(node, ast.UnaryOp):  # not ...
            yield from walk(node.operand, not wanted)
        else:
            for child in ast.iter_child_nodes(node):
                yield from walk(child, wanted)

    with contextlib.suppress(SyntaxError):
        return list(walk(ast.parse(" ".join(expression.split())), True))
    return []


def _registered(config: pytest.Config) -> set[str]:
    """The names of the markers that pytest knows."""
    return {line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers")}


def refuse_gates_without_tests(
    config: pytest.Config, named: Sequence[str], items: Sequence[pytest.Item], gates: Collection[str]
) -> None:
    """Raises InputError if the command line names a gate that has no test, or a marker that does not exist."""
    used = {mark.name for item in items for mark in item.iter_markers()}
    for name in named:
        if name in used:
            continue
        if name in gates:
            raise InputError(f"{name} was asked for, and no test has that marker; `pytest-rig init --update` adds it")
        if name not in _registered(config):
            raise InputError(f"-m: no test has the marker {name!r}; {suggest(name, gates, 'gates')}")


def refuse_misspelt_markers(item: pytest.Item, gates: Collection[str], *, is_rig_test: bool) -> None:
    """Raises InputError if the test has an unknown marker that is nearly one of ours."""
    registered = _registered(item.config)
    ours = [*gates, *_OF_RIG_TESTS] if is_rig_test else list(gates)
    unknown = [mark.name for mark in item.iter_markers() if mark.name not in registered]
    for name in unknown:
        if close := difflib.get_close_matches(name.lower(), ours, n=1, cutoff=0.7):
            fix = f"did you mean {close[0]!r}? If not, register it in pytest's `markers` or in rigs.toml's [gates]"
            raise InputError(f"{item.nodeid}: there is no marker {name!r}; {fix}")


def refuse_misspelt_bars(rig: RigConfig, bars: Sequence[ConfiguredBar]) -> None:
    """Raises InputError for a bar on a name that is nearly a known metric's.

    Any other unknown name may be a test's own metric, and is an error only once the run has not measured it.
    """
    known = [*MEASURES, *rig.logs.events]
    for bar in bars:
        name = kind_of(bar.metric)
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
        # A name that holds a known one whole, such as my_decode_rate, is no slip of the finger.
        if close and close[0] not in name:
            fix = f"did you mean {close[0]!r}? A metric of your own is declared with `measures`"
            raise InputError(f"{rig.where(bar.key)}: nothing measures {name!r}; {fix}")
