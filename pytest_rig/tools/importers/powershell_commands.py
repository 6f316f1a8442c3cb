"""PowerShell's pipelines: the programs that they run, and the cmdlets that start programs or change the state."""

from __future__ import annotations

import re

from pytest_rig.tools.importers import powershell_operators as operators
from pytest_rig.tools.importers.powershell_expressions import PowerShellExpressions
from pytest_rig.tools.importers.powershell_syntax import NULL, Argument, Kind, NotEvaluated, Value, bind
from pytest_rig.tools.importers.scope import loop_doubt
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import path_from, split_argument_list, split_as_windows

_STARTS_AN_EXPRESSION = r"""[$(\['"@!\u201c\u2018]|-?[0-9.]*[0-9]|(?i:-not\b)"""
_ONLY_PRINT = re.compile(r"write-\w+|out-\w+|tee|tee-object|echo|clear-host|cls|set-strictmode")
_LOOPS = ("foreach-object", "foreach", "%")
_START_PROCESS_SWITCHES = ("nonewwindow", "wait", "passthru", "loaduserprofile", "usenewenvironment")


class PowerShellCommands(PowerShellExpressions):
    """Reads one pipeline, and collects the commands that it runs."""

    def __init__(self, text: str, outer: Statement, arguments: list[str] | None = None) -> None:
        super().__init__(text, outer, arguments)
        self.commands: list[Statement] = []
        self._pushed_folders: list[str] = []

    def run_block(self, text: str, line: int, doubt: str | None = None) -> None:
        """Read the statements of a block. `doubt` applies to each of them. For subclasses."""
        raise NotImplementedError

    def call_function_or_script(self, name: str, arguments: list[Argument], keeps_variables: bool) -> bool:
        """Read a function or another script in place, and return whether `name` is one. For subclasses."""
        raise NotImplementedError

    def read_pipeline(self) -> Value:
        """Read the rest of the text as one pipeline, and return its value.

        Every command in it is read before NotEvaluated is raised, since any of them may be a launch.
        """
        results = [self._read_pipeline_element(may_be_expression=True)]
        while self.take(r"\|"):
            self.skip_blanks(newlines=True)
            results.append(self._read_pipeline_element(may_be_expression=False))
        for result in results:
            if isinstance(result, NotEvaluated):
                raise result
        last = results[-1]
        assert isinstance(last, Value)
        return last

    def _read_pipeline_element(self, may_be_expression: bool) -> Value | NotEvaluated:
        """Read up to the next pipe. Return the value, or the reason why there is none."""
        start = self.position
        start_line = self.line
        if not may_be_expression or not self.peek(_STARTS_AN_EXPRESSION):
            return self._read_command()
        try:
            value = self.read_expression()
            self.skip_blanks(newlines=True)
            if self.at_end or self.peek(r"\|"):
                return value
            problem = self.unknown_syntax()
        except NotEvaluated as error:
            problem = error
        # People write `"C:\bin\llama-server.exe" -m x` and forget the &. It is clear what they mean.
        if re.match(r"""("[^"\n]*"|'[^'\n]*'|\$\w+)[\s`]+(-m|--\w|@)""", self.text[start:]):
            self.position = start
            self.line = start_line
            return self._read_command()
        self.take(r"[^|]*")
        return problem

    def _read_command(self) -> Value | NotEvaluated:
        """Read one command with its arguments, and apply it."""
        call_operator = self.take(r"&\s*|\.\s+")
        if self.peek(r"\{"):
            self.run_block(*self.take_bracketed())
            return NotEvaluated("{...}")
        name = self.read_word().text
        arguments = self.read_arguments()
        while self.peek(r"\{"):
            self._read_script_block(name)
            arguments += self.read_arguments()

        is_dot_sourced = call_operator is not None and call_operator[0].startswith(".")
        shown_name = name if re.fullmatch(r"[A-Za-z][\w-]{0,40}", name) else "a program's output"
        if self.call_function_or_script(name, arguments, keeps_variables=is_dot_sourced):
            return NotEvaluated(shown_name)
        value = operators.path_cmdlet(name.lower(), arguments, self.scope.folder)
        if value is not None:
            return value
        if _ONLY_PRINT.fullmatch(name.lower()) or self._change_state(name.lower(), arguments):
            return NULL
        if name.lower() == "new-object" and arguments and re.search(r"List\b", arguments[-1].value.text):
            return NULL
        if not self._start_program(name.lower(), arguments):
            self._add_command([name, *_program_arguments(arguments)], arguments)
        return NotEvaluated(shown_name)

    def _read_script_block(self, command: str) -> None:
        """Read a `{ ... }` that is an argument. Where, when and how often it runs is up to the command."""
        text, line = self.take_bracketed()
        if command.lower() in _LOOPS:
            doubt = loop_doubt(line)
        else:
            doubt = f"the script block of `{command}` at line {line} cannot be followed; write out the launch"
        self.run_block(text, line, doubt)

    def _change_state(self, name: str, arguments: list[Argument]) -> bool:
        """Apply a cmdlet that changes the folder or a variable, or runs a text. Return False for any other."""
        bound = bind(arguments, ["path", "value"], ["force", "passthru"])
        path = bound.get("path") or bound.get("literalpath") or bound.get("command") or bound.get("name") or NULL
        variable = re.fullmatch(r"(?i)env:[\\/]?(\w+)", path.text)
        if name in ("cd", "chdir", "sl", "set-location", "pushd", "push-location"):
            if name.startswith("push"):
                self._pushed_folders.append(self.scope.folder)
            self.scope.folder = path_from(self.scope.folder, path.text or ".")
            self.scope.folder_doubt = self.doubt
        elif name in ("popd", "pop-location"):
            if self._pushed_folders:
                self.scope.folder = self._pushed_folders.pop()
        elif name in ("set-item", "new-item", "remove-item") and variable:
            self.store(variable[1], bound.get("value", NULL))
        elif name in ("set-variable", "new-variable") and "value" in bound:
            self.store(f"${path.text}", bound["value"])
        elif name in ("invoke-expression", "iex") and path.text:
            self.run_block(path.text, self.command_line, self.doubt)
        else:
            return False
        return True

    def _start_program(self, name: str, arguments: list[Argument]) -> bool:
        """Collect the program that a cmdlet starts, now or as a service. Return False for any other command."""
        if name in ("start-process", "start", "saps"):
            bound = bind(arguments, ["filepath", "argumentlist"], _START_PROCESS_SWITCHES)
            program = bound.get("filepath", NULL).items
            pieces = bound.get("argumentlist", NULL).items + bound["args"].items
        elif name == "new-scheduledtaskaction":
            bound = bind(arguments, ["execute", "argument", "workingdirectory"])
            program = [bound.get("execute", NULL).text.strip('"')]
            pieces = bound.get("argument", NULL).items
        elif name == "new-service":
            bound = bind(arguments, ["name", "binarypathname"])
            program = split_as_windows(bound.get("binarypathname", NULL).text)
            pieces = []
        else:
            return False
        if not program:
            return False
        command = self._add_command([*program, *split_argument_list(pieces)], [])
        command.windows_line = " ".join([*program, *pieces])
        for key, value in bound.items():
            if key.startswith("work"):
                command.folder = path_from(command.folder, value.text)
        for variable, value in bound.get("environment", NULL).entries.items():
            command.env[variable.upper()] = value.text
        return True

    def _add_command(self, words: list[str], arguments: list[Argument]) -> Statement:
        self.check_size(words)
        if any(argument.value.kind is Kind.TABLE for argument in arguments):
            self.doubt = self.doubt or "a hashtable is given to a program; write its entries as an array"
        self.commands.append(self.make_statement(words))
        return self.commands[-1]


def _program_arguments(arguments: list[Argument]) -> list[str]:
    """Return the words that a program gets for these arguments."""
    words = []
    for argument in arguments:
        words += argument.program_words or argument.value.items
    # Windows PowerShell passes quotes on unescaped, so people write \" for the program to see a quote.
    return [word.replace('\\"', '"') for word in words]
