"""Lets a rig or a cell build on another."""

from __future__ import annotations

from typing import Any

from pytest_rig.config.fields import split_arguments, suggest
from pytest_rig.config.layers import FlagEdits

Raw = dict[str, Any]
"""A table as the TOML parser gives it. It is not validated yet, so any value may be of a wrong type."""


class BadExtends(ValueError):
    """The `extends` of the table called `name` cannot be followed."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def flatten(tables: Raw, plural: str) -> Raw:
    """Each table with what it extends merged in, parents before their children. `plural` is "rigs" or "cells"."""
    done: Raw = {}

    def visit(name: str, children: tuple[str, ...]) -> Any:
        if name in children:
            circle = " -> ".join((*children, name))
            raise BadExtends(children[-1], f"goes round in a circle: {circle}; remove one link")
        if name in done:
            return done[name]
        table = tables[name]
        parent = table.get("extends") if isinstance(table, dict) else None
        if isinstance(parent, str):
            if parent not in tables:
                raise BadExtends(name, f"{parent!r} does not exist; {suggest(parent, tables, plural)}")
            table = _merge_layer(visit(parent, (*children, name)), table)
        done[name] = table
        return table

    for name in tables:
        visit(name, ())
    return done


def _merge_layer(parent: Any, child: Any) -> Any:
    """Merge a rig, a variant or a cell into the one that it builds on.

    Flags are not merged here. The parent's stack up under the key `inherited`, and are overridden flag by flag when a
    launch is resolved.
    """
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    if not all(isinstance(table.get("inherited", ()), tuple) for table in (parent, child)):
        return parent | child  # someone wrote our own key, which validation refuses

    parent_edits = {key: parent[key] for key in FlagEdits.model_fields if key in parent}
    merged = {key: value for key, value in parent.items() if key not in parent_edits}
    for key, value in child.items():
        merged[key] = _merge_value(key, merged.get(key), value)
    earlier_edits = [_unless_set_again(edits, child) for edits in (*parent.get("inherited", ()), parent_edits)]
    merged["inherited"] = (*earlier_edits, *child.get("inherited", ()))
    return merged


def _merge_value(key: str, inherited: Any, own: Any) -> Any:
    """The value of one key of a layer. Tables merge key by key; all else is replaced."""
    if not (isinstance(inherited, dict) and isinstance(own, dict)):
        return own
    if key in ("variants", "cells"):
        return inherited | {name: _merge_layer(inherited.get(name), table) for name, table in own.items()}
    if key == "bars":  # each bar is replaced whole
        return inherited | own
    if key == "sweep" or (key == "server" and _changes_ownership(inherited, own)):
        return own
    return _merge_tables(inherited, own)


def _changes_ownership(inherited: Raw, own: Raw) -> bool:
    """Whether a child's server is attached and its parent's is not, or the other way round."""
    if own.keys() <= {"api_key"}:  # which both kinds take
        return False
    return ("url" in inherited) != ("url" in own)


def _unless_set_again(edits: Raw, child: Raw) -> Raw:
    """A parent's edits, without its `unset` of variables that the child sets.

    Variables do not stack as flags do, so that `unset` would take away the child's value.
    """
    set_again = set()
    for key in ("env", "worker_env"):
        if isinstance(child.get(key), dict):
            set_again.update(child[key])
    try:
        unset = split_arguments(edits.get("unset", ()))
    except ValueError:  # validation reports it
        return edits
    return edits | {"unset": [name for name in unset if name not in set_again]}


def _merge_tables(parent: Any, child: Any) -> Any:
    """Merge nested tables key by key. Any other value is replaced by the child's."""
    if isinstance(parent, dict) and isinstance(child, dict):
        return parent | {key: _merge_tables(parent.get(key), value) for key, value in child.items()}
    return child
