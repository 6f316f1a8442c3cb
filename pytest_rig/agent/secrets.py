"""Keeps keys and tokens out of records, logs and reports. The agent needs it for what production's commands print."""

from __future__ import annotations

import base64
import json
import os
import re
import shlex
import urllib.parse
from collections.abc import Container, Mapping
from typing import Any

MASK = "***"
_WORD = r"(?:API_?KEYS?|KEYS?|(?:API|AUTH|ACCESS)_TOKENS|TOKEN|SECRETS?|PASS(?:WORD|WD|PHRASE)?|PAT|CREDENTIALS?|AUTH)"
_VARIABLE = rf"(?:[A-Z0-9]+_){{0,8}}{_WORD}(?:_(?!(?:FILE|PATH|DIR|ID|SOCK|URL)\b)[A-Z0-9]+){{0,2}}|PGPASSWORD"
_SECRET_NAME = re.compile(rf"(?i:(?:^|[_-])(?:{_WORD}|CONNECT[_-]CODE))$|^(?:{_VARIABLE}|-hft)$")
"""The name of a flag, variable or config key whose value is a secret."""
_IN_TEXT = re.compile(
    rf"""((?i:https?://(?=[^/\s:@]{{1,200}}@|[^/\s:@]{{20,200}}:[^/\s@]{{0,200}}@)  # a token as a URL's user
    | ://[^/\s:@]{{0,200}}:(?=[^/\s@]{{1,200}}@)  # a URL's password
    | [?&](?:\w{{1,20}}_)?(?:api_?key|key|token|secret|password)=
    | \b(?:(?:Proxy-)?Authorization:[ ]?(?:Bearer|Basic|Token)|X-Api-Key:|Private-Token:)[ ]
    | --(?:\w{{1,20}}-){{0,3}}(?:api-?key|token|secret|pass(?:word|wd|phrase)?)[ =](?!['"]?(?:[-<]|KEY\b|TOKEN\b))
    | [ ](?:-u|--user)[ ]['"]?[\w.@-]{{1,100}}:(?!\d+\b))  # curl's user and password, but not a container's ids
    | \b(?:{_VARIABLE})=
    | \b(?=hf_[A-Za-z0-9]{{30}}|gh[opsu]_[A-Za-z0-9]{{30}}|github_pat_|glpat-)
    )('[^'\n]{{1,200}}'|"[^"\n]{{1,200}}"|['"]?[^\s'"&@\\]+)""",
    re.X,
)
"""Finds a secret in text. Group 1 is what gives it away and stays visible; group 2 is the secret."""
_HINT = re.compile(r"://|[?&]|(?i:authorization|key|token|secret|pass|auth|cred|pat[=_-]| -u |--user|hf_|gh._)")
"""A quick test: a line without any of these cannot match `_IN_TEXT`, which is slow."""
_SHORTEST = 6
"""A shorter secret is masked where it is given, but not hunted in text, where it would hit ordinary words."""
_SHORTEST_PIECE = 12
"""A secret that was cut short is hunted only if this many characters are left of it, and at least half."""
_NAMED_VARIABLE = re.compile(r"\$\{(\w+)")
_URL_LOGIN = re.compile(r"://([^/\s:@]{0,200}:[^/\s@]{1,200})@")


def _in_base_64(text: str) -> str:
    """Return the text in base 64, without the padding."""
    return base64.b64encode(text.encode(errors="replace")).decode().rstrip("=")


def _spellings(secret: str) -> set[str]:
    """Return a secret as it is, and as it is written in a URL, in JSON, by Python, for a shell and in base 64."""
    data = secret.encode(errors="replace")
    return {
        secret,
        urllib.parse.quote(data, safe=""),
        urllib.parse.quote_plus(data),
        urllib.parse.unquote(secret),
        json.dumps(secret)[1:-1],
        repr(secret)[1:-1],
        shlex.quote(secret).strip("'"),
        _in_base_64(secret),
    }


def _mask_pieces(text: str, secret: str) -> str:
    """Return the text with the start or the end of a secret masked, where half of the secret or more is there."""
    if secret.startswith(("/", "~")):  # a key's file, whose folder is no secret
        return text
    shortest = max(_SHORTEST_PIECE, len(secret) // 2)
    if secret[:shortest] in text or secret[-shortest:] in text:
        for length in range(len(secret) - 1, shortest - 1, -1):
            text = text.replace(secret[:length], MASK).replace(secret[-length:], MASK)
    return text


def _mask_match(match: re.Match[str]) -> str:
    """Return the text of a match of `_IN_TEXT` with its secret masked. Quotes around the secret stay."""
    return match[1] + re.sub(r"[^'\"]+", MASK, match[2])


class Secrets:
    """Remembers the secrets that it has met, and masks them and anything that looks like one."""

    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()
        """Longest first, so that a secret that contains another is masked whole."""

    def add(self, secret: str | None) -> None:
        """Remember a secret. It may be a list separated by commas, so each part is remembered too."""
        if not secret:
            return
        found = set()
        for part in (secret, *secret.split(",")):
            if len(part) >= _SHORTEST:
                found |= {spelling for spelling in _spellings(part) if len(spelling) >= _SHORTEST}
        self._known = tuple(sorted({*self._known, *found}, key=len, reverse=True))

    def learn(self, data: Any, name: str = "") -> None:
        """Remember the secrets in JSON-like data, such as a rig's config. `name` is the key or flag that holds it."""
        if isinstance(data, dict):
            for key, value in data.items():
                self.learn(value, str(key))
        elif isinstance(data, (list, tuple)):
            for previous, value in zip(["", *data], data):
                follows_flag = isinstance(previous, str) and re.fullmatch(r"-[\w-]+", previous)
                self.learn(value, previous if follows_flag else "")
        elif isinstance(data, str):
            # "${KEY}" only names a variable, which is no secret. Its value is learnt at the launch.
            self._learn_and_mask("" if "${" in data else name, data)
            # The variable's name may be the only sign of a secret, as in `--hub ${HUB_TOKEN}`.
            for variable in _NAMED_VARIABLE.findall(data):
                if _SECRET_NAME.search(variable):
                    self.add(os.environ.get(variable))

    def masked_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables with their secrets masked, and remember those."""
        return {name: self._learn_and_mask(name, value) for name, value in env.items()}

    def masked_argv(self, argv: list[str]) -> list[str]:
        """Return the arguments with their secrets masked, and remember those."""
        masked = []
        for previous, word in zip(["", *argv], argv):
            name, equals, value = word.partition("=")
            if name.startswith("--") and equals:
                masked.append(f"{name}={self._learn_and_mask(name, value)}")
            else:
                follows_flag = previous.startswith("-") and "=" not in previous
                masked.append(self._learn_and_mask(previous if follows_flag else "", word))
        return masked

    def _learn_and_mask(self, name: str, value: str) -> str:
        """Mask the whole value if its name is that of a secret, and otherwise the secrets within it."""
        if _SECRET_NAME.search(name):
            self.add(value)
            return MASK
        for match in _IN_TEXT.finditer(value):
            if "$" not in match[2]:  # else it is a shell's variable, and not yet the secret
                self.add(match[2].strip("'\";"))
        for login in _URL_LOGIN.findall(value):
            self.add(_in_base_64(urllib.parse.unquote(login)))  # as HTTP's basic authentication sends it
        return self.hide(value)

    def hide(self, text: str) -> str:
        """Return the text with every known secret masked, and everything that looks like one."""
        for secret in self._known:
            text = text.replace(secret, MASK)
        for secret in self._known:
            text = _mask_pieces(text, secret)
        lines = []
        for line in text.split("\n"):
            if _HINT.search(line):
                line = _IN_TEXT.sub(_mask_match, line)
            lines.append(line)
        return "\n".join(lines)

    def hide_bytes(self, data: bytes) -> bytes:
        """As `hide`. Bytes that are not UTF-8 come through unchanged."""
        return self.hide(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def hide_in(self, data: Any, names: Container[str] = ()) -> Any:
        """Return a copy of JSON-like data with secrets masked in every string, and every string fit for UTF-8.

        Text under one of the keys in `names` is left as it is.
        """
        if isinstance(data, dict):
            hidden = {}
            for key, value in data.items():
                is_exempt = key in names and _is_encodable_text(value)
                hidden[encodable(key)] = value if is_exempt else self.hide_in(value, names)
            return hidden
        if isinstance(data, (list, tuple)):
            return [self.hide_in(value, names) for value in data]
        if isinstance(data, str):
            return encodable(self.hide(data))
        return data


def _is_encodable_text(value: object) -> bool:
    """Tell whether a value is a string that UTF-8 can encode, or a list of nothing else."""
    if isinstance(value, list):
        return all(_is_encodable_text(item) for item in value)
    return isinstance(value, str) and value == encodable(value)


def encodable(text: str) -> str:
    """Return the text with any lone surrogate, which UTF-8 cannot encode, written as a backslash escape."""
    return text.encode(errors="backslashreplace").decode()
