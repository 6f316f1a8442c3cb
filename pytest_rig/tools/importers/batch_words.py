"""The command lines and variables of cmd.exe. A backslash is plain text there, and names ignore case."""

from __future__ import annotations

import re

from pytest_rig.tools.importers.script import SPACE, Script, calculate
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import (
    NAME,
    OPEN,
    PLACEHOLDER,
    SCRIPT_FOLDER,
    open_variable,
    open_variable_or_default,
)

_VARIABLE_NAME = r"[A-Za-z_][\w.()\[\]-]*"
_EXPANSION = re.compile(
    r"%%|%\*"
    r"|(?P<script_folder>%~dp0\\?)"
    r"|%(?:~(?P<modifiers>[a-z]*))?(?P<argument>[0-9])"
    rf"|(?P<sign>[%!])(?P<name>{_VARIABLE_NAME})(?::(?P<edit>[^%!\n]+))?(?P=sign)",
    re.I,
)
_REDIRECTION = r'(?:(?<=\s)[12])?(?:>>?&?|<) *(?:"[^"\n]*"|[^\s&|)]*)'
_READ_BY_LLAMA_CPP = re.compile(
    r"(LLAMA|GGML|CUDA|NVIDIA|HIP|ROC|HSA|GPU_|VK_|OMP|MKL|SYCL|ONEAPI|ZES?_|HF_|PATH$)",
    re.I,
)
"""The beginnings of the environment variables that llama.cpp or its libraries may read."""


class BatchWords(Script):
    """Reads the text of single commands, and applies `set`."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._typed_by_user: set[str] = set()
        """The variables of `set /p`."""

    def take_command_text(self, is_in_block: bool) -> str:
        """Read up to the end of one command, and return its text without `^` escapes and redirections."""
        plain_character = r"[^&|\n)]" if is_in_block else r"[^&|\n]"
        text = ""
        while True:
            if self.take(rf"\^{SPACE}*\n(?:More\? )?"):
                continue
            if escaped := self.take(r"\^(.)"):
                text += escaped[1]
            elif whole := self.take(rf'{PLACEHOLDER}|%{_VARIABLE_NAME}%|"[^"\n]*"'):
                text += whole[0]
            elif self.take(_REDIRECTION):
                self.note_redirection()
            elif character := self.take(plain_character):
                if character[0] == '"' and not text.endswith("\\"):
                    self.doubt = self.doubt or 'a " is never closed'
                text += character[0]
            else:
                break
        if re.search("(^|\\s)\u201c", text):
            self.note("curly quotes were read as straight ones")
            text = re.sub("[\u201c\u201d]", '"', text)
        return text

    def expand(self, text: str) -> str:
        """Return the text with its variables and arguments filled in. cmd.exe does that before it looks for words."""
        return _EXPANSION.sub(self._value_of, text)

    def _value_of(self, expansion: re.Match[str]) -> str:
        if expansion[0] == "%%":
            return "%"
        if expansion[0] == "%*":
            if self.arguments is None:
                self.note_unknown_arguments()
            return " ".join(map(_quoted_if_needed, self.arguments or []))
        if expansion["script_folder"]:
            return SCRIPT_FOLDER + "\\"
        if expansion["argument"]:
            return self._argument(int(expansion["argument"]), expansion["modifiers"])

        name = expansion["name"]
        values = self.lookup(self.known_spelling(name))
        if values:
            value = values[0]
        elif name.upper() == "CD":
            value = self.scope.folder or "."
        elif expansion["sign"] == "!":  # without delayed expansion, this is ordinary text
            return expansion[0]
        else:
            value = open_variable(re.sub(r"\W", "_", name))
        if expansion["edit"]:
            value = self._edited(value, expansion["edit"], name)
        self.count_expanded(value)
        return value

    def _argument(self, number: int, modifiers: str | None) -> str:
        """Return %1, or with `modifiers` such as "" or "n", %~1 or %~n1."""
        if modifiers not in (None, "", "f"):
            self.doubt = self.doubt or self._not_worked_out(f"%~{modifiers}{number}")
        if self.arguments is None or number == 0:
            return open_variable(f"ARGUMENT_{number}")
        value = "".join(self.arguments[number - 1 : number])
        return _quoted_if_needed(value) if modifiers is None else value

    def _edited(self, value: str, edit: str, name: str) -> str:
        """Return the value of %NAME:~start,length% or %NAME:old=new%."""
        substring = re.fullmatch(r"~(?P<start>-?[0-9]{1,4})(?:,(?P<length>-?[0-9]{1,4}))?", edit)
        old, equals, new = edit.partition("=")
        if value == SCRIPT_FOLDER + "\\" and edit == "~0,-1":  # the usual way to drop the last backslash
            return SCRIPT_FOLDER
        if substring and OPEN not in value:
            length = int(substring["length"]) if substring["length"] else None
            return value[int(substring["start"]) :][:length]
        if equals and old and not old.startswith("*") and (OPEN not in value or old == '"'):
            self.count_expanded(new * value.lower().count(old.lower()))
            return re.sub(re.escape(old), lambda _: new, value, flags=re.I)
        self.doubt = self.doubt or self._not_worked_out(f"%{name}:...%")
        return value

    def _not_worked_out(self, what: str) -> str:
        return f"`{what}` at line {self.command_line} is not worked out; write out its value"

    def apply_set(self, operand: str) -> None:
        """Apply a `set` command. `operand` is all that follows that word."""
        option, _, rest = operand.partition(" ")
        option = option.lower()
        if option in ("/a", "/p"):
            operand = rest.lstrip()
        if operand.startswith('"'):
            operand, _, _ = operand[1:].rpartition('"')  # cmd.exe ignores what follows the last quote
        else:
            operand = operand.rstrip()
        assignment = re.fullmatch(rf"(?P<name>{_VARIABLE_NAME})(?P<operator> *[-+*/]?)=(?P<value>.*)", operand)
        if not assignment:
            return
        name = self.known_spelling(assignment["name"])
        if option == "/p":
            self._set_from_input(name)
        elif option == "/a":
            self._set_from_arithmetic(name, assignment["operator"].strip(), assignment["value"])
        elif assignment["operator"]:
            self.note(f"as in cmd.exe, what stands before the = is part of the name, so {name} is not set")
        elif value := self.expand(assignment["value"]):
            self.assign(name, [value], export=True)
        else:
            self.scope.variables.pop(name, None)

    def _set_from_input(self, name: str) -> None:
        """Apply `set /p`. An empty answer keeps the earlier value, so that becomes the open variable's default."""
        earlier = self.scope.variables.get(name)
        variable = re.sub(r"\W", "_", name)
        value = open_variable_or_default(variable, earlier[0]) if earlier else open_variable(variable)
        self._typed_by_user.add(name)
        self.assign(name, [value], export=True)

    def _set_from_arithmetic(self, name: str, operator: str, expression: str) -> None:
        """Apply `set /a`, in whose expression a bare name is a variable."""
        expression = self.expand(expression.strip('"'))
        if operator:
            expression = f"{name}{operator}{calculate(expression)}"
        result = calculate(re.sub(NAME, lambda variable: self.expand(f"%{variable[0]}%"), expression))
        if result is None:
            self.doubt = self.doubt or self._not_worked_out("set /a")
        self.assign(name, [open_variable("VALUE") if result is None else str(result)], export=True)

    def is_passed_on(self, name: str) -> bool:
        """Return whether a variable belongs in the environment of a command.

        cmd.exe exports every variable, even a menu's answer or a log's date. One whose value is not known is left out
        unless llama.cpp may read it, so that it does not stand in the way of the import.
        """
        is_certain = name not in self.scope.doubts and name not in self._typed_by_user
        if is_certain or _READ_BY_LLAMA_CPP.match(name):
            return True
        self.outer.source.note(0, f"the value of {name} is not known, so it is left out of `env`")
        return False


def _quoted_if_needed(argument: str) -> str:
    return f'"{argument}"' if " " in argument else argument
