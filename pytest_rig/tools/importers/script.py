"""The base of the readers for sh, batch files and PowerShell: a scanner that keeps track of variables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator

from pytest_rig.core.text import LIMIT
from pytest_rig.tools.importers.scope import Scope
from pytest_rig.tools.importers.source import Source, Unreadable
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import open_variable

SPACE = "[ \t\u00a0\u2007\u202f\u200b\ufeff]"
"""A blank within a line, including those that come with text copied from a web page."""
MAX_WORDS = 2000
_MAX_EXPANDED_CHARACTERS = 4 * LIMIT
_CLOSING_CURLY_QUOTE = {"\u201c": "\u201d", "\u201e": "\u201c", "\u2018": "\u2019"}
_compiled = functools.cache(re.compile)


def calculate(expression: str) -> int | None:
    """Return the value of an expression that only adds, subtracts and multiplies numbers; None for any other."""
    expression = re.sub(r"\s", "", expression)
    if not re.fullmatch(r"[0-9]{1,9}(?:[-+*][0-9]{1,9}){0,9}", expression):
        return None
    total = 0
    for product in re.findall(r"-?[0-9*]+", expression):
        total += math.prod(map(int, product.split("*")))
    return total


class Script:
    """Reads a script without running it. Iterating gives its commands, apart from assignments and `cd`.

    `outer` is the command that runs the script, and `arguments` are the script's own, or None if they are not known.
    """

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        self.outer = outer
        self.arguments = arguments
        self.text = text + "\n"
        self.position = 0
        self.line = outer.line or 1
        """The line of `position`."""
        self.command_line = self.line
        """The line on which the current command began."""
        self.doubt: str | None = None
        """Why the current command is not certain."""
        self.prompt = outer.prompt
        variables = {name: [value] for name, value in outer.env.items()}
        self.scope = Scope(variables, exported=set(outer.env), folder=outer.folder)
        self.unused: dict[str, Statement] = {}
        """Where each variable was set that nothing has read since."""
        self._expanded_characters = 0

    def statements(self) -> Iterator[Statement]:
        """Yield the commands from the current position to the end of the text."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Statement]:
        yield from self.statements()
        self.note_unused_variables()

    def note_unused_variables(self) -> None:
        """Note each variable that had no effect, since its author may have meant to export it."""
        for name, place in self.unused.items():
            if name not in self.scope.exported:
                place.note(f"{name} is set, but neither exported nor used; left out")

    # Scanning

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def peek(self, pattern: str) -> re.Match[str] | None:
        """Match a pattern at the current position, without moving."""
        return _compiled(pattern).match(self.text, self.position)

    def take(self, pattern: str) -> re.Match[str] | None:
        """Match a pattern at the current position, and move past it if it matches."""
        match = self.peek(pattern)
        if match:
            self.position = match.end()
            self.line += match[0].count("\n")
        return match

    def take_curly_quoted(self) -> str | None:
        """Read a text in curly quotes, which blogs and chat programs put in place of straight ones."""
        closing = _CLOSING_CURLY_QUOTE.get(self.text[self.position : self.position + 1])
        if not closing:
            return None
        quoted = self.take(rf".([^{closing}\n]{{0,4000}}){closing}")
        if not quoted:
            return None
        self.note("curly quotes were read as straight ones")
        return re.sub("[\u201c\u201d]", '"', quoted[1])

    @contextlib.contextmanager
    def reading(self, text: str, line: int) -> Iterator[None]:
        """Scan another text, which begins at `line`, with the same variables. Afterwards, go on where we were."""
        saved = (self.text, self.position, self.line, self.command_line)
        self.text = text
        self.position = 0
        self.line = line
        try:
            yield
        finally:
            self.text, self.position, self.line, self.command_line = saved

    @contextlib.contextmanager
    def reading_call(self, source: Source, text: str, line: int, arguments: list[str] | None) -> Iterator[None]:
        """Like `reading`, for a function or an included file. The doubt of the call applies to all its commands."""
        source.count_reread(line, text)
        caller = self.outer
        callers_arguments = self.arguments
        self.outer = dataclasses.replace(caller, source=source, doubt=caller.doubt or self.doubt)
        self.arguments = arguments
        with self.reading(text + "\n", line):
            yield
        self.outer = caller
        self.arguments = callers_arguments

    # Notes and refusals

    @property
    def here(self) -> Statement:
        """The place of the current command, as a statement without words."""
        return dataclasses.replace(self.outer, line=self.command_line, folder=self.scope.folder, prompt=self.prompt)

    def note(self, text: str) -> None:
        """Record a remark on the current command."""
        self.outer.source.note(self.command_line, text)

    def note_redirection(self) -> None:
        self.note("a redirection is left out: every process's output is kept in the run folder")

    def note_unknown_arguments(self) -> None:
        self.note("the script's own arguments are not known; add them to `args`")

    def refuse(self, problem: str) -> Unreadable:
        """Return the error to raise for a problem with the current command."""
        return self.outer.source.refuse(self.command_line, problem)

    def count_expanded(self, text: str) -> None:
        """Count text that the script produces, and refuse a script whose variables grow without bound."""
        self._expanded_characters += len(text) + 1
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise self.refuse("its variables expand to more than 4 MiB")

    def check_size(self, words: list[str]) -> None:
        """Refuse a command or a scope that is too large for a launch script."""
        if len(words) > MAX_WORDS or len(self.scope.variables) > MAX_WORDS:
            raise self.refuse(f"has more than {MAX_WORDS} words or variables; is it a launch script?")

    # Variables

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        """Set a variable. It inherits the doubt of the current command."""
        itself = open_variable(name)
        # In `PATHS=new:$PATHS` the old value may well be unset, so the user should not have to export it.
        optional = open_variable(name, "")
        self.scope.variables[name] = [value if value == itself else value.replace(itself, optional) for value in values]
        self.unused[name] = self.here
        self.scope.doubts.pop(name, None)
        doubt = self.doubt or self.outer.doubt
        if doubt:
            self.scope.doubts[name] = doubt
        if export:
            self.scope.exported.add(name)

    def lookup(self, name: str) -> list[str] | None:
        """Return a variable's value, or None if it is not set. The current command inherits the variable's doubt."""
        self.unused.pop(name, None)
        self.doubt = self.doubt or self.scope.doubts.get(name)
        return self.scope.variables.get(name)

    def known_spelling(self, name: str) -> str:
        """Return the name under which a variable was first set, for shells in which names ignore case."""
        for known in self.scope.variables:
            if known.lower() == name.lower():
                return known
        return name

    def is_passed_on(self, name: str) -> bool:
        """Return whether a variable belongs in the environment of a command."""
        return name in self.scope.exported

    def make_statement(self, words: list[str], own_env: dict[str, str] | None = None) -> Statement:
        """Return the current command with its environment. `own_env` is what is set for this command alone."""
        own_env = own_env or {}
        doubt = self.outer.doubt or self.doubt or self.scope.folder_doubt
        env = {}
        for name, values in self.scope.variables.items():
            if self.is_passed_on(name):
                env[name] = " ".join(values)
                self.count_expanded(env[name])
                if name not in own_env:
                    doubt = doubt or self.scope.doubts.get(name)
        return dataclasses.replace(self.here, words=words, env=env | own_env, doubt=doubt, windows_line="")
