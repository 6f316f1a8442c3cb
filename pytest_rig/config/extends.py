"""Lets a rig or a cell build on another."""

from __future__ import annotations

from typing import Any

from pytest_rig.config.fields import split_arguments, suggest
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
    if not all(isinstance(table.get("inherited", ()), tuple) for table in (parent, child)):
        return parent | child  # someone wrote our own key, which validation refuses
    edits = {key: parent[key] for key in FlagEdits.model_fields if key in parent}
    merged = {key: value for key, value in parent.items() if key not in edits}
    for key, value in child.items():
        old = merged.get(key)
        if key in ("variants", "cells", "bars") and isinstance(old, dict) and isinstance(value, dict):
            value = old | {n: t if key == "bars" else _merge_layer(old.get(n), t) for n, t in value.items()}
        elif key != "sweep" and not (key == "server" and _is_attached(old) != _is_attached(value, old)):
            value = _merge(old, value)
        merged[key] = value
    earlier = (_unless_set_again(each, child) for each in (*parent.get("inherited", ()), edits))
    return merged | {"inherited": (*earlier, *child.get("inherited", ()))}


def _is_attached(server: Any, inherited: Any = None) -> bool:
    """A child that gives only an `api_key` is of its parent's kind."""
    if isinstance(server, dict) and server.keys() <= {"api_key"}:
        server = inherited
    return isinstance(server, dict) and "url" in server


def _unless_set_again(edits: Raw, child: Raw) -> Raw:
    """Variables do not stack, so a parent's `unset` would otherwise take away what its child sets."""
    again = {name for key in ("env", "worker_env") if isinstance(child.get(key), dict) for name in child[key]}
    try:
        return edits | {"unset": [name for name in split_arguments(edits.get("unset", ())) if name not in again]}
    except ValueError:
        return edits


def _merge(parent: Any, child: Any) -> Any:
    if isinstance(parent, dict) and isinstance(child, dict):
        return parent | {key: _merge(parent.get(key), value) for key, value in child.items()}
    return child
