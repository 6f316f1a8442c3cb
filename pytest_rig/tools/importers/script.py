"""What the readers of the three shells share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator

from pytest_rig.core.text import LIMIT
from pytest_rig.tools.importers.source import Unreadable
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import live

SPACE = "[ \t\u00a0\u2007\u202f\u200b\ufeff]"
MOST = 2000
_compiled = functools.cache(re.compile)
_CURLY = {"\u201c": "\u201d", "\u201e": "\u201c", "\u2018": "\u2019"}


def in_a_loop(line: int) -> str:
    return f"the loop at line {line} cannot be followed; write out each launch"


def in_a_branch(name: str, line: int) -> str:
    return f"{name} depends on the branch at line {line}, which is not followed; keep only the value that you use"


class Script:
    """A scanner that follows variables and `cd`, and yields every other command. `outer` is what runs it."""

    def __init__(self, text: str, outer: Statement) -> None:
        self.text, self.at, self.line, self.outer = text + "\n", 0, outer.line or 1, outer
        self.variables = {name: [value] for name, value in outer.env.items()}
        self.exported = set(outer.env)
        self.unused: dict[str, Statement] = {}
        self.doubts: dict[str, str] = {}
        """Why a variable's value is not to be trusted."""
        self.doubt: str | None = None
        """The same of the command that is being read."""
        self.folder, self.prompt = outer.folder, outer.prompt
        self.words: list[str] = []
        self.word: str | None = None
        self.stdin: str | None = None
        self.start, self._added = self.line, 0

    def step(self) -> bool:
        """Reads one piece of a command. True at its end."""
        raise NotImplementedError

    def begin(self) -> None:
        """Reads what can only stand before a command, such as a prompt."""
        raise NotImplementedError

    def interpret(self, words: list[str]) -> Iterator[Statement]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Statement]:
        yield from self.statements()
        for name, place in self.unused.items():
            if name not in self.exported:
                place.note(f"{name} is set, but neither exported nor used; left out")

    def statements(self) -> Iterator[Statement]:
        while self.at < len(self.text):
            self.start, self.doubt = self.line, None
            self.take(rf"{SPACE}*(?:(?:```|~~~)\w*{SPACE}*(?=\n))?")
            self.begin()
            while self.at < len(self.text) and not self.step():
                pass
            self.end_word()
            words, self.words = self.words, []
            if len(words) > MOST or len(self.variables) > MOST:
                raise self.refuse(f"has more than {MOST} words or variables; is it a launch script?")
            if words:
                yield from self.interpret(words)

    @contextlib.contextmanager
    def reading(self, text: str, line: int) -> Iterator[None]:
        """Another text for a while, with the same variables."""
        before = self.text, self.at, self.line, self.start, self.word, self.words
        self.text, self.at, self.line, self.word, self.words = text, 0, line, None, []
        yield
        self.text, self.at, self.line, self.start, self.word, self.words = before

    @property
    def here(self) -> Statement:
        return dataclasses.replace(self.outer, line=self.start, folder=self.folder, prompt=self.prompt)

    def take(self, pattern: str) -> re.Match[str] | None:
        match = _compiled(pattern).match(self.text, self.at)
        if match:
            self.at, self.line = match.end(), self.line + match[0].count("\n")
        return match

    def note(self, text: str) -> None:
        self.outer.source.note(self.start, text)

    def refuse(self, problem: str) -> Unreadable:
        return self.outer.source.refuse(self.start, problem)

    def spend(self, text: str) -> str:
        self._added += len(text) + 1
        if self._added > 4 * LIMIT:
            raise self.refuse("its variables expand to more than 4 MiB")
        return text

    def add(self, text: str) -> None:
        self.word = (self.word or "") + self.spend(text)

    def add_each(self, words: list[str]) -> None:
        for number, word in enumerate(words):
            if number:
                self.end_word()
            self.add(word)

    def end_word(self) -> None:
        if self.word is not None:
            self.words.append(self.word)
        self.word = None

    def curly_quote(self) -> bool:
        """Blogs and chat programs put these in the place of quotes."""
        closing = _CURLY.get(self.text[self.at])
        if match := closing and self.take(rf".([^{closing}\n]{{0,4000}}){closing}"):
            self.note("curly quotes were read as straight ones")
            self.add(match[1].translate(dict.fromkeys(map(ord, "\u201c\u201d"), '"')))
        return bool(match)

    def redirection(self) -> None:
        self.note("a redirection is left out: every process's output is kept in the run folder")

    def unknown_value(self, source: str) -> str:
        """For a command substitution."""
        program = re.match(r"\s*([A-Za-z][A-Za-z0-9]*)", source)
        name = f"{program[1].upper() if program else 'VALUE'}_{self.start}"
        self.note(f"a command's output is used, and nothing is run here; ${{{name}}} stands for it")
        return live(name)

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        """In `PATHS=new:$PATHS`, the old value may well be unset."""
        self.variables[name] = [
            value if value == live(name) else value.replace(live(name), live(name, "")) for value in values
        ]
        self.unused[name] = self.here
        self.doubts.pop(name, None)
        if self.doubt:
            self.doubts[name] = self.doubt
        if export:
            self.exported.add(name)

    def lookup(self, name: str) -> list[str] | None:
        self.unused.pop(name, None)
        self.doubt = self.doubt or self.doubts.get(name)
        return self.variables.get(name)

    def command(self, words: list[str], own: dict[str, str] | None = None) -> Statement:
        env = {name: self.spend(" ".join(values)) for name, values in self.variables.items() if name in self.exported}
        doubts = [self.outer.doubt, self.doubt, *(self.doubts.get(name) for name in env if name not in (own or {}))]
        doubt, stdin = next(filter(None, doubts), None), self.stdin or self.outer.stdin
        return dataclasses.replace(self.here, words=words, env=env | (own or {}), doubt=doubt, stdin=stdin)
