"""PowerShell's statements: assignments, parameters, functions, branches and loops.

Understood are backticks, $env:, arrays, hashtables and splatting, `param` with its defaults, `if`, `switch` and `try`,
`+`, -f and -join, Join-Path, Split-Path and Resolve-Path, `&`, Start-Process and Invoke-Expression. A launch that uses
the result of any other cmdlet, method or operator is refused, as is one in the script block of Start-Job or
Invoke-Command.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_rig.tools.importers import powershell_syntax as syntax
from pytest_rig.tools.importers.powershell_commands import PowerShellCommands
from pytest_rig.tools.importers.powershell_expressions import TYPE, VARIABLE
from pytest_rig.tools.importers.powershell_operators import apply_operator
from pytest_rig.tools.importers.powershell_syntax import NULL, Argument, Kind, NotEvaluated, Value, text_value
from pytest_rig.tools.importers.scope import Branch, Scope, join_scopes, loop_doubt
from pytest_rig.tools.importers.source import Source
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import NAME, OPEN, SCRIPT_FOLDER, open_variable, path_from

_PROMPT = r"PS(?: [^>\n]*)?> *"
_ENTRY = r"""(?P<entry>\.\w+|\[[^\]\n]*\])?"""
_ASSIGNMENT = rf"(?:{TYPE} *)?{VARIABLE}{_ENTRY} *(?P<operator>[-+*/]?)=\s*"
_CHANGE_IN_PLACE = (
    rf"(?i:\[void\] *|\$null *= *)?{VARIABLE}(?:\.(?P<method>(?i:Add|Insert|Remove|Clear)\w*)(?=\()|\+\+|--)"
)
_ATTRIBUTE = r"\[\w+(?=\()"
_RESTART_CONDITIONS = ("$true", "1", ";;")


@dataclass(frozen=True)
class _Function:
    source: Source
    body: str
    """It begins with `param(...)` if the function has parameters."""
    line: int


@dataclass(frozen=True)
class _Parameter:
    name: str
    is_switch: bool
    default: str
    """The text of its expression; empty if it has none."""
    line: int


class PowerShell(PowerShellCommands):
    """Reads a .ps1 file. A value that only a run could tell becomes a doubt, which names the cmdlet at fault."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self._functions: dict[str, _Function] = {}
        self._call_arguments = [Argument(text_value(word), word.startswith("-")) for word in arguments or []]
        """The arguments of the function or the script that is being read."""
        self._returns: list[Scope] = []
        self._outliving_variables: set[str] = set()
        """Those set as `$script:name` or `$global:name`, which stay when a function ends."""

    def statements(self) -> Iterator[Statement]:
        try:
            self._read_statements()
            # A function that nothing calls may be what the user types at the prompt.
            for name in list(self._functions):
                if len(re.findall(rf"(?i)(?<![\w$-]){re.escape(name)}(?![\w-])", self.text)) == 1:
                    self.scope.is_reachable = True
                    self.call_function_or_script(name, [], keeps_variables=False)
        except syntax.UnclosedError as error:
            raise self.refuse(str(error)) from None
        yield from self.commands

    def _read_statements(self) -> None:
        """Read statements until the text ends, or no path through the script goes on."""
        while self.scope.is_reachable and self._find_next_statement():
            self.command_line = self.line
            self.doubt = None
            if not self._read_control_statement():
                self._read_plain_statement()

    def _read_plain_statement(self) -> None:
        """Read an assignment or a pipeline. If it may hide a launch from us, note why it cannot be read."""
        text = self._take_statement()
        command_count = len(self.commands)
        self.evaluate(text, self.command_line)
        if self.doubt and len(self.commands) == command_count and re.search(r"(?i)server|process", text):
            self.note(self.doubt)

    def _find_next_statement(self) -> bool:
        """Move past separators, comments and prompts, and return whether a statement follows."""
        self.skip_blanks(newlines=True)
        while self.take(rf";|&&|\|\||{_PROMPT}"):
            self.skip_blanks(newlines=True)
        return not self.at_end

    def _take_statement(self) -> str:
        return self.take_up_to(syntax.end_of_statement(self.text, self.position))

    def run_block(self, text: str, line: int, doubt: str | None = None) -> None:
        """Read the statements of a block. `doubt` applies to each of them."""
        doubt_outside = self.doubt
        self.doubt = doubt
        with self.reading_call(self.outer.source, text, line, self.arguments):
            self._read_statements()
        self.doubt = doubt_outside

    def evaluate(self, text: str, line: int) -> Value:
        """Return the value of the statements in `text`: that of the only one, or an array of them all."""
        values = []
        with self.reading(text, line):
            while self._find_next_statement():
                first_line = self.line
                with self.reading(self._take_statement(), first_line):
                    try:
                        values.append(self._read_simple_statement())
                    except NotEvaluated as error:
                        values.append(self.unknown_value(error, first_line))
        return values[0] if len(values) == 1 else syntax.array_value(values)

    def _read_simple_statement(self) -> Value:
        """Read the rest of the text as an assignment or a pipeline, and return its value."""
        if change := self.take(_CHANGE_IN_PLACE):
            self._change_in_place(self.variable_key(change), (change["method"] or "").lower())
            return NULL
        if assignment := self.take(_ASSIGNMENT):
            self._read_assignment(assignment)
            return NULL
        if targets := self.take(r"(?:\$\w+ *, *)+\$\w+ *="):
            self._read_multiple_assignment(re.findall(r"\$\w+", targets[0]))
            return NULL
        if self.peek(r"(?i)if\s*\("):
            return self._read_if_expression()
        return self.read_pipeline()

    # Assignments

    def _read_assignment(self, assignment: re.Match[str]) -> None:
        """Read the right side of an assignment, and apply it."""
        key = self.variable_key(assignment)
        value = self.evaluate(self.take_up_to(len(self.text)), self.command_line)
        if key.lower() == "$null":
            return
        if (assignment["drive"] or "").lower() in ("script", "global"):
            self._outliving_variables.add(key)
        try:
            if assignment["entry"]:
                key = self._add_entry(key, assignment["entry"])
            if assignment["operator"]:
                value = apply_operator(assignment["operator"], self.load(key), value)
        except NotEvaluated as error:
            value = self.unknown_value(error, self.command_line)
        if re.search(r"(?i)^\[[\w.]*(\[|list)", assignment[0]):  # a type such as [string[]]
            value = syntax.array_value([value])
        is_one_unknown = value.text.startswith(f"{OPEN}{{VALUE_") and value.text.endswith("}")
        if not key.startswith("$") and self.doubt and is_one_unknown:
            # Such as a key that is read from a file. The user can export it.
            self.note(f"the value of {key} is not worked out; ${{{key}}} stands for it")
            self.doubt = None
            value = text_value(open_variable(key))
        self.store(key, value)

    def _read_multiple_assignment(self, keys: list[str]) -> None:
        """Read the right side of `$a, $b = ...`, and apply it."""
        items = self.evaluate(self.take_up_to(len(self.text)), self.command_line).items
        if len(items) != len(keys):
            items = self.unknown_value(NotEvaluated(", ".join(keys)), self.command_line).items * len(keys)
        for key, item in zip(keys, items, strict=True):
            self.store(key, text_value(item))

    def _add_entry(self, key: str, entry: str) -> str:
        """Make sure that a table has the entry `.name` or `['name']`, and return the entry's name in the scope."""
        name = entry[1:] if entry.startswith(".") else self.evaluate(entry[1:-1], self.command_line).text
        table = self.load(key)
        if table.kind is not Kind.TABLE:
            raise NotEvaluated(entry if entry.startswith(".") else "[...]")
        if name.lower() not in table.items:
            self.scope.variables[key] = [*table.items, name.lower()]
        return f"{key}.{name.lower()}"

    def _change_in_place(self, key: str, method: str) -> None:
        """Apply `$list.Add(...)`. Any other change, such as `$n++`, makes the variable's value unknown."""
        value = self.load(key)
        if method in ("add", "addrange") and value.kind is Kind.ARRAY:
            self.store(key, syntax.array_value([value, self.evaluate(*self.take_bracketed())]))
        else:
            self.store(key, self.unknown_value(NotEvaluated(f"the change of {key}"), self.command_line))

    # Branches and loops

    def _read_control_statement(self) -> bool:
        """Read a statement that begins with a keyword. Return False if the next statement is no such one."""
        if self.take(r"(?i)\[CmdletBinding\([^\n]*?\)\]"):
            pass
        elif self.take(r"(?i)param\s*(?=\()"):
            self._bind_parameters(self._read_parameters())
        elif function := self.take(r"(?i)function\s+(?:global:)?([\w-]+)\s*(?=[({])"):
            self._define_function(function[1].lower())
        elif self.peek(r"(?i)if\s*\("):
            self._read_if()
        elif switch := self.take(r"(?i)switch\s*(?P<options>(?:-\w+\s*)*)(?=\()"):
            self._read_switch(is_exact=not switch["options"])
        elif self.take(r"(?i)(?:foreach|for|while)\s*(?=\()|do\s*(?=\{)"):
            self._read_loop()
        elif self.take(r"(?i)(?:try|finally|begin|process|end)\s*(?=\{)"):
            self.run_block(*self.take_bracketed())
        elif self.take(r"(?i)(?:catch|trap)\b[^{\n]*\s*(?=\{)"):
            self.take_bracketed()  # we import what the script does when nothing fails
        elif keyword := self.take(r"(?i)(exit|throw|return)\b(?!-)"):
            self.evaluate(self._take_statement(), self.command_line)
            if keyword[1].lower() == "return":
                self._returns.append(self.scope.copy())
            self.scope.is_reachable = False
        else:
            return False
        return True

    def _take_block(self) -> tuple[str, int]:
        """Read the `{ ... }` that must come next. Return the text inside, and its first line."""
        self.skip_blanks(newlines=True)
        if not self.peek(r"\{"):
            raise self.refuse("a { is missing after this line's keyword")
        return self.take_bracketed()

    def _known_value(self, text: str, line: int) -> Value | None:
        """Return the value of an expression, or None if it is not certain. The current command gets no doubt."""
        doubt_outside = self.doubt
        self.doubt = None
        value = self.evaluate(text, line)
        is_certain = not self.doubt and OPEN not in value.text
        self.doubt = doubt_outside
        return value if is_certain else None

    def _take_if_arms(self) -> list[tuple[bool | None, str, int]]:
        """Read a whole `if`. For each arm, return whether its condition holds (None if unknown), its text and line."""
        arms: list[tuple[bool | None, str, int]] = []
        self.take(r"(?i)if\s*")
        while True:
            condition = self._known_value(*self.take_bracketed())
            arms.append((condition.is_true if condition else None, *self._take_block()))
            if not self.take(r"(?i)(?:\s|#.*)*+elseif\s*(?=\()"):
                break
        if self.take(r"(?i)(?:\s|#.*)*+else\b"):
            arms.append((True, *self._take_block()))
        return arms

    def _run_arms(self, arms: list[tuple[bool | None, str, int]], line: int, doubt: str | None = None) -> None:
        """Read each arm that may run, and go on with what they leave together."""
        branch = Branch(self.scope, line)
        for condition, text, first_line in arms:
            self.scope = branch.enter_arm(condition)
            self.run_block(text, first_line, doubt)
            branch.leave_arm(self.scope)
        self.scope = branch.join(self.outer.source)

    def _read_if(self) -> None:
        self._run_arms(self._take_if_arms(), self.command_line)

    def _read_if_expression(self) -> Value:
        """Return the value of an `if` whose conditions are known, as in `$size = if ($Big) { 8 } else { 4 }`."""
        for condition, text, line in self._take_if_arms():
            if condition is None:
                raise NotEvaluated("if")
            if condition:
                return self.evaluate(text, line)
        return NULL

    def _read_switch(self, is_exact: bool) -> None:
        """Read a `switch`, from its bracket on. `is_exact` is False with an option such as -Wildcard."""
        subject = self._known_value(*self.take_bracketed())
        arms: list[tuple[bool | None, str, int]] = []
        defaults: list[tuple[bool | None, str, int]] = []
        with self.reading(*self._take_block()):
            while self._find_next_statement():
                if self.take(r"(?i)default\b"):
                    defaults.append((True, *self._take_block()))
                    continue
                matches = None
                if self.peek(r"\{"):  # a condition in place of a label
                    self.take_bracketed()
                label = self.take(r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s{])+""")
                if label and subject and is_exact and "$" not in label[0]:
                    matches = label[0].strip("'\"").lower() == subject.text.lower()
                arms.append((matches, *self._take_block()))
        self._run_arms(arms + defaults, self.command_line)

    def _read_loop(self) -> None:
        """Read a loop, from its first bracket on. Only one that restarts the same launch for ever is followed."""
        condition = self.take_bracketed()[0] if self.peek(r"\(") else ""
        body, line = self._take_block()
        if not condition and self.take(r"(?i)\s*(?:while|until)\s*(?=\()"):
            condition, _ = self.take_bracketed()
        only_restarts = condition.replace(" ", "").lower() in _RESTART_CONDITIONS
        self._run_arms(
            [(None, body, line)], self.command_line, None if only_restarts else loop_doubt(self.command_line)
        )

    # Functions and parameters

    def _define_function(self, name: str) -> None:
        line = self.line
        parameters = f"param({self.take_bracketed()[0]});" if self.peek(r"\(") else ""
        body, body_line = self._take_block()
        self._functions[name] = _Function(self.outer.source, parameters + body, line if parameters else body_line)

    def _read_parameters(self) -> list[_Parameter]:
        """Read the brackets of a `param(...)`."""
        parameters = []
        is_switch = False
        with self.reading(*self.take_bracketed()):
            while self._find_next_statement():
                if self.take(_ATTRIBUTE):
                    self.take_bracketed()
                elif declared_type := self.take(TYPE):
                    is_switch = declared_type["type"].lower() == "switch"
                elif variable := self.take(rf"\$({NAME})\s*=?"):
                    line = self.line
                    default = self.take_up_to(syntax.end_of_statement(self.text, self.position, [","]))
                    has_default = variable[0].endswith("=")
                    parameters.append(_Parameter(variable[1], is_switch, default if has_default else "", line))
                    is_switch = False
                else:
                    self.take(r".")  # a comma, or the ] of an attribute
        return parameters

    def _bind_parameters(self, parameters: list[_Parameter]) -> None:
        """Give each parameter its argument or its default. One that has neither stays open."""
        names = [parameter.name.lower() for parameter in parameters if not parameter.is_switch]
        switches = [parameter.name.lower() for parameter in parameters if parameter.is_switch]
        bound = syntax.bind(self._call_arguments, names, switches)
        if self.arguments is None and parameters:
            self.note("the script's parameters are taken to have their defaults")
        for parameter in parameters:
            self.doubt = None
            if parameter.name.lower() in bound:
                value = bound[parameter.name.lower()]
            elif parameter.default:
                value = self.evaluate(parameter.default, parameter.line)
            elif parameter.is_switch:
                value = syntax.boolean_value(False)
            else:
                value = text_value(open_variable(parameter.name))
            self.store(f"${parameter.name}", value)

    def call_function_or_script(self, name: str, arguments: list[Argument], keeps_variables: bool) -> bool:
        """Read a function or another script in place, and return whether `name` is one.

        Its variables end with it, unless it is dot-sourced, which `keeps_variables` says.
        """
        function = self._functions.get(name.lower())
        if function is None and name.lower().endswith(".ps1"):
            function = self._find_script(name)
        if function is None:
            return False

        before = self.scope.copy()
        saved = (self._call_arguments, self._returns, self.doubt)
        self._call_arguments = arguments
        self._returns = []
        words = syntax.array_value([argument.value for argument in arguments]).items
        with self.reading_call(function.source, function.body, function.line, words):
            self._read_statements()
        self.scope = join_scopes([self.scope, *self._returns], function.source, function.line)
        self.scope.is_reachable = True
        self._call_arguments, self._returns, self.doubt = saved

        if not keeps_variables:
            for key in list(self.scope.variables):
                if key.startswith("$") and key not in self._outliving_variables:
                    self.scope.restore_variable(key, before)
        return True

    def _find_script(self, path: str) -> _Function | None:
        """Return another .ps1 file, if it was given or lies beside this one."""
        source = self.outer.source
        path = path.replace(SCRIPT_FOLDER, ".").replace("\\", "/")
        script = source.files.find(path_from(source.folder, path))
        if script is None:
            source.missing_includes.append(path.rpartition("/")[2])
            return None
        return _Function(script, script.text, 1)
