"""llama-swap's configuration: one command for each model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Proxy, Statement
from pytest_rig.tools.importers.tree import Tree, document
from pytest_rig.tools.importers.windows import split_as_windows
from pytest_rig.tools.importers.words import live

ANY_PORT = "\0any"
"""What ${PORT} becomes. llama-swap picks that port, and so does a run."""


def _filled(model: Tree, key: str, text: str, macros: dict[str, object]) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1]:
            return live(found[2])
        if not isinstance(macro := macros.get(found[2]), str):
            raise model.refuse(key, f"uses {found[0]}, which is no macro of this llama-swap config")
        others = {name: each for name, each in macros.items() if name != found[2]}
        return _filled(model, key, model.source.reread(model.line, macro), others)

    lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
    return re.sub(r"\$\{(env\.(?=\w+\}))?([A-Za-z0-9_-]+)\}", value, "\n".join(lines))


def statements(source: Source, outer: Statement, listen: str = ":8080") -> Iterator[Statement]:
    """`outer` is what runs llama-swap."""
    config = document(source)
    for name in config.table("models"):
        model = config.table("models", name)
        macros = {**config.table("macros"), **model.table("macros"), "PORT": ANY_PORT, "MODEL_ID": name}
        text = re.sub(r"\\[ \t]*$", " ", _filled(model, "cmd", model.text("cmd"), macros), flags=re.M)
        is_windows = re.search(r"\.exe\b|(?<!\w)[A-Za-z]:\\|\w\\[\w.-]+\.gguf", text)
        words = split_as_windows(text) if is_windows else model.split("cmd", text)
        if not words:
            raise config.table("models").refuse(name, "has no `cmd`")
        entries = (_filled(model, "env", entry, macros).partition("=") for entry in model.texts("env"))
        env = outer.env | {variable: value for variable, _, value in entries}
        line = model.place("cmd").line
        if model.get("filters"):
            source.note(line, "`filters` are llama-swap's own; a rig's requests reach the server unchanged")
        yield dataclasses.replace(
            outer, source=source, line=line, words=words, env=env, title=name, proxy=Proxy(listen, name)
        )
