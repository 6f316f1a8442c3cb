"""PowerShell's variables, strings and expressions, and the arguments of its commands."""

from __future__ import annotations

import re

from pytest_rig.tools.importers import powershell_operators as operators
from pytest_rig.tools.importers import powershell_syntax as syntax
from pytest_rig.tools.importers.powershell_syntax import (
    NULL,
    Argument,
    Kind,
    NotEvaluated,
    Value,
    array_value,
    boolean_value,
    text_value,
)
from pytest_rig.tools.importers.script import MAX_WORDS, SPACE, Script
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import NAME, OPEN, PLACEHOLDER, SCRIPT_FOLDER, open_variable, split_as_windows

VARIABLE = rf"\$(?P<brace>\{{)?(?:(?P<drive>(?i:env|script|global|local|using)):)?(?P<name>{NAME})(?(brace)\}})"
TYPE = r"\[(?P<type>[\w.]+)(?:\[[\w., ]*\])?\]"
_BLANKS = rf"(?:{syntax.COMMENT}|{syntax.CONTINUATION}|{SPACE})*"
_BLANKS_AND_NEWLINES = rf"(?:{syntax.COMMENT}|{syntax.CONTINUATION}|{SPACE}|\n(?:>> )?)*"
_OPERATORS_BY_PRECEDENCE = (
    r"(?i)-(?:and|or|xor)\b",
    r"(?i)-(?!f\b|and\b|x?or\b)[a-z]+",  # comparisons, -join, -split and others
    r"\+|-(?![A-Za-z])",
    r"[*/%]",
    r"(?i)-f\b",
)
"""The operators that bind least come first. A comma binds more than all of them."""
_REDIRECTION = r"""[1-6*]?>>?&? *(?:"[^"\n]*"|'[^'\n]*'|[^\s;|]*)"""
_SIZE_SUFFIXES = {"": 1, "kb": 1024, "mb": 1024**2, "gb": 1024**3}
_ESCAPES = {"n": "\n", "t": "\t"}


class PowerShellExpressions(Script):
    """Evaluates what can be known without running anything.

    In the scope, `$name` is kept with its dollar sign and `$env:NAME` without. A table's entry is kept as `$name.key`.
    """

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._kinds: dict[str, Kind] = {}

    def evaluate(self, text: str, line: int) -> Value:
        """Return the value of the statements in `text`. For subclasses."""
        raise NotImplementedError

    def unknown_value(self, error: NotEvaluated, line: int) -> Value:
        """Put a doubt on the current command, and return an open variable to stand for the value."""
        self.doubt = self.doubt or f"`{error}` at line {line} is not worked out; write out its value"
        return text_value(open_variable(f"VALUE_{line}"))

    def unknown_syntax(self) -> NotEvaluated:
        """Return the error for what stands at this position. It shows only signs such as ??: words may be secret."""
        signs = self.peek(r"[?:.&=$]{1,2}")
        return NotEvaluated(signs[0] if signs else "...")

    def skip_blanks(self, *, newlines: bool = False) -> None:
        self.take(_BLANKS_AND_NEWLINES if newlines else _BLANKS)

    def take_up_to(self, end: int) -> str:
        """Move to a position, and return the text that was passed."""
        text = self.text[self.position : end]
        self.position = end
        self.line += text.count("\n")
        return text

    def take_bracketed(self) -> tuple[str, int]:
        """Move past the ( or { at this position and its partner. Return the text between them, and its first line."""
        line = self.line
        return self.take_up_to(syntax.end_of_brackets(self.text, self.position))[1:-1], line

    # Variables

    def variable_key(self, variable: re.Match[str]) -> str:
        """Return the name in the scope for a match of VARIABLE."""
        is_environment = (variable["drive"] or "").lower() == "env"
        return self.known_spelling(variable["name"] if is_environment else f"${variable['name']}")

    def store(self, key: str, value: Value) -> None:
        """Set a variable, given by its name in the scope."""
        key = self.known_spelling(key)
        self.count_expanded(value.text)
        self.check_size(value.items)
        if not key.startswith("$"):
            self._store_environment(key, value)
            return
        self.assign(key, value.items)
        self._kinds[key] = value.kind
        for entry, entry_value in value.entries.items():
            self.store(f"{key}.{entry}", entry_value)
        if "." in key or key.lower().endswith("preference"):
            del self.unused[key]

    def _store_environment(self, name: str, value: Value) -> None:
        if value.text:
            self.assign(name, [value.text], export=True)
        else:
            self.scope.variables.pop(name, None)

    def load(self, key: str) -> Value:
        """Return a variable's value. One that the script does not set stays open."""
        key = self.known_spelling(key)
        items = self.lookup(key)
        if items is None:
            return self._automatic_variable(key.lower()) or text_value(open_variable(key.removeprefix("$")))
        self.count_expanded(" ".join(items))
        kind = self._kinds.get(key, Kind.TEXT)
        if kind is Kind.TABLE:
            return Value(items, kind, {entry: self.load(f"{key}.{entry}") for entry in items})
        return Value(items, kind)

    def _automatic_variable(self, key: str) -> Value | None:
        """Return the value of a variable that PowerShell sets itself, or None."""
        if key == "$args":
            if self.arguments is None:
                self.note_unknown_arguments()
            return Value(self.arguments or [], Kind.ARRAY)
        script = text_value(f"{SCRIPT_FOLDER}\\{self.outer.source.path.name}")
        command = Value([], Kind.TABLE, {"path": script, "definition": script})
        known = {
            "$true": boolean_value(True),
            "$false": boolean_value(False),
            "$null": NULL,
            "$pwd": text_value(self.scope.folder or "."),
            "$psscriptroot": text_value(SCRIPT_FOLDER),
            "$pscommandpath": script,
            "$myinvocation": Value([], Kind.TABLE, {"mycommand": command}),
        }
        return known.get(key)

    # Expressions

    def read_expression(self, level: int = 0) -> Value:
        """Read an expression whose operators are at `level` in _OPERATORS_BY_PRECEDENCE, or bind more."""
        if level == len(_OPERATORS_BY_PRECEDENCE):
            return self._read_comma_list()
        value = self.read_expression(level + 1)
        while operator := self.take(_OPERATORS_BY_PRECEDENCE[level]):
            self.skip_blanks(newlines=True)
            value = operators.apply_operator(operator[0].lower(), value, self.read_expression(level + 1))
            self.count_expanded(value.text)
        return value

    def _read_comma_list(self) -> Value:
        values = [self._read_operand()]
        self.skip_blanks()
        while self.take(","):
            self.skip_blanks(newlines=True)
            values.append(self._read_operand())
            self.skip_blanks()
        return values[0] if len(values) == 1 else array_value(values)

    def _read_operand(self) -> Value:
        """Read a value with its prefixes, such as a cast, and its members."""
        self.skip_blanks()
        if self.take(r"(?i)-not\b|!"):
            operand = self._read_operand()
            if OPEN in operand.text:
                raise NotEvaluated("-not")
            return boolean_value(not operand.is_true)
        if static := self.take(rf"{TYPE}::(?P<member>\w+)"):
            return self._call_static(static["type"], static["member"])
        if cast := self.take(TYPE):
            return _cast(self._read_operand(), cast[0])
        if number := self.take(r"(?i)(?P<digits>-?[0-9]{1,15})(?P<suffix>[kmg]b|)(?![\w.])"):
            return Value([str(int(number["digits"]) * _SIZE_SUFFIXES[number["suffix"].lower()])], Kind.NUMBER)
        if fraction := self.take(r"-?[0-9]*\.[0-9]+"):
            return Value([fraction[0]], Kind.NUMBER)
        value = self._take_primary()
        if value is None:
            raise self.unknown_syntax()
        return self._read_members(value)

    def _take_primary(self) -> Value | None:
        """Read a string, a variable, a table or something in brackets. None if there is none at this position."""
        if here_string := self.take(syntax.HERE_STRING):
            if here_string["quote"] == "'":
                return text_value(here_string["body"])
            with self.reading(here_string["body"], self.command_line):
                return text_value(self._read_interpolated(closing=r"\Z"))
        if quoted := self.take(syntax.SINGLE_QUOTED):
            return text_value(quoted["literal"].replace("''", "'"))
        if self.take('"'):
            return text_value(self._read_interpolated(closing=r'"(?!")'))
        if (curly := self.take_curly_quoted()) is not None:
            return text_value(curly)
        if variable := self.take(VARIABLE):
            return self.load(self.variable_key(variable))
        if self.take(r"@(?=\()"):
            return array_value([self.evaluate(*self.take_bracketed())])
        if self.take(r"@(?=\{)"):
            return self._read_table()
        if self.take(r"\$?(?=\()"):
            return self.evaluate(*self.take_bracketed())
        return None

    def _read_interpolated(self, closing: str) -> str:
        """Read the inside of a string in which variables are filled in, up to a match of `closing`."""
        text = ""
        while not self.take(closing):
            if variable := self.take(VARIABLE):
                text += self.load(self.variable_key(variable)).text
            elif self.take(r"\$(?=\()"):
                text += self.evaluate(*self.take_bracketed()).text
            elif self.take('""'):
                text += '"'
            elif escaped := self.take(r"(?s)`(.)"):
                text += _ESCAPES.get(escaped[1], escaped[1])
            elif plain := self.take(r'(?s)[^$`"]+|.'):
                text += plain[0]
            else:
                raise syntax.UnclosedError('"')
        return text

    def _read_table(self) -> Value:
        """Read the braces of a `@{ key = value; ... }`."""
        entries = {}
        with self.reading(*self.take_bracketed()):
            self.skip_blanks(newlines=True)
            while key := self.take(r"""['"]?(?P<key>[\w.-]+)['"]?\s*="""):
                line = self.line
                value_text = self.take_up_to(syntax.end_of_statement(self.text, self.position))
                entries[key["key"].lower()] = self.evaluate(value_text, line)
                self.take(";")
                self.skip_blanks(newlines=True)
            if not self.at_end:
                raise NotEvaluated("@{...}")
        return Value(list(entries), Kind.TABLE, entries)

    def _read_members(self, value: Value) -> Value:
        """Apply each `.property`, `.method(...)` and `[index]` that follows a value."""
        while True:
            if method := self.take(rf"\.({NAME})(?=\()"):
                value = operators.call_method(value, method[1], self.evaluate(*self.take_bracketed()).items)
                self.count_expanded(value.text)
            elif member := self.take(rf"\.({NAME})"):
                value = operators.get_member(value, member[1])
            elif index := self.take(r"\[([^\[\]\n]+)\]"):
                value = operators.get_member(value, self.evaluate(index[1], self.line).text)
            else:
                return value

    def _call_static(self, type_name: str, member: str) -> Value:
        """Return `[type_name]::member(...)`, whose arguments come next."""
        arguments = self.evaluate(*self.take_bracketed()).items if self.peek(r"\(") else []
        call = f"{type_name}::{member}".lower().removeprefix("system.")
        if call == "io.path::combine" and arguments:
            return operators.join_path(arguments)
        if call == "environment::setenvironmentvariable" and arguments:
            self.store(arguments[0], Value(arguments[1:2]))
            return NULL
        if call == "environment::getenvironmentvariable" and arguments and re.fullmatch(NAME, arguments[0]):
            return self.load(arguments[0])
        if call.endswith("list::new") and not arguments:
            return NULL
        raise NotEvaluated(f"[{type_name}]::{member}")

    # The arguments of a command

    def read_arguments(self) -> list[Argument]:
        """Read arguments up to the end of the text, a pipe or a script block."""
        arguments: list[Argument] = []
        self.skip_blanks(newlines=True)
        while not self.at_end and not self.peek(r"[|{]") and len(arguments) <= MAX_WORDS:
            if self.take(_REDIRECTION):
                self.note_redirection()
            elif self.take(r"&(?=\s*\Z)"):  # runs the command in the background
                pass
            elif verbatim := self.take(r"--% (.*)"):
                arguments.append(Argument(Value(split_as_windows(verbatim[1]), Kind.ARRAY)))
            elif splat := self.take(rf"@({NAME})"):
                arguments += _splatted(self.load(f"${splat[1]}"))
            else:
                arguments.append(self._read_argument())
            self.skip_blanks(newlines=True)
        return arguments

    def _read_argument(self) -> Argument:
        """Read one argument, which may be a list with commas."""
        is_parameter_name = bool(self.peek(r"-[A-Za-z]"))
        values = [self.read_word()]
        has_spaces = False
        while comma := self.take(rf"{SPACE}*,{_BLANKS_AND_NEWLINES}"):
            has_spaces = has_spaces or comma[0] != ","
            values.append(self.read_word())
        if len(values) == 1:
            return Argument(values[0], is_parameter_name)
        array = array_value(values)
        return Argument(array, program_words=None if has_spaces else [",".join(array.items)])

    def read_word(self) -> Value:
        """Read a value in a command's line. It is an expression alone, or text in which variables are filled in."""
        try:
            return self._read_word_parts()
        except NotEvaluated as error:
            return self.unknown_value(error, self.line)

    def _read_word_parts(self) -> Value:
        parts = []
        first = self._take_primary()
        if first is not None:
            is_string = self.text[self.position - 1] in "'\""
            parts.append(first if is_string else self._read_members(first))
        while not self.at_end and not self.peek(rf"{SPACE}|{syntax.CONTINUATION}|[\n,|>]"):
            if placeholder := self.take(PLACEHOLDER):
                parts.append(text_value(self.here.without_placeholders(placeholder[0])))
            elif not self.peek(r"[(@]") and (part := self._take_primary()) is not None:
                parts.append(part)
            elif plain := self.take(r"`(.)") or self.take(r"(?s)([\w\\/.:=-]+|.)"):
                parts.append(text_value(plain[1]))
        if len(parts) == 1:
            return parts[0]
        return text_value("".join(part.text for part in parts))


def _cast(value: Value, type_in_brackets: str) -> Value:
    """Return a value converted to a type such as `[int]`. Types that change nothing for us are ignored."""
    type_name = type_in_brackets.lower()
    if type_name == "[string]":
        return text_value(value.text)
    if type_name == "[void]":
        return NULL
    if type_name in ("[int]", "[long]") and OPEN not in value.text:
        if not operators.is_whole_number(value.text):
            raise NotEvaluated(type_name)
        return Value(value.items, Kind.NUMBER)
    return value


def _splatted(value: Value) -> list[Argument]:
    """Return the arguments that `@name` stands for: a table's entries as named parameters, or an array's items."""
    if value.kind is not Kind.TABLE:
        return [Argument(text_value(item)) for item in value.items]
    arguments = []
    for key, entry in value.entries.items():
        if entry.kind is Kind.BOOLEAN:
            arguments.append(Argument(text_value(f"-{key}:{entry.text}"), is_parameter_name=True))
        else:
            arguments += [Argument(text_value(f"-{key}"), is_parameter_name=True), Argument(entry)]
    return arguments
