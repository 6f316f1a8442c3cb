"""The loops, branches and functions of a shell script, as far as they can be followed without running it.

What cannot be followed becomes a doubt: a launch that depends on it is refused, and any other command is not.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_rig.tools.importers.posix import PosixCommands
from pytest_rig.tools.importers.posix_words import MAX_RANGE
from pytest_rig.tools.importers.scope import Branch, Scope, branch_doubt, loop_doubt
from pytest_rig.tools.importers.script import SPACE
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import NAME, OPEN, is_unknown, open_variable

_FUNCTION_START = rf"{SPACE}*(?:function +([\w-]+)(?: *\(\))?|([\w-]+) *\(\))\s*\{{(?=\s){SPACE}*"
_KEYWORD_FORMS = (
    r"(for) *\(\(.*?\)\)",  # the other kind of `for` has words to expand, so it is read as a command
    r"(case) .*? in(?=\s)",
    r"(if|then|elif|else|fi|while|until|do|done|esac|[{}!])(?=[\s;&|)<>])",
    r"(?<=;)(;)&?",  # the second half of the `;;` that ends an arm of a `case`
)
_KEYWORD = rf"{SPACE}*(?:{'|'.join(_KEYWORD_FORMS)}){SPACE}*"
_CHANGED_BY_ARITHMETIC = re.compile(rf"({NAME}) *(?:\+\+|--|[-+*/]?=(?!=))|(?:\+\+|--)({NAME})")
_BRACE_EXPANSION = re.compile(
    r"(?P<before>.*)\{(?:(?P<first>[0-9]{1,5})\.\.(?P<last>[0-9]{1,5})|(?P<items>[^{}]*,[^{}]*))\}(?P<after>.*)"
)
_RESTART_CONDITION = re.compile(r"(true|:|\[+ (1|true) \]+|sleep \w+)\s*(;|$)|\S*-server ")
"""The condition of a `while` or `until` that only starts the same launch again when it ends."""
_TOOLKIT_SCRIPT = re.compile(r"(activate|setvars\.sh|conda\.sh|profile|(ba|z)shrc)$")
"""Scripts that work out a whole environment, and are too involved to follow."""
_MAX_PASSES = 64
_MAX_DEPTH = 64


@dataclass
class _Conditional:
    """An `if` or a `case` that is being read."""

    closing_keyword: str
    branch: Branch
    is_in_arm: bool = False


@dataclass
class _Loop:
    """A loop that is being read. If its list is known, its body is read once for each value."""

    line: int
    doubt: str | None = None
    variable: str = ""
    """Empty unless the list is known."""
    remaining_values: list[str] = field(default_factory=list)
    scope_to_restore: Scope | None = None
    """Set if the loop is taken not to run, such as one over the script's options."""
    body_position: int = 0
    body_line: int = 0


@dataclass
class _FunctionDefinition:
    """A function whose closing brace has not been reached yet."""

    name: str
    scope_before: Scope
    body_position: int
    body_line: int


class _Group:
    """Commands in braces."""


class _Call:
    """The body of a function or of a sourced file. No keyword in it can close a block of its caller."""


@dataclass(frozen=True)
class _Function:
    source: Source
    body: str
    line: int


_Block = _Conditional | _Loop | _FunctionDefinition | _Group | _Call


class Shell(PosixCommands):
    """Reads a script for sh, bash or zsh."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._blocks: list[_Block] = []
        """The open blocks, the innermost last."""
        self._next_loop: _Loop | None = None
        """A loop whose head has been read, but not yet its `do`."""
        self._functions: dict[str, _Function] = {}
        self._called_functions: set[str] = set()
        self._is_conditional = False
        """Whether the current command follows another with `&&` or `||`, and so may not run."""

    def __iter__(self) -> Iterator[Statement]:
        yield from self.statements()
        # A function that nothing calls may be what the user types at the prompt.
        for name, function in list(self._functions.items()):
            if function.source is self.outer.source and not self._is_called(name):
                yield from self._call(function, None, {})
        self.note_unused_variables()

    def _is_called(self, name: str) -> bool:
        """Return whether the script has called a function, or another function mentions it."""
        other_bodies = [function.body for other, function in self._functions.items() if other != name]
        return name in self._called_functions or name in re.findall(r"[\w-]+", " ".join(other_bodies))

    @property
    def _innermost(self) -> _Block | None:
        return self._blocks[-1] if self._blocks else None

    @property
    def _loops(self) -> list[_Loop]:
        return [block for block in self._blocks if isinstance(block, _Loop)]

    @property
    def _is_defining_function(self) -> bool:
        return any(isinstance(block, _FunctionDefinition) for block in self._blocks)

    def _open(self, block: _Block) -> None:
        if len(self._blocks) > _MAX_DEPTH:
            raise self.refuse("is nested too deeply to be a launch script")
        self._blocks.append(block)

    # Keywords

    def read_keywords(self) -> None:
        """Read the keywords before a command, opening and closing blocks, and give the command its loops' doubt."""
        if not self.follows(r"&&|\|\|"):
            self._is_conditional = False
        while True:
            self._read_case_pattern()
            if function := self.take(_FUNCTION_START):
                name = function[1] or function[2]
                self._open(_FunctionDefinition(name, self.scope.copy(), self.position, self.line))
            elif keyword := self.take(_KEYWORD):
                self._apply_keyword("".join(keyword.groups(default="")))
            else:
                break
        self._read_arithmetic()
        self.doubt = next((loop.doubt for loop in self._loops if loop.doubt), None)

    def _read_case_pattern(self) -> None:
        """Between the arms of a `case`, read a `pattern)` and enter its arm."""
        block = self._innermost
        if not isinstance(block, _Conditional) or block.is_in_arm:
            return
        if pattern := self.take(r"\(?([^()\n;]+)\) *"):
            self._enter_arm(block, is_last_resort=pattern[1].strip() == "*")

    def _read_arithmetic(self) -> None:
        """Read a `((...))` or a `let`, and put a doubt on each variable that it changes."""
        arithmetic = self.take(r"\(\((.*?)\)\)") or self.take(r"let ([^;&|\n]*)")
        if not arithmetic:
            return
        for change in _CHANGED_BY_ARITHMETIC.finditer(arithmetic[1]):
            name = change[1] or change[2]
            self.scope.variables[name] = [open_variable(name)]
            self.scope.doubts[name] = f"the arithmetic at line {self.line} is not followed; write its values out"

    def _apply_keyword(self, keyword: str) -> None:
        block = self._innermost
        if keyword == "if":
            conditional = _Conditional("fi", Branch(self.scope, self.line))
            self._open(conditional)
            self._enter_arm(conditional, is_last_resort=False)
        elif keyword == "case":
            self._open(_Conditional("esac", Branch(self.scope, self.line)))
        elif keyword == "{":
            self._open(_Group())
        elif keyword in ("for", "while", "until"):
            self._next_loop = self._loop_with_condition()
        elif keyword == "do":
            self._begin_loop()
        elif isinstance(block, _Conditional):
            self._continue_conditional(block, keyword)
        elif isinstance(block, _Loop) and keyword == "done":
            self._end_pass(block)
        elif isinstance(block, _FunctionDefinition) and keyword == "}":
            self._blocks.pop()
            body = self.text[block.body_position : self.position].rstrip().removesuffix("}")
            self._functions[block.name] = _Function(self.outer.source, body, block.body_line)
            self.scope = block.scope_before
        elif isinstance(block, _Group) and keyword == "}":
            self._blocks.pop()

    # Branches

    def _enter_arm(self, block: _Conditional, is_last_resort: bool) -> None:
        """Begin an arm. Conditions are not worked out; only an `else` or a `*)` is known to run if no other did."""
        self.scope = block.branch.enter_arm(True if is_last_resort else None)
        block.is_in_arm = True

    def _continue_conditional(self, block: _Conditional, keyword: str) -> None:
        """Apply a keyword that may end an arm of the innermost `if` or `case`."""
        if keyword not in ("elif", "else", ";", block.closing_keyword):
            return
        if block.is_in_arm:
            block.branch.leave_arm(self.scope)
            block.is_in_arm = False
        if keyword in ("elif", "else"):
            self._enter_arm(block, is_last_resort=keyword == "else")
        elif keyword == block.closing_keyword:
            self._blocks.pop()
            self.scope = block.branch.join(self.outer.source)
            self.scope.is_reachable = True

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        """Set a variable. After `test && NAME=value` it has one of two values, so it gets a doubt."""
        old_value = " ".join(self.scope.variables.get(name, []))
        replaces_known_value = old_value and not is_unknown(old_value) and old_value != " ".join(values)
        if self._is_conditional and replaces_known_value:
            self.doubt = branch_doubt(name, self.command_line)
        super().assign(name, values, export=export)

    # Loops

    def _loop_with_condition(self) -> _Loop:
        """Return the loop for a `while`, an `until` or a `for ((...))`, judging by the rest of the line."""
        condition = self.text[self.position : self.position + 200].partition("\n")[0]
        loop = _Loop(self.line)
        if not _RESTART_CONDITION.match(condition):
            loop.doubt = loop_doubt(self.line)
        if self.arguments is None and re.search(r"getopts|\$#|\$\{?1\b", condition):
            # It reads the script's options. We import what the script does when it is given none.
            loop.scope_to_restore = self.scope.copy()
        return loop

    def _loop_over_words(self, variable: str, words: list[str]) -> _Loop:
        """Return the loop for `for variable in words`."""
        values = []
        for word in words:
            values += _expand_braces(word)
        is_list_known = 0 < len(values) <= _MAX_PASSES and all(map(_is_one_known_value, values))
        if is_list_known and not self.doubt and not self._is_defining_function:
            return _Loop(self.command_line, variable=variable, remaining_values=values)
        loop = _Loop(self.command_line, doubt=loop_doubt(self.command_line))
        if not values:
            loop.scope_to_restore = self.scope.copy()
        return loop

    def _begin_loop(self) -> None:
        loop = self._next_loop or _Loop(self.line, doubt=loop_doubt(self.line))
        self._next_loop = None
        loop.body_position = self.position
        loop.body_line = self.line
        self._open(loop)
        if loop.remaining_values:
            self._begin_pass(loop)

    def _begin_pass(self, loop: _Loop) -> None:
        """Go back to the start of a loop's body, with the next value in the loop's variable."""
        self.outer.source.count_reread(loop.line, self.text[loop.body_position : self.position])
        self.position = loop.body_position
        self.line = loop.body_line
        self.assign(loop.variable, [loop.remaining_values.pop(0)])
        del self.unused[loop.variable]

    def _end_pass(self, loop: _Loop) -> None:
        if loop.remaining_values:
            self._begin_pass(loop)
            return
        self._blocks.pop()
        if loop.scope_to_restore:
            self.scope = loop.scope_to_restore

    def on_unknown_value(self, expression: str) -> None:
        """Doubt a command in a loop if the value may differ from pass to pass: one open variable cannot say that."""
        for loop in self._loops:
            if loop.variable and "$" in expression:
                self.doubt = loop_doubt(loop.line)

    # Commands

    def run(self, words: list[str], own_env: dict[str, str]) -> Iterator[Statement]:
        """Follow a command that steers the script, and yield any other."""
        command, *operands = words
        may_not_run = self._is_conditional
        self._is_conditional = True  # for the next command; `read_keywords` takes it back unless && or || follows
        if command in ("for", "select") and operands and re.fullmatch(NAME, operands[0]):
            self._next_loop = self._loop_over_words(operands[0], operands[2:] if command == "for" else [])
        elif command in ("break", "continue"):
            # From here on it is not known which passes of the list run.
            if self._loops and self._loops[-1].variable:
                self._loops[-1].doubt = loop_doubt(self._loops[-1].line)
        elif command in ("exit", "return"):
            if isinstance(self._innermost, _Conditional) and not may_not_run:
                self.scope.is_reachable = False
        elif self._is_defining_function or command == ":":
            pass
        elif command in self._functions:
            self._called_functions.add(command)
            yield from self._call(self._functions[command], operands, own_env)
        elif command in ("source", ".") and operands:
            yield from self._source_file(operands[0], operands[1:], own_env)
        else:
            yield self.make_statement(words, own_env)

    def _source_file(self, path: str, arguments: list[str], own_env: dict[str, str]) -> Iterator[Statement]:
        """Read the file of a `source` command in place, or note that it is not followed."""
        if not _TOOLKIT_SCRIPT.search(path):
            if source := self.here.find_file(path):
                yield from self._call(_Function(source, source.text, 1), arguments or self.arguments, own_env)
                return
            self.outer.source.missing_includes.append(path)
        self.note(f"`source` of {path} is not followed; add to `env` what it exports")

    def _call(self, function: _Function, arguments: list[str] | None, own_env: dict[str, str]) -> Iterator[Statement]:
        """Read a function's body in place. Its `local` variables and `own_env` last only until its end."""
        before = self.scope.copy()
        depth = len(self._blocks)
        self._open(_Call())
        self._is_conditional = False
        for name, value in own_env.items():
            self.scope.variables[name] = [value]
            self.scope.exported.add(name)

        with self.reading_call(function.source, function.body, function.line, arguments):
            yield from self.statements()

        del self._blocks[depth:]
        for name in (*own_env, *_local_variables(function.body)):
            self.scope.restore_variable(name, before)
        self.scope.exported -= set(own_env) - before.exported


def _local_variables(body: str) -> list[str]:
    """Return the names that a function's body declares with `local`."""
    declarations = " ".join(re.findall(r"\blocal( [^;\n]*)", body))
    return re.findall(rf"\s({NAME})(?==|\s|$)", declarations)


def _expand_braces(word: str) -> list[str]:
    """Return the words that `a{1..3}` or `a{x,y}` stands for. Any other word stands for itself."""
    braces = _BRACE_EXPANSION.fullmatch(word)
    if not braces:
        return [word]
    if braces["items"]:
        items = braces["items"].split(",")
    else:
        numbers = range(int(braces["first"]), int(braces["last"]) + 1)
        items = [str(number) for number in numbers[:MAX_RANGE]]
    return [braces["before"] + item + braces["after"] for item in items] or [word]


def _is_one_known_value(word: str) -> bool:
    """Return False for a word of a loop's list that may stand for several: an open variable, a glob or braces."""
    is_open = word.startswith(OPEN) and word.endswith("}")
    return not is_open and not re.search(r"[*?]|(?<!\0)\{", word)
