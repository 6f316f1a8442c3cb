"""llama-swap's configuration, which has one command for each model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Proxy, Statement
from pytest_rig.tools.importers.words import open_variable, split_as_windows
from pytest_rig.tools.importers.yaml_tables import Table, only_document

DEFAULT_LISTEN = ":8080"
ANY_PORT = "\0any"
"""What ${PORT} becomes. llama-swap picks that port, so the rig gets none."""

_MACRO = re.compile(r"\$\{(?P<from_environment>env\.(?=\w+\}))?(?P<name>[A-Za-z0-9_-]+)\}")
_SIGN_OF_WINDOWS = re.compile(r"\.exe\b|(?<!\w)[A-Za-z]:\\|\w\\[\w.-]+\.gguf")


def statements(source: Source, outer: Statement, listen: str = DEFAULT_LISTEN) -> Iterator[Statement]:
    """Yield each model's command. `outer` is the command that runs llama-swap, and `listen` its address."""
    config = only_document(source)
    models = config.table("models")
    for name in models:
        model = models.table(name)
        macros = {**config.table("macros"), **model.table("macros"), "PORT": ANY_PORT, "MODEL_ID": name}

        text = _fill_macros(model, "cmd", model.text("cmd"), macros)
        text = re.sub(r"\\[ \t]*$", " ", text, flags=re.M)
        words = split_as_windows(text) if _SIGN_OF_WINDOWS.search(text) else model.split_command("cmd", text)
        if not words:
            raise models.refuse(name, "has no `cmd`")

        env = dict(outer.env)
        for entry in model.texts("env"):
            variable, _, value = _fill_macros(model, "env", entry, macros).partition("=")
            env[variable] = value

        line = model.line_of("cmd")
        if model.get("filters"):
            source.note(line, "`filters` are llama-swap's own; a rig's requests reach the server unchanged")
        yield dataclasses.replace(
            outer, source=source, line=line, words=words, env=env, title=name, proxy=Proxy(listen, name)
        )


def _fill_macros(model: Table, key: str, text: str, macros: dict[str, object]) -> str:
    """Return a text from the model's `key` without its comment lines, and with each ${macro} filled in."""

    def value_of(use: re.Match[str]) -> str:
        if use["from_environment"]:
            return open_variable(use["name"])
        macro = macros.get(use["name"])
        if not isinstance(macro, str):
            raise model.refuse(key, f"uses {use[0]}, which is no macro of this llama-swap config")
        model.source.count_reread(model.line, macro)
        # A macro may use the others, but not itself.
        others = {name: value for name, value in macros.items() if name != use["name"]}
        return _fill_macros(model, key, macro, others)

    lines = [line for line in text.split("\n") if not line.lstrip().startswith("#")]
    return _MACRO.sub(value_of, "\n".join(lines))
