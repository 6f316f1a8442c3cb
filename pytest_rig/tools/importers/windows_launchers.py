"""The Windows commands that start another command: `start`, `cmd /c`, `powershell` and the service installers."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping

from pytest_rig.llama.flags import is_flag
from pytest_rig.tools.importers.batch import Batch
from pytest_rig.tools.importers.powershell import PowerShell
from pytest_rig.tools.importers.statement import Statement
from pytest_rig.tools.importers.words import NAME, OPEN, open_variable, path_from, program_name, split_as_windows

_START_OPTIONS_WITH_VALUE = ("/d", "/affinity", "/node", "/machine")


def commands_behind(command: Statement) -> Iterable[Statement] | None:
    """Return the commands that a Windows launcher runs. None if the command is no such launcher."""
    read = _LAUNCHERS.get(program_name(command.words[0]))
    return read(command) if read else None


def fill_environment(text: str, env: Mapping[str, str]) -> str:
    """Fill in each %NAME% as a service manager does. A variable that is not in `env` stays open."""
    by_upper_name = {name.upper(): value for name, value in env.items()}
    return re.sub(rf"%({NAME})%", lambda found: by_upper_name.get(found[1].upper(), open_variable(found[1])), text)


def as_service(command: Statement, words: list[str], folder: str = "", env: dict[str, str] | None = None) -> Statement:
    """Return the command that a Windows service runs. It inherits nothing from the script that installs it."""
    command.note("to let a run stop this service, add a `production` table with its `host`, `stop` and `start`")
    env = env or {}
    words = [fill_environment(word, env) for word in words]
    return dataclasses.replace(command, words=words, folder=folder, env=env, windows_line="")


def _start(command: Statement) -> list[Statement]:
    """Read `start ["title"] [/option ...] program [argument ...]`."""
    words = command.words[1:]
    folder = command.folder
    has_seen_title = False
    while words:
        option = words[0].lower()
        if option in _START_OPTIONS_WITH_VALUE and len(words) > 1:
            if option == "/d":
                folder = path_from(folder, words[1])
            else:
                command.note(f"start's {option} is left out; llama.cpp's own --cpu-mask and --numa can do the same")
            words = words[2:]
        elif re.match(r"/d.*[\\:]", option):  # the folder may be attached, as in /DC:\llm
            folder = path_from(folder, words.pop(0)[2:])
        elif re.fullmatch(r"/[a-z]+", option):
            words.pop(0)
        elif not has_seen_title and _is_title(words, command.windows_line):
            has_seen_title = True
            words.pop(0)
        else:
            return [dataclasses.replace(command, words=words, folder=folder)]
    return []


def _is_title(words: list[str], line: str) -> bool:
    """Return whether the first of the words that `start` has left is the window's title, and not the program."""
    if len(words) < 2 or is_flag(words[1]):
        return False
    if program_name(words[0]).endswith("-server"):  # llama.cpp's programs are always followed by a flag
        return not words[1].startswith(OPEN)
    if program_name(words[0]) == "llama" and words[1] == "serve":
        return False
    if line:
        return f'"{words[0]}"' in line
    return not words[0] or " " in words[0]


def _cmd(command: Statement) -> Iterable[Statement] | None:
    """Read `cmd /c text` or `cmd /k text`."""
    line = command.windows_line or " ".join(["cmd", *map(_quoted_if_spaced, command.words[1:])])
    found = re.search(r'(?i)\bcmd(?:\.exe)?"?(?: +/[\w:]+)*? +/[ck] *(?P<text>.*)', line)
    if not found:
        return None
    text = found["text"]
    # cmd.exe drops the first and the last quote, unless they enclose just the path of a program.
    if text.startswith('"') and not re.match(r'(?i)"[^"&|]*\.(exe|bat|cmd)"', text):
        inside, _, after = text[1:].rpartition('"')
        text = inside + after
    command.source.count_reread(command.line, text)
    return Batch(text, command)


def _quoted_if_spaced(word: str) -> str:
    return f'"{word}"' if " " in word else word


def _powershell(command: Statement) -> Iterable[Statement] | None:
    """Read `powershell -File script arguments` or `powershell -Command text`."""
    for index, word in enumerate(command.words[1:], 1):
        option = word.lower()
        rest = command.words[index + 1 :]
        if option in ("-encodedcommand", "-enc"):
            raise command.refuse("PowerShell's -EncodedCommand is not read; import the text that it encodes")
        if option in ("-command", "-c"):
            text = " ".join(rest)
            command.source.count_reread(command.line, text)
            return PowerShell(text, command)
        if option.endswith(".ps1"):
            return [dataclasses.replace(command, words=[word, *rest])]
    return None


def _option_value(words: list[str], *names: str) -> str:
    """Return the value of the first of some options, given as `name value`, `name=value` or `name= value`."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, _, attached = word.partition("=")
        if name.lower() in names:
            return attached or following
    return ""


def _sc(command: Statement) -> list[Statement] | None:
    """Read `sc create NAME binPath= "command line"`."""
    words = split_as_windows(_option_value(command.words, "binpath"))
    return [as_service(command, words)] if words else None


def _schtasks(command: Statement) -> list[Statement] | None:
    """Read `schtasks /create /tr "command line"`. In that line, single quotes group words too."""
    words = split_as_windows(_option_value(command.words, "/tr").replace("'", '"'))
    return [as_service(command, words)] if words else None


def _shawl(command: Statement) -> list[Statement] | None:
    """Read `shawl add [--cwd FOLDER] [--env NAME=value ...] -- program arguments`."""
    if "--" not in command.words[:-1]:
        return None
    separator = command.words.index("--")
    options = command.words[:separator]
    env = {}
    for option, value in itertools.pairwise(options):
        if option == "--env":
            name, _, env_value = value.partition("=")
            env[name] = env_value
    return [as_service(command, command.words[separator + 1 :], _option_value(options, "--cwd"), env)]


def _servy(command: Statement) -> None:
    if "install" in command.words:
        raise command.refuse(
            "Servy's options are not read; write its --path and --params as one command in a .bat file"
        )


_LAUNCHERS: dict[str, Callable[[Statement], Iterable[Statement] | None]] = {
    "start": _start,
    "cmd": _cmd,
    "powershell": _powershell,
    "pwsh": _powershell,
    "sc": _sc,
    "schtasks": _schtasks,
    "shawl": _shawl,
    "servy-cli": _servy,
}
