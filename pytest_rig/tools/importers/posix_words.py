"""The words of sh, bash and zsh: quotes, escapes, variables and command substitutions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from pytest_rig.tools.importers.script import SPACE, Script, calculate
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import (
    ASSIGNMENT,
    NAME,
    OPEN,
    is_unknown,
    open_variable,
    open_variable_or_default,
)

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
MAX_RANGE = 100
"""Of `seq` and `{1..9}`, no more numbers than this are made."""

_PLAIN_PARAMETER = re.compile(
    rf"(?P<name>{NAME}|[0-9])(?:\[[@*]\])?(?::?[-=](?P<default>.*)|:?\?.*)?",
    re.DOTALL,
)
"""The inside of ${NAME}, ${LIST[@]}, ${NAME:-default}, ${NAME:=default} and ${NAME:?message}."""
_PARAMETER_WITH_OPERATOR = re.compile(
    rf"(?P<name>{NAME})"
    r"(?:\[(?P<index>[0-9]{1,3})\]|:\+(?P<if_set>.*)|(?P<side>[#%])(?P=side)?(?P<affix>[\w,.:/ -]+))"
)
"""The inside of ${LIST[1]}, ${NAME:+text}, ${NAME#prefix} and ${NAME%suffix}."""
_REST_OF_A_WINDOWS_PATH = r"(?<!\\.)(?:\\\w[\w.()+-]{0,200})+(?<=\w)(?=\s)"
_ANSI_ESCAPES = {"n": "\n", "t": "\t"}


class PosixWords(Script):
    """Builds the words of one command, piece by piece."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self.words: list[str] = []
        """The finished words of the current command."""
        self.word: str | None = None
        """The word that is being built; None between words."""
        self.has_prompt = False
        """Whether the current command was pasted with its prompt."""

    def on_unknown_value(self, expression: str) -> None:
        """Called with each expression whose value cannot be worked out. For subclasses."""

    @contextlib.contextmanager
    def reading(self, text: str, line: int) -> Iterator[None]:
        """Scan another text, and afterwards go on with the words that were being built."""
        saved = (self.word, self.words)
        self.word = None
        self.words = []
        with super().reading(text, line):
            yield
        self.word, self.words = saved

    def add(self, text: str) -> None:
        """Append to the current word, and begin one if there is none."""
        self.count_expanded(text)
        self.word = (self.word or "") + text

    def end_word(self) -> None:
        if self.word is not None:
            self.words.append(self.word)
        self.word = None

    def read_piece(self) -> None:
        """Read the next blank, comment, quoted text, expansion or run of plain characters."""
        if continuation := self.take(rf"\\(?P<blanks>{SPACE}*)\n"):
            # A terminal shows "> " before each continued line.
            self.take("> " if self.has_prompt else "> (?= *-)")
            if continuation["blanks"]:
                self.end_word()
        elif self.take(rf"{SPACE}+"):
            self.end_word()
        elif self.word is None and self.take(r"#.*"):
            pass
        elif self.word and (windows_path := self.take(_REST_OF_A_WINDOWS_PATH)):
            self.note("a backslash in a path is kept, as on Windows")
            self.add(windows_path[0])
        elif literal := self.take(r"'([^']*)'") or self.take(r"\\(.)"):
            self.add(literal[1])
        elif group := self.take(r"\([^\s()'\"$]*\)"):  # as in an unquoted pattern for -ot
            self.add(group[0])
        elif self.take('"'):
            self._read_double_quoted()
        elif ansi := self.take(r"\$'((?:[^'\\]|\\.)*)'"):
            self.add(re.sub(r"\\([nt'\"\\])", lambda escape: _ANSI_ESCAPES.get(escape[1], escape[1]), ansi[1]))
        elif (values := self.take_expansion()) is not None:
            self._add_unquoted(" ".join(values))
        elif self.take("'"):
            raise self.refuse("a ' is never closed")
        elif (quoted := self.take_curly_quoted()) is not None:
            self.add(quoted)
        elif plain := self.take(r"[\w/.,:=+-]+|(?s:.)"):
            self.add(plain[0])

    def _add_unquoted(self, text: str) -> None:
        """Add the value of an unquoted expansion. It is split at blanks, except in an assignment."""
        words_so_far = [word for word in self.words if word not in DECLARATIONS] + [self.word or ""]
        if all(ASSIGNMENT.fullmatch(word) for word in words_so_far):
            self.add(text)
            return
        for part in re.findall(r"\s+|(?:\0\{[^}]*\}|\S)+", text):
            if part.isspace():
                self.end_word()
            else:
                self.add(part)

    def _read_double_quoted(self) -> None:
        """Read from after an opening double quote to after the closing one."""
        ends_with_empty_array = False
        while not self.take('"'):
            if self.take(r"\\\n"):
                continue
            if literal := self.take(r'\\([$`"\\])') or self.take(r'([^$`"\\]+)'):
                self.add(literal[1])
            elif (values := self.take_expansion()) is not None:
                self._add_array(values)
                ends_with_empty_array = not values
            elif other := self.take(r"."):
                self.add(other[0])
            else:
                raise self.refuse('a " is never closed')
        # "" is an empty word, but "${EMPTY[@]}" is no word at all.
        if not ends_with_empty_array:
            self.add("")

    def _add_array(self, values: list[str]) -> None:
        """Add each value as a word. The first joins the current word, and the last stays open."""
        for index, value in enumerate(values):
            if index:
                self.end_word()
            self.add(value)

    def take_expansion(self) -> list[str] | None:
        """Read a `$...` or a command in backticks, and return its values. None if there is none at this position."""
        if self.take(r"`#[^`]*`"):  # a way to put a comment between continued lines
            return []
        if self.take(r"\$[@*]|\$\{[@*]\}"):
            if self.arguments is None:
                self.note_unknown_arguments()
            return self.arguments or []
        if self.take(r"\$[!?$#]"):  # process ids, the exit status and the count of arguments
            return ["0"]
        if variable := self.take(rf"\$({NAME}|[0-9])"):
            return self._value_of(variable[1], default=None)
        if self.take(r"\$\{"):
            return self._expand_braces(self._take_until_closed("{", "}"))
        if command := self.take(r"`([^`]*)`"):
            return [self._output_of(command[1])]
        if self.take(r"\$\("):
            return [self._output_of(self._take_until_closed("(", ")"))]
        return None

    def _take_until_closed(self, opening: str, closing: str) -> str:
        """Move past the bracket that closes the one just read, and return the text between the two."""
        start = self.position
        depth = 1
        while depth:
            bracket = self.take(rf"[^{opening}{closing}]*([{opening}{closing}])")
            if not bracket:
                raise self.refuse(f"a ${opening} is never closed")
            depth += 1 if bracket[1] == opening else -1
        return self.text[start : self.position - 1]

    def _expand_braces(self, inside: str) -> list[str]:
        """Return the values of `${inside}`."""
        parameter = _PLAIN_PARAMETER.fullmatch(inside)
        if not parameter:
            return self._expand_operator(inside)
        values = self._value_of(parameter["name"], parameter["default"])
        if "[*]" in inside:
            separator = "".join(self.scope.variables.get("IFS", [" "]))[:1]
            return [separator.join(values)]
        if re.match(rf"{NAME}:?=", inside):
            self.assign(parameter["name"], values)
        return values

    def _expand_operator(self, inside: str) -> list[str]:
        """Return the values of a `${inside}` that has an operator, or an open variable if they cannot be worked out."""
        if parameter := _PARAMETER_WITH_OPERATOR.fullmatch(inside):
            values = self.lookup(parameter["name"])
            value = " ".join(values or [])
            if parameter["if_set"] is not None:
                if values is None or is_unknown(value):
                    self.note(f"{parameter['name']} is taken to be unset where the script asks whether it is set")
                    return [""]
                return [self._expand_text(parameter["if_set"]) if value else ""]
            if values is not None and OPEN not in value:
                if parameter["index"]:
                    index = int(parameter["index"])
                    return values[index : index + 1]
                if parameter["side"] == "#":
                    return [value.removeprefix(parameter["affix"])]
                return [value.removesuffix(parameter["affix"])]
        self.note("a ${...} with an operator is not worked out; export a value for what stands in its place")
        self.on_unknown_value(f"${inside}")
        return [open_variable(f"VALUE_{self.line}")]

    def _output_of(self, command: str) -> str:
        """Return the output of `$(command)` for a few common commands, and an open variable for all others."""
        if command.strip() == "pwd":
            return "."
        if re.search(r"dirname .*(\$0|BASH_SOURCE)", command):
            return self._script_folder()
        if lookup := re.match(r"\s*(?:which|command -v|type -[pP]) +(?P<program>[\w-]+-server)\b", command):
            return lookup["program"]
        if seq := re.fullmatch(r"seq (?:(?P<first>[0-9]{1,5}) )?(?P<last>[0-9]{1,5})", command):
            numbers = range(int(seq["first"] or 1), int(seq["last"]) + 1)
            return " ".join(map(str, numbers[:MAX_RANGE]))
        if command.startswith("("):
            result = self._calculate(command)
            if result is not None:
                return str(result)
            self.on_unknown_value(f"${command}")
        else:
            self.on_unknown_value(command)

        program = re.match(r"\s*([A-Za-z][A-Za-z0-9]*)", command)
        name = f"{program[1].upper() if program else 'VALUE'}_{self.command_line}"
        self.note(f"a command's output is used, and nothing is run here; ${{{name}}} stands for it")
        return open_variable(name)

    def _script_folder(self) -> str:
        """Return the path of the script's folder. "." keeps the rig portable, but is wrong after a `cd` elsewhere."""
        source = self.outer.source
        goes_elsewhere = re.search(r"^[ \t]*(cd|pushd) (?!.*dirname)", source.text, re.M)
        is_on_this_machine = source.folder and not self.outer.host and not self.outer.container
        return source.folder if goes_elsewhere and is_on_this_machine else "."

    def _calculate(self, expression: str) -> int | None:
        """Return the value of `(expression)`, if it only adds, subtracts and multiplies known numbers."""

        def value_of(variable: re.Match[str]) -> str:
            return "".join(self.lookup(variable[1]) or [variable[1]])

        filled = re.sub(rf"\$?\{{?({NAME})\}}?", value_of, expression)
        return calculate(filled.removeprefix("(").removesuffix(")"))

    def _expand_text(self, text: str) -> str:
        """Return a text with its expansions filled in, as if it stood in double quotes."""
        unquoted = text.replace('"', "")
        with self.reading(f'"{unquoted}"', self.line):
            self.read_piece()
            return self.word or ""

    def _value_of(self, name: str, default: str | None) -> list[str]:
        """Return the values of a variable or a numbered argument. One that the script does not set stays open."""
        values = self.lookup(name)
        is_argument = name.isdigit()
        if is_argument and name != "0" and self.arguments is not None:
            values = self.arguments[int(name) - 1 : int(name)] or [""]
        if values is not None and (any(values) or default is None):
            return values
        if name == "PWD":
            return ["."]
        if name == "HOME":
            starts_a_path = re.fullmatch(rf"({NAME}=)?", self.word or "")
            return ["~" if starts_a_path else open_variable(name)]
        if default is None:
            return [open_variable(f"ARGUMENT_{name}" if is_argument else name)]
        default = self._expand_text(default)
        if values is not None or is_argument:
            return [default]
        return [open_variable_or_default(name, default)]
