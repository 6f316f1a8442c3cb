"""Keeps keys and tokens out of records, logs and reports."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from pytest_rig.deploy.commands import Command

MASK = "***"
_SECRET_NAME = re.compile(r"(^|[_-])(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)$|^-hft$", re.I)
_IN_TEXT = re.compile(
    r"""(://[^/\s:@]{0,200}:(?=[^/\s@]{1,200}@)  # a URL's password
    | [?&](?:\w{1,20}_)?(?:api_?key|key|token|secret|password)=
    | \b(?:Authorization:[ ]?(?:Bearer|Basic)|X-Api-Key:)[ ]
    | --(?:api-key|hf-token)[ =]['"]?(?![-<]|KEY\b|TOKEN\b)
    )([^\s'"&@\\]+)""",
    re.I | re.X,
)
"""A key that its surroundings give away: these, then the key."""
_SIGNS = ("://", "?", "&", "authorization", "-key", "-token")
"""Spares a log's lines the pattern."""
_SHORTEST = 6
"""A shorter secret is masked where it is given, but not hunted in text, where it would hit ordinary words."""


class Secrets:
    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()

    def add(self, secret: str | None) -> None:
        found = {part for part in (secret or "", *(secret or "").split(",")) if len(part) >= _SHORTEST}
        self._known = tuple(sorted({*self._known, *found}, key=len, reverse=True))

    def learn(self, data: Any, name: str = "") -> None:
        """From a rig's whole config, so that a key is known before the launch that uses it."""
        if isinstance(data, dict):
            for key, value in data.items():
                self.learn(value, str(key))
        elif isinstance(data, list | tuple):
            for before, value in zip(["", *data], data, strict=False):
                self.learn(value, before if isinstance(before, str) and re.fullmatch(r"-[\w-]+", before) else "")
        elif isinstance(data, str) and "${" not in data:  # a variable's name is no secret; its value comes at launch
            self._value(name, data)

    def masked(self, command: Command) -> Command:
        """Also learns the command's secrets."""
        return dataclasses.replace(command, argv=self.masked_argv(command.argv), env=self.masked_env(command.env))

    def masked_env(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(name, value) for name, value in env.items()}

    def masked_argv(self, argv: list[str]) -> list[str]:
        masked = []
        for before, word in zip(["", *argv], argv, strict=False):
            name, equals, value = word.partition("=")
            if name.startswith("--") and equals:
                masked.append(f"{name}={self._value(name, value)}")
            else:
                masked.append(self._value(before if before.startswith("-") and "=" not in before else "", word))
        return masked

    def _value(self, name: str, value: str) -> str:
        if not _SECRET_NAME.search(name):
            for match in _IN_TEXT.finditer(value):
                self.add(match[2])
            return self.hide(value)
        self.add(value)
        return MASK

    def hide(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        lowered = text.lower()
        if not any(sign in lowered for sign in _SIGNS):
            return text
        return "\n".join(map(self.hide, text.split("\n"))) if "\n" in text else _IN_TEXT.sub(rf"\1{MASK}", text)

    def hide_bytes(self, data: bytes) -> bytes:
        return self.hide(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def hide_in(self, data: Any) -> Any:
        """In every string of JSON-like data."""
        if isinstance(data, dict):
            return {key: self.hide_in(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.hide_in(value) for value in data]
        return self.hide(data) if isinstance(data, str) else data
