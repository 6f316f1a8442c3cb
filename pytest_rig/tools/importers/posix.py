"""The simple commands of sh, bash and zsh: prompts, redirections, here-documents, assignments and `cd`.

Conditions are not worked out. A launch in each branch is a rig of its own, and a variable that only one branch sets is
taken to be set, with a note. A script that a plain script runs is read only if it is given as a further FILE.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_rig.tools.importers.posix_words import DECLARATIONS, PosixWords
from pytest_rig.tools.importers.scope import Scope
from pytest_rig.tools.importers.script import SPACE
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import ASSIGNMENT, NAME, PLACEHOLDER, open_variable, path_from

_USER_AT_HOST = r"[\w.-]+@[\w.-]+"
_PROMPT_FORMS = (
    rf"\[(?P<in_brackets>{_USER_AT_HOST})[^\]\n]*\][$#]",  # [me@box src]$
    rf"(?P<bare>{_USER_AT_HOST})[: ][^\n$#%]{{0,200}}[$#%]",  # me@box:~/src$
    r"(?:~[\w/.-]* ?|(?:ba)?sh-[\d.]+)?[$%>\u276f]",  # ~/src $, bash-5.2$ or only the sign
    r"\u279c +\S+(?: git:\(\S+\))?(?: \u2717)?",  # oh-my-zsh
)
_VIRTUAL_ENVIRONMENT = r"\([\w.-]+\) "
_PROMPT = rf"(?:{_VIRTUAL_ENVIRONMENT})?(?:{'|'.join(_PROMPT_FORMS)}){SPACE}+"
_REDIRECTION = r"(?P<operator>&>>?|>[>&|]?|<<<|<&?) *"


class PosixCommands(PosixWords):
    """Reads a shell script as a flat list of commands. A subclass adds loops, branches and functions."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._stdin: str | None = None
        self._exports_all = False
        self._pending_here_documents: list[str] = []
        """The end markers of the here-documents that follow the current line."""
        self._scopes_outside_subshells: list[Scope] = []

    def read_keywords(self) -> None:
        """Read `if`, `do` and the like before a command. For subclasses."""

    def run(self, words: list[str], own_env: dict[str, str]) -> Iterator[Statement]:
        """Yield what a command that is no assignment and no `cd` runs. For subclasses."""
        raise NotImplementedError

    def statements(self) -> Iterator[Statement]:
        while not self.at_end:
            self._read_command_start()
            while not self.at_end and not self._take_command_end():
                self._read_command_part()
            self.end_word()
            words = self.words
            self.words = []
            self.check_size(words)
            if words:
                yield from self._interpret(words)

    def follows(self, operator: str) -> bool:
        """Return whether the last thing before the current position matches `operator`, blanks aside."""
        before = self.text[max(self.position - 80, 0) : self.position]
        return bool(re.search(rf"(?:{operator})\s*$", before))

    def make_statement(self, words: list[str], own_env: dict[str, str] | None = None) -> Statement:
        """Return the current command, with the text on its stdin."""
        statement = super().make_statement(words, own_env)
        statement.stdin = self._stdin or self.outer.stdin
        return statement

    def _read_command_start(self) -> None:
        """Read what can only stand before a command: a prompt, keywords and a subshell's brackets."""
        self.command_line = self.line
        self.doubt = None
        self.take(rf"{SPACE}*(?:(?:```|~~~)\w*{SPACE}*(?=\n))?")
        is_line_start = self.position == 0 or self.text[self.position - 1] == "\n"
        prompt = self.take(_PROMPT) if is_line_start else None
        self.has_prompt = bool(prompt)
        if prompt:
            self.prompt = prompt["in_brackets"] or prompt["bare"]
        self.take(r"@reboot +")  # a line of a crontab
        # In `cat <<END | ssh host`, the text goes on to the command after the pipe.
        if not self.follows(r"(?<!\|)\|"):
            self._stdin = None
        self.read_keywords()
        if self.take(r"\)") and self._scopes_outside_subshells:
            self.scope = self._scopes_outside_subshells.pop()
        elif self.take(r"\("):
            self._scopes_outside_subshells.append(self.scope.copy())
            self.read_keywords()

    def _take_command_end(self) -> bool:
        """Move past a newline or an operator that ends the command, and return whether the command has ended."""
        if self.take(r"\n"):
            for marker in self._pending_here_documents:
                self.take(rf"(?:.*\n)*?[ \t]*{re.escape(marker)}[ \t]*\n")
            self._pending_here_documents.clear()
            return True
        return bool(self.take(r"&&|\|\||\|&?|;|&(?!>)") or self.peek(r"\)"))

    def _read_command_part(self) -> None:
        """Read an array, a here-document, a placeholder, a redirection or a piece of a word."""
        # In `2>log` the digit belongs to the redirection, but in `-c8>log` it belongs to the word.
        descriptor = "[0-9]?" if self.word is None else ""
        if self.peek(r"\(") and re.fullmatch(rf"{NAME}\+?=", self.word or ""):
            self._read_array()
        elif document := self.take(r"<<-? *(?P<quote>['\"\\]?)(?P<marker>[\w.-]+)['\"]?"):
            self._read_here_document(document["marker"], is_literal=bool(document["quote"]))
        elif placeholder := self.take(PLACEHOLDER):
            self.add(self.here.without_placeholders(placeholder[0]))
        elif redirection := self.take(descriptor + _REDIRECTION):
            self._read_redirection(redirection["operator"])
        else:
            self.read_piece()

    def _read_redirection(self, operator: str) -> None:
        """Read the target of a redirection. A text or a script that is sent to stdin is kept."""
        self.end_word()
        while not self.at_end and not self.peek(r"[\s;&|)]"):
            self.read_piece()
        target = self.word or ""
        self.word = None
        if operator == "<<<":
            self._stdin = target
        elif operator == "<" and target.endswith(".sh") and (script := self.here.find_file(target)):
            self._stdin = script.text
        else:
            self.note_redirection()

    def _read_here_document(self, marker: str, is_literal: bool) -> None:
        """Make the here-document that ends at `marker` the command's stdin.

        Its text only begins on the next line, by when the command may be over. So it is read ahead now, and skipped
        when the line ends.
        """
        self._pending_here_documents.append(marker)
        rest_of_command = r"(?:.*\\\n)*+.*\n"
        document = self.peek(rf"{rest_of_command}(?P<body>(?:.*\n)*?)[ \t]*{re.escape(marker)}[ \t]*\n")
        if not document:
            raise self.refuse(f"the here-document never comes to its {marker}")
        if is_literal:
            self._stdin = document["body"]
            return
        with self.reading(document["body"], self.line + 1):
            while not self.at_end:
                if (values := self.take_expansion()) is not None:
                    self.add(" ".join(values))
                elif self.take(r"\\\n"):
                    continue
                elif literal := self.take(r"\\([$`\\])") or self.take(r"([^$`\\]+|.)"):
                    self.add(literal[1])
            self._stdin = self.word

    def _read_array(self) -> None:
        """Read the `(a b c)` that follows the current word, `NAME=` or `NAME+=`, and assign it."""
        target = self.word or ""
        name = target.rstrip("+=")
        words_before = self.words
        self.word = None
        self.words = []
        self.take(r"\(")
        while not self.take(r"\)"):
            if self.at_end:
                raise self.refuse("a ( is never closed")
            if self.take(r"\n"):
                self.end_word()
            else:
                self.read_piece()
        self.end_word()
        items = self.words
        if target.endswith("+="):
            items = (self.lookup(name) or []) + items
        self.assign(name, items)
        self.words = words_before

    def _interpret(self, words: list[str]) -> Iterator[Statement]:
        """Apply a command that changes the shell's state, and pass any other on to `run`."""
        own_env = {}
        while words and (assignment := ASSIGNMENT.fullmatch(words[0])):
            own_env[assignment["name"]] = self._assigned_value(assignment)
            words.pop(0)
        if not words:
            for name, value in own_env.items():
                self.assign(name, [value], export=self._exports_all)
        elif not self._apply_builtin(words):
            # In `PATHS=new:$PATHS command` the old value may well be unset.
            for name, value in own_env.items():
                own_env[name] = value.replace(open_variable(name), open_variable(name, ""))
            yield from self.run(words, own_env)

    def _apply_builtin(self, words: list[str]) -> bool:
        """Apply `export`, `unset`, `cd`, `set` or `shift`. Return False for any other command."""
        command, *operands = words
        if command in DECLARATIONS:
            self._declare(operands, export=command == "export" or "-x" in operands)
        elif command == "unset":
            for name in operands:
                self.scope.variables.pop(name, None)
        elif command in ("cd", "pushd"):
            self.scope.folder = path_from(self.scope.folder, operands[-1] if operands else "~")
        elif command == "set" and (allexport := re.search(r" ([-+])(?:[a-z]*a|o allexport)", " ".join(words))):
            self._exports_all = allexport[1] == "-"
        elif command == "set" and operands[:1] == ["--"]:
            self.arguments = operands[1:]
        elif command == "shift":
            count = int(words[-1]) if re.fullmatch("[0-9]", words[-1]) else 1
            if self.arguments:
                self.arguments = self.arguments[count:]
        else:
            return False
        return True

    def _declare(self, operands: list[str], export: bool) -> None:
        """Apply the operands of `export`, `local` and the like. Each is a name or an assignment."""
        for operand in operands:
            name = operand
            if assignment := ASSIGNMENT.fullmatch(operand):
                name = assignment["name"]
                self.assign(name, [self._assigned_value(assignment)])
            if export:
                self.scope.exported.add(name)

    def _assigned_value(self, assignment: re.Match[str]) -> str:
        """Return the variable's value after `NAME=value` or `NAME+=value`."""
        if assignment["appends"]:
            return " ".join(self.lookup(assignment["name"]) or []) + assignment["value"]
        return assignment["value"]
