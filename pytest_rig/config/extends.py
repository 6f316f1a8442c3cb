"""Lets a rig or a cell build on another."""

from __future__ import annotations

from typing import Any

from pytest_rig.config.fields import suggest
from pytest_rig.config.layers import FlagEdits

Raw = dict[str, Any]


class BadExtends(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def flatten(tables: Raw, plural: str) -> Raw:
    """Each table with what it extends merged in, parents before their children."""
    done: Raw = {}

    def visit(name: str, path: tuple[str, ...]) -> Any:
        if name in path:
            raise BadExtends(path[-1], f"goes round in a circle: {' -> '.join((*path, name))}; remove one link")
        table = tables[name]
        parent = table.get("extends") if isinstance(table, dict) else None
        if name not in done and isinstance(parent, str):
            if parent not in tables:
                raise BadExtends(name, f"{parent!r} does not exist; {suggest(parent, tables, plural)}")
            table = _merge_layer(visit(parent, (*path, name)), table)
        return done.setdefault(name, table)

    for name in tables:
        visit(name, ())
    return done


def _merge_layer(parent: Any, child: Any) -> Any:
    """Flags are not merged here: they stack up, to be overridden flag by flag when a launch is resolved."""
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    edits = {key: parent[key] for key in FlagEdits.model_fields if key in parent}
    merged = {key: value for key, value in parent.items() if key not in edits}
    for key, value in child.items():
        old = merged.get(key)
        if key in ("variants", "cells", "bars") and isinstance(old, dict) and isinstance(value, dict):
            value = old | {n: t if key == "bars" else _merge_layer(old.get(n), t) for n, t in value.items()}
        elif not (key == "server" and isinstance(value, dict) and "url" in value):
            value = _merge(old, value)
        merged[key] = value
    return merged | {"inherited": [*parent.get("inherited", ()), edits, *child.get("inherited", ())]}


def _merge(parent: Any, child: Any) -> Any:
    if isinstance(parent, dict) and isinstance(child, dict):
        return parent | {key: _merge(parent.get(key), value) for key, value in child.items()}
    return child
