"""Keeps keys, tokens and passwords out of an imported rig, since rigs.toml gets committed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from pytest_rig.agent.secrets import MASK, Secrets
from pytest_rig.llama.flags import Flag, Flags, stock_flags
from pytest_rig.tools.importers.draft import Draft
from pytest_rig.tools.importers.words import OPEN_VARIABLE, open_variable

_MIN_LENGTH_TO_SEARCH_FOR = 8
"""A shorter secret would also be found inside ordinary words."""

_Change = Callable[[str, str], str]
"""Is given the flag, the variable or the key whose value a text is, and the text. Returns the new text."""


def hide_secrets(draft: Draft) -> None:
    """Replace each secret in the draft with an open variable, and note all variables that the user must export."""
    hider = _Hider(draft)
    draft.keys = _map_texts(draft.keys, hider.hide_where_given)
    draft.keys = _map_texts(draft.keys, hider.hide_where_repeated)
    draft.build = hider.hide_where_repeated("bin", draft.build)
    if hider.variables_to_export:
        reason = " (secrets are never written here)" if hider.variable_by_secret else ""
        draft.notes.append(f"before a run, export {', '.join(hider.variables_to_export)}{reason}")


class _Hider:
    def __init__(self, draft: Draft) -> None:
        self._env_names = set(draft.keys.get("env", ()))
        self.variable_by_secret: dict[str, str] = {}
        self.variables_to_export: list[str] = []

    def hide_where_given(self, key: str, text: str) -> str:
        """Hide the value of a flag or a variable whose name says that it is secret, or a password in a URL."""
        variable = OPEN_VARIABLE.fullmatch(text)
        value = (variable["default"] or "") if variable else text
        masked = Secrets().masked_env({key: value})[key]
        if not value or masked == value:
            return text
        if variable:  # the secret is its default, so only that has to go
            return open_variable(self._variable_for(value, variable["name"]))

        stock = stock_flags().get(key)
        name = (stock and stock.variable) or re.sub(r"[^A-Za-z0-9]+", "_", key).strip("_").upper()
        if masked != MASK or not name[:1].isalpha():
            name = f"SECRET_IN_{name}"
        return masked.replace(MASK, open_variable(self._variable_for(value, name)))

    def _variable_for(self, secret: str, preferred_name: str) -> str:
        """Return the variable that stands for a secret. A new one gets a number if its name is taken."""
        if secret not in self.variable_by_secret:
            name = preferred_name
            number = 1
            while name in self.variable_by_secret.values():
                number += 1
                name = f"{preferred_name}_{number}"
            self.variable_by_secret[secret] = name
        return self.variable_by_secret[secret]

    def hide_where_repeated(self, key: str, text: str) -> str:
        """Hide the secrets that were found so far in any other text, and collect its variables that have no default."""
        for secret, name in self.variable_by_secret.items():
            # After `set K=abc` and `--api-key %K%`, even a short secret must not stay in K.
            is_variable_that_held_it = text == secret and key in self._env_names and not secret.isdigit()
            if len(secret) >= _MIN_LENGTH_TO_SEARCH_FOR or is_variable_that_held_it:
                text = text.replace(secret, open_variable(name))
        for variable in OPEN_VARIABLE.finditer(text):
            if variable["default"] is None and variable["name"] not in self.variables_to_export:
                self.variables_to_export.append(variable["name"])
        return text


def _map_texts(value: Any, change: _Change, key: str = "") -> Any:
    """Return a copy of a draft's value with `change` applied to every text in it."""
    if isinstance(value, Flags):
        return Flags(tuple(_map_flag(flag, change) for flag in value), value.worker)
    if isinstance(value, dict):
        return {name: _map_texts(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, str):
        return change(key, value)
    return value


def _map_flag(flag: Flag, change: _Change) -> Flag:
    """Return a flag with `change` applied to its values, including one that is attached with =."""
    first_word, *values = flag.words
    spelling, _, attached = first_word.partition("=")
    if attached:
        first_word = f"{spelling}={change(flag.name, attached)}"
    return Flag(flag.name, (first_word, *(change(flag.name, value) for value in values)))
