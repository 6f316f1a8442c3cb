"""As much of a shell script's loops, branches and functions as can be known without running it.

What cannot be known becomes a doubt, for which a launch is refused and any other command is not.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_rig.tools.importers.posix import Posix
from pytest_rig.tools.importers.script import SPACE, in_a_branch, in_a_loop
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import LIVE, NAME, live

_KEYWORD = (
    rf"{SPACE}*(?:(?:function +([\w-]+)(?: *\(\))?|([\w-]+) *\(\))\s*\{{(?=\s)|(for) *\(\(.*?\)\)|(case) .*? in(?=\s)"
    rf"|(if|then|elif|else|fi|while|until|do|done|esac|[{{}}!])(?=[\s;&|)<>])|(?<=;)(;)&?){SPACE}*"
)
_CLOSES = {"fi": "if", "esac": "case", "done": "do", "}": "{"}
_MOST_PASSES = 64
_TOOLKITS = re.compile(r"(activate|setvars\.sh|conda\.sh|profile|(ba|z)shrc)$")
"""Scripts that work out a whole environment."""


@dataclass
class _State:
    variables: dict[str, list[str]]
    exported: set[str]
    doubts: dict[str, str]
    folder: str


@dataclass
class _Block:
    kind: str
    line: int
    before: _State
    body: tuple[int, int] = (0, 0)
    """Its place and its line."""
    name: str = ""
    """Of a function, or of a loop's variable."""
    values: list[str] = field(default_factory=list)
    """For the passes to come."""
    doubt: str | None = None
    leaves_nothing: bool = False
    arms: list[_State] = field(default_factory=list)
    in_arm: bool = False
    is_total: bool = False


class Shell(Posix):
    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._blocks: list[_Block] = []
        self._next_loop: _Block | None = None
        self._functions: dict[str, tuple[Source, str, int]] = {}
        self._called: set[str] = set()
        self._after_test = False

    def __iter__(self) -> Iterator[Statement]:
        """A function that nothing calls may be what the user types."""
        yield from self.statements()
        for name, (source, body, line) in list(self._functions.items()):
            others = " ".join(text for other, (_, text, _) in self._functions.items() if other != name)
            if name not in self._called and source is self.outer.source and name not in re.findall(r"[\w-]+", others):
                yield from self._inline(source, body, line, None, {})
        yield from super().__iter__()

    def _state(self) -> _State:
        return _State(dict(self.variables), set(self.exported), dict(self.doubts), self.folder)

    def _restore(self, state: _State) -> None:
        self.variables, self.exported, self.doubts = dict(state.variables), set(state.exported), dict(state.doubts)
        self.folder = state.folder

    def _block(self, kind: str, **more: Any) -> _Block:
        if len(self._blocks) > _MOST_PASSES:
            raise self.refuse("is nested too deeply to be a launch script")
        return dataclasses.replace(_Block(kind, self.line, self._state(), (self.at, self.line)), **more)

    @property
    def _is_defining(self) -> bool:
        return any(block.kind == "{" and block.name for block in self._blocks)

    def keywords(self) -> None:
        self._after_test &= self.follows(r"&&|\|\|")
        while True:
            top = self._blocks[-1] if self._blocks else None
            if top and top.kind == "case" and not top.in_arm and (pattern := self.take(r"\(?([^()\n;]+)\) *")):
                top.in_arm, top.is_total = True, top.is_total or pattern[1].strip() == "*"
            if not (found := self.take(_KEYWORD)):
                break
            if name := found[1] or found[2]:
                self._blocks.append(self._block("{", name=name))
            else:
                self._keyword(found[3] or found[4] or found[5] or found[6], top)
        if sums := self.take(r"\(\((.*?)\)\)|let ([^;&|\n]*)"):
            for name in re.findall(
                rf"({NAME}) *(?:\+\+|--|[-+*/]?=(?!=))|(?:\+\+|--)({NAME})", sums[1] or sums[2] or ""
            ):
                self.variables["".join(name)] = [live("".join(name))]
                self.doubts["".join(name)] = f"the arithmetic at line {self.line} is not followed; write its values out"
        self.doubt = next((block.doubt for block in self._blocks if block.doubt), None)

    def _keyword(self, word: str, top: _Block | None) -> None:
        if word in ("if", "case", "{"):
            self._blocks.append(self._block(word, in_arm=word == "if"))
        elif word in ("for", "while", "until"):
            test = self.text[self.at : self.at + 200].partition("\n")[0]
            restarts = re.match(r"(true|:|\[+ (1|true) \]+|sleep \w+)\s*(;|$)|\S*-server ", test)
            reads_options = self.arguments is None and bool(re.search(r"getopts|\$#|\$\{?1\b", test))
            doubt = None if restarts else in_a_loop(self.line)
            self._next_loop = self._block("do", doubt=doubt, leaves_nothing=reads_options)
        elif word == "do":
            loop = self._next_loop or self._block("do", doubt=in_a_loop(self.line))
            self._blocks.append(dataclasses.replace(loop, body=(self.at, self.line)))
            self._next_loop = None
            self._next_pass(self._blocks[-1])
        elif top and word in ("elif", "else", ";") and top.kind in ("if", "case"):
            self._end_arm(top)
            top.in_arm, top.is_total = word != ";", top.is_total or word == "else"
        elif top and _CLOSES.get(word) == top.kind and not self._next_pass(top):
            self._blocks.pop()
            if top.kind in ("if", "case"):
                self._join(top)
            elif top.kind == "{" and top.name:
                body = self.text[top.body[0] : self.at].rstrip().removesuffix("}")
                self._functions[top.name] = self.outer.source, body, top.body[1]
                self._restore(top.before)
            elif top.leaves_nothing:
                self._restore(top.before)

    def _next_pass(self, loop: _Block) -> bool:
        if not loop.values:
            return False
        self.outer.source.reread(loop.line, self.text[loop.body[0] : self.at])
        self.at, self.line = loop.body
        self.assign(loop.name, [loop.values.pop(0)])
        del self.unused[loop.name]
        return True

    def _for(self, name: str, words: list[str]) -> None:
        values = []
        for word in words:
            found = re.fullmatch(r"(.*)\{(?:([0-9]{1,5})\.\.([0-9]{1,5})|([^{}]*,[^{}]*))\}(.*)", word)
            parts = found and (found[4].split(",") if found[4] else range(int(found[2]), int(found[3]) + 1)[:100])
            values += [f"{found[1]}{part}{found[5]}" for part in parts] if found and parts else [word]
        is_known = 0 < len(values) <= _MOST_PASSES and not any(
            (value.startswith(LIVE) and value.endswith("}")) or re.search(r"[*?]|(?<!\0)\{", value) for value in values
        )
        if is_known and not self.doubt and not self._is_defining:
            self._next_loop = self._block("do", name=name, values=values, line=self.start)
        else:
            self._next_loop = self._block("do", doubt=in_a_loop(self.start), leaves_nothing=not values)

    def depends_on(self, source: str) -> None:
        """One variable cannot stand for a value that differs from pass to pass."""
        for loop in self._blocks:
            if loop.kind == "do" and loop.name and "$" in source:
                self.doubt = in_a_loop(loop.line)

    def _end_arm(self, block: _Block) -> None:
        if block.in_arm and not block.leaves_nothing:
            block.arms.append(self._state())
        block.leaves_nothing = False
        self._restore(block.before)

    def _join(self, block: _Block) -> None:
        self._end_arm(block)
        arms = block.arms + [block.before] * (not block.is_total)
        for arm in arms:
            self.exported |= arm.exported
            self.folder = self.folder if arm.folder == block.before.folder else arm.folder
        for name in dict.fromkeys(name for arm in arms for name in arm.variables):
            values = list(dict.fromkeys(tuple(arm.variables[name]) for arm in arms if name in arm.variables))
            # What the caller may give is no rival to the script's own value.
            values = [each for each in values if not re.fullmatch(r"\0\{\w+(:-)?\}", " ".join(each))] or values
            self.variables[name] = list(values[0])
            self.doubts.pop(name, None)
            doubts = [*(arm.doubts.get(name) for arm in arms), in_a_branch(name, block.line) if values[1:] else None]
            if doubt := next(filter(None, doubts), None):
                self.doubts[name] = doubt
            elif not all(name in arm.variables for arm in arms):
                self.outer.source.note(block.line, f"{name} is set only in a branch, which is taken to run")

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        old = " ".join(self.variables.get(name, [""]))
        if self._after_test and old != " ".join(values) and not re.fullmatch(r"(\0\{\w+(:-)?\})?", old):
            self.doubt = in_a_branch(name, self.start)
        super().assign(name, values, export=export)

    def run(self, words: list[str], own: dict[str, str]) -> Iterator[Statement]:
        head, blocks = words[0], self._blocks
        is_conditional, self._after_test = self._after_test, True
        if head in ("for", "select") and words[1:] and re.fullmatch(NAME, words[1]):
            self._for(words[1], words[3:] if head == "for" else [])
        elif head in ("break", "continue"):
            for loop in [block for block in blocks if block.kind == "do"][-1:]:
                loop.doubt = in_a_loop(loop.line) if loop.name else loop.doubt
        elif head in ("exit", "return"):
            if blocks and blocks[-1].in_arm and not is_conditional:
                blocks[-1].leaves_nothing = True
        elif self._is_defining or head == ":":
            pass
        elif head in self._functions:
            self._called.add(head)
            yield from self._inline(*self._functions[head], words[1:], own)
        elif head in ("source", ".") and words[1:]:
            if not _TOOLKITS.search(words[1]) and (source := self.here.find(words[1])):
                yield from self._inline(source, source.text, 1, words[2:] or self.arguments, own)
            else:
                self.note(f"`source` of {words[1]} is not followed; add to `env` what it exports")
                self.outer.source.missing += [] if _TOOLKITS.search(words[1]) else [words[1]]
        else:
            yield self.command(words, own)

    def _inline(
        self, source: Source, text: str, line: int, arguments: list[str] | None, own: dict[str, str]
    ) -> Iterator[Statement]:
        outer, before, old_arguments, depth = self.outer, self._state(), self.arguments, len(self._blocks)
        self.outer = dataclasses.replace(outer, source=source, doubt=outer.doubt or self.doubt)
        self.arguments, self._after_test = arguments, False
        self.variables |= {name: [value] for name, value in own.items()}
        self.exported |= set(own)
        self._blocks.append(self._block("call"))
        with self.reading(source.reread(line, text) + "\n", line):
            yield from self.statements()
        self.outer, self.arguments, self._blocks[depth:] = outer, old_arguments, []
        local = re.findall(rf"\s({NAME})(?==|\s|$)", " ".join(re.findall(r"\blocal( [^;\n]*)", text)))
        for name in (*own, *local):
            self.variables.pop(name, None)
            self.variables |= {name: before.variables[name]} if name in before.variables else {}
        self.exported -= set(own) - before.exported
