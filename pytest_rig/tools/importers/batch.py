"""The blocks, branches, labels and calls of cmd.exe's batch files.

Understood are `^`, `set` with /a and /p, %NAME% with substrings and replacements, `cd`, `if` on known values, `goto`,
`call`, `cmd /c`, and `start` with its title and options.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_rig.tools.importers.batch_words import BatchWords
from pytest_rig.tools.importers.scope import Branch, Scope, join_scopes, loop_doubt
from pytest_rig.tools.importers.script import SPACE
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import OPEN, SCRIPT_FOLDER, path_from, split_as_windows

_PROMPT = r"[A-Za-z]:\\[^>\n\"]*>(?= ?[^\s&]) ?(?=.*(?:server|set |cd ))"
_OPERAND = r'(?:"[^"\n]*"|[^\s"=])+'
_IF = (
    r"(?i)if +(?P<ignore_case>/i +)?(?P<negated>not +)?"
    rf"(?:(?P<test>exist|defined|errorlevel) +(?P<subject>{_OPERAND})"
    rf"|(?P<left>{_OPERAND})(?P<operator> *== *| +(?:equ|neq|lss|leq|gtr|geq) +)(?P<right>{_OPERAND}))"
    r"(?: *\^\n)?\s*"
)
_FOR = r"(?is)for\s.{0,4000}?\)\s*do\b *"
_WITHOUT_EFFECT = ("setlocal", "endlocal", "title", "cls", "color", "chcp")
_ANY_LABEL = "*"
"""The target of a `goto` whose label comes from an open variable."""


@dataclass
class _Routine:
    """The file itself, or one `call` of a label or of another file, while it is being read."""

    jumps: dict[str, list[Scope]] = field(default_factory=dict)
    """The scope at each `goto` so far, by its label."""
    returns: list[Scope] = field(default_factory=list)
    """The scope at each `exit` or `goto :eof` so far."""
    skipped_labels: set[str] = field(default_factory=set)
    """The labels that were passed while nothing led to them. A later `goto` may still do so."""


class Batch(BatchWords):
    """Reads a .bat or .cmd file. Commands that no path through the file reaches are skipped."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._routine = _Routine()
        self._block_depth = 0
        self._loop_doubts: list[str] = []
        self._pushed_folders: list[str] = []

    def statements(self) -> Iterator[Statement]:
        while not self.at_end:
            yield from self._read_rest_of_line()
            self.take(r"\n")

    def _read_rest_of_line(self) -> Iterator[Statement]:
        """Read the commands up to the end of the line, or of the enclosing block."""
        yield from self._read_command()
        while operator := self.take(rf"{SPACE}*(&&|\|\||&|\|){SPACE}*"):
            # After && we take an ordinary command to run, as in `cd bin && server`. A block or a jump may not.
            is_optional = operator[1] == "||" or (operator[1] == "&&" and self.peek(r"(?i)\(|exit\b|goto\b"))
            if is_optional:
                branch = Branch(self.scope, self.line)
                yield from self._read_arm(branch, None, self._read_command())
                self.scope = branch.join(self.outer.source)
            else:
                yield from self._read_command()

    def _read_arm(self, branch: Branch, condition: bool | None, body: Iterator[Statement]) -> Iterator[Statement]:
        """Read one arm of a branch. `body` is a generator that has not started yet."""
        self.scope = branch.enter_arm(condition)
        yield from body
        branch.leave_arm(self.scope)

    def _read_command(self) -> Iterator[Statement]:
        """Read a comment, a label, a block, an `if`, a `for` or a simple command."""
        self.command_line = self.line
        self.doubt = self._loop_doubts[0] if self._loop_doubts else None
        self.take(rf"{SPACE}*(?:{_PROMPT})?@?{SPACE}*")
        if self.take(r"(?i)(?:rem\b|::).*"):
            return
        if label := self.take(r":(\S*).*"):
            self._arrive_at(label[1].lower())
        elif self.peek(r"\("):
            yield from self._read_block()
            self.take_command_text(is_in_block=self._block_depth > 0)  # a redirection of the whole block
        elif condition := self.take(_IF):
            yield from self._read_if(self._evaluate(condition))
        elif self.take(_FOR):
            self._loop_doubts.append(loop_doubt(self.command_line))
            branch = Branch(self.scope, self.command_line)
            yield from self._read_arm(branch, None, self._read_rest_of_line())
            self.scope = branch.join(self.outer.source)
            self._loop_doubts.pop()
        else:
            text = self.take_command_text(is_in_block=self._block_depth > 0)
            if self.scope.is_reachable:
                yield from self._interpret(text)

    def _read_block(self) -> Iterator[Statement]:
        """Read from a ( to its )."""
        first_line = self.line
        self.take(r"\(")
        self._block_depth += 1
        while not self.take(rf"{SPACE}*\)"):
            if self.at_end:
                raise self.outer.source.refuse(first_line, "a ( is never closed")
            yield from self._read_rest_of_line()
            self.take(r"\n")
        self._block_depth -= 1

    def _read_if(self, condition: bool | None) -> Iterator[Statement]:
        """Read what follows the condition of an `if`."""
        branch = Branch(self.scope, self.command_line)
        if self.peek(r"\("):
            yield from self._read_arm(branch, condition, self._read_block())
            if self.take(rf"(?i){SPACE}*else\b"):
                yield from self._read_arm(branch, True, self._read_rest_of_line())
            else:
                self.take_command_text(is_in_block=self._block_depth > 0)  # a redirection of the whole block
        else:
            yield from self._read_arm(branch, condition, self._read_rest_of_line())
        self.scope = branch.join(self.outer.source)

    def _evaluate(self, condition: re.Match[str]) -> bool | None:
        """Return whether the condition of an `if` holds, or None if only a run could tell."""
        if condition["test"]:
            if condition["test"].lower() != "defined":
                return None
            value = self.expand(f"%{condition['subject']}%")
            if OPEN in value or self.doubt:
                return None
            holds = True
        else:
            left = self.expand(condition["left"])
            right = self.expand(condition["right"])
            if OPEN in left + right or self.doubt or condition["operator"].strip() != "==":
                return None
            holds = left.lower() == right.lower() if condition["ignore_case"] else left == right
        return not holds if condition["negated"] else holds

    def _interpret(self, text: str) -> Iterator[Statement]:
        """Apply a command that changes the state or the flow, and yield any other."""
        if assignment := re.match(r"(?i)set +(.*)", text):
            self.apply_set(assignment[1])
            return
        text = self.expand(text).strip()
        words = split_as_windows(text)
        self.check_size(words)
        if not words or words[0].lower() in _WITHOUT_EFFECT or re.match(r"(?i)echo(\W|$)", words[0]):
            return
        command = words[0].lower()
        operands = words[1:]
        if jump := re.match(r"(?i)goto[ :]+(\S+)", text):
            yield from self._go_to(jump[1].lower())
        elif command == "exit":
            self._return()
        elif command == "shift":
            self.arguments = self.arguments and self.arguments[1:]
        elif command in ("cd", "chdir", "pushd", "popd"):
            self._change_folder(command, " ".join(word for word in operands if word.lower() != "/d"))
        elif re.fullmatch("[a-z]:", command):
            if not self.scope.folder.lower().startswith(command):
                self.scope.folder = f"{words[0]}\\"
        elif command == "call" and operands and operands[0].startswith(":"):
            yield from self._call_label(operands[0][1:], operands[1:])
        elif command == "call" and operands and operands[0].lower().endswith((".bat", ".cmd")):
            yield from self._call_file(operands[0], operands[1:])
        else:
            statement = self.make_statement(words)
            statement.windows_line = text
            yield statement

    def _change_folder(self, command: str, path: str) -> None:
        if command == "pushd":
            self._pushed_folders.append(self.scope.folder)
        if command == "popd" and self._pushed_folders:
            self.scope.folder = self._pushed_folders.pop()
        elif path:
            self.scope.folder = path_from(self.scope.folder, path)
            self.scope.folder_doubt = self.doubt

    def _return(self) -> None:
        self._routine.returns.append(self.scope.copy())
        self.scope.is_reachable = False

    def _go_to(self, label: str) -> Iterator[Statement]:
        """Apply a `goto`. A jump back to commands that were read already, such as a restart, adds nothing."""
        routine = self._routine
        if label in routine.skipped_labels:
            yield from self._call_label(label, self.arguments)
            self._return()
        elif label == "eof":
            self._return()
        else:
            routine.jumps.setdefault(_ANY_LABEL if OPEN in label else label, []).append(self.scope.copy())
            self.scope.is_reachable = False

    def _arrive_at(self, label: str) -> None:
        """Continue with the scopes of all the ways to a label: from the line before it, and from each `goto`."""
        jumps = self._routine.jumps
        ways_here = [self.scope, *jumps.pop(label, []), *jumps.get(_ANY_LABEL, [])]
        self.scope = join_scopes(ways_here, self.outer.source, self.command_line)
        if not self.scope.is_reachable:
            self._routine.skipped_labels.add(label)

    def _call_label(self, label: str, arguments: list[str] | None) -> Iterator[Statement]:
        """Read the file from a label on, as a subroutine."""
        source = self.outer.source
        found = re.search(rf"^[ \t]*:{re.escape(label)}(?!\S)", source.text, re.I | re.M)
        if not found:
            raise self.refuse("the label of this `call` is not in the file, or depends on a variable")
        line = source.text.count("\n", 0, found.start()) + 1
        yield from self._call(source, source.text[found.start() :], line, arguments)

    def _call_file(self, path: str, arguments: list[str]) -> Iterator[Statement]:
        """Read another batch file in place, or note that it is not here."""
        files = self.outer.source.files
        beside_this_file = path.replace(SCRIPT_FOLDER, ".").replace("\\", "/")
        source = files.find(path_from(self.outer.source.folder, beside_this_file))
        if source:
            yield from self._call(source, source.text, 1, arguments)
            return
        name = beside_this_file.rpartition("/")[2]
        self.outer.source.missing_includes.append(name)
        self.note(f"{name} is not here; if it sets variables or starts the server, give that file too")

    def _call(self, source: Source, text: str, line: int, arguments: list[str] | None) -> Iterator[Statement]:
        """Read a called text, and continue with the scopes in which it returns."""
        caller = self._routine
        callers_depth = self._block_depth
        self._routine = _Routine()
        self._block_depth = 0
        with self.reading_call(source, text, line, arguments):
            yield from self.statements()
        self.scope = join_scopes([self.scope, *self._routine.returns], source, line)
        self.scope.is_reachable = True
        self._routine = caller
        self._block_depth = callers_depth
