"""Helpers for words, paths and addresses that may hold an open variable.

An open variable is one whose value the user's file does not give. It is written to rigs.toml as `${NAME}`. Until then
its `$` is replaced by a zero byte, which no input holds, so that it cannot be confused with a `${...}` in plain text.
"""

from __future__ import annotations

import posixpath
import re

OPEN = "\0"
"""Stands for the `$` of an open variable."""
OPEN_VARIABLE = re.compile(r"\0\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ASSIGNMENT = re.compile(rf"(?P<name>{NAME})(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
PLACEHOLDER = r"<[^\W\d](?:[\w ./:|'-]{0,60}\w)?>"
"""What guides print where the reader must fill something in, such as `<your key>`."""
ALL_INTERFACES = ("0.0.0.0", "::", "[::]")
SCRIPT_FOLDER = OPEN + "{SCRIPT_FOLDER:-.}"
"""The folder of a script on Windows. It is written to rigs.toml as `.`, but unlike that is not moved by a `cd`."""

_QUOTED_FOLDER = re.compile(r'(?<!\S)"(?P<folder>(?:[A-Za-z]:\\|\.|\0|\\\\)[^"\n]*)\\"(?!\S)')
r"""As in `cd "C:\llm\"`. Its last backslash ends the path, and is not meant to escape the quote."""
_PART_BEFORE_A_COLON = re.compile(
    r"""((?:
        ^[A-Za-z]:(?=\\|/.*:/)  # a drive letter
        | \0\{[^}]*\}           # an open variable, whose default follows a colon
        | \[[^\]]*\]            # an IPv6 address
        | [^:]
    )*):""",
    re.VERBOSE,
)


def open_variable(name: str, default: str | None = None) -> str:
    """Return the text that stands for `${NAME}`, or for `${NAME:-default}`."""
    if default is None:
        return f"{OPEN}{{{name}}}"
    return f"{OPEN}{{{name}:-{default}}}"


def open_variable_or_default(name: str, default: str) -> str:
    """Return an open variable with this default, or only the default if rigs.toml could not express the two.

    In rigs.toml a default cannot hold another variable, and one variable cannot stand for several flags.
    """
    has_variable = OPEN in default or "}" in default
    has_flag = re.search(r"(^|\s)--?[A-Za-z]", default)
    return default if has_variable or has_flag else open_variable(name, default)


def is_unknown(text: str) -> bool:
    """Return whether the text is nothing but one open variable that has no default, or an empty one."""
    variable = OPEN_VARIABLE.fullmatch(text)
    return variable is not None and not variable["default"]


def with_defaults(text: str) -> str:
    """Return the text with each open variable that has a default replaced by that default."""

    def default_of(variable: re.Match[str]) -> str:
        return variable[0] if variable["default"] is None else variable["default"]

    return OPEN_VARIABLE.sub(default_of, text)


def variable_name(prefix: str, text: str) -> str:
    """Make a variable's name from free text: "YOUR_" and "<api key>" give YOUR_API_KEY."""
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return prefix + name.removeprefix(prefix)


def home_as_tilde(path: str) -> str:
    """Return the path with a leading open ${HOME} written as `~`."""
    return re.sub(r"^\0\{HOME\}(?=/|$)", "~", path)


def split_at_colons(text: str) -> list[str]:
    """Split at each colon, except one in a variable's default, in an IPv6 address or after a drive letter."""
    return _PART_BEFORE_A_COLON.findall(text + ":")


def host_and_port(endpoint: str) -> tuple[str, str]:
    """Split HOST:PORT at its last colon."""
    *host, port = split_at_colons(endpoint)
    return ":".join(host), port


def is_loopback(address: str) -> bool:
    """Return whether a connection to this address stays on the machine that makes it."""
    return address in ("localhost", "::1", "[::1]", *ALL_INTERFACES) or address.startswith("127.")


def is_windows_path(path: str) -> bool:
    """Return whether the path has a drive letter, or a backslash before its first slash, or is SCRIPT_FOLDER."""
    return path == SCRIPT_FOLDER or bool(re.match(r"[A-Za-z]:/|[^/]*\\", path))


def is_relative(path: str) -> bool:
    """Return whether the path is relative, on Linux or Windows. One that starts with an open variable is not."""
    return not re.match(r"[/~\\\0]|[A-Za-z]:|builtin:", path)


def path_from(folder: str, path: str) -> str:
    """Return what `path` names for a program whose working folder is `folder`. An empty folder changes nothing."""
    if re.match(r"[A-Za-z]:", folder) and re.match(r"\\(?!\\)", path):  # from the top of the folder's drive
        return folder[:2] + path
    if not folder or not is_relative(path):
        return path
    if "\\" in folder or folder == SCRIPT_FOLDER:
        folder = folder.rstrip("\\")
        if path in (".", ".\\"):
            return folder
        return folder + "\\" + path.removeprefix(".\\")
    joined = posixpath.join(folder, path)
    # A `..` after an open variable cannot be resolved, since the variable may hold several folders.
    return joined if OPEN in joined else posixpath.normpath(joined)


def split_program(path: str) -> tuple[str | None, str]:
    """Return a program's folder, or None if the path has none, and its name without `.exe`."""
    match = re.fullmatch(r"(?:(?P<folder>.*)[/\\])?(?P<name>.*?)(?:\.exe)?", path, re.I | re.DOTALL)
    assert match
    folder = "/" if match["folder"] == "" else match["folder"]
    return folder, match["name"]


def program_path(word: str) -> str:
    """Return a program's path. An open variable at its end gives way to its default, since that holds the name."""
    for variable in OPEN_VARIABLE.finditer(word):
        if variable.end() == len(word):
            return word[: variable.start()] + with_defaults(variable[0])
    return word


def program_name(word: str) -> str:
    """Return the name of the program that a word runs: in lower case, with no folder and no `.exe`."""
    _, name = split_program(program_path(word))
    return name.lower()


def split_as_windows(line: str) -> list[str]:
    """Split a command line into arguments, as a Windows program does."""

    def literal_quote(quote: re.Match[str]) -> str:
        """A lone quote only groups. An escaped or a doubled one stands for a quote."""
        return "" if quote[0] == '"' else '"'

    line = _QUOTED_FOLDER.sub(r'"\g<folder>"', line)
    words = re.findall(r'(?:\\"|"(?:\\"|[^"])*"?|[^\s"])+', line)
    return [re.sub(r'\\"|(?<=.)""(?=.)|"', literal_quote, word) for word in words]


def split_argument_list(pieces: list[str]) -> list[str]:
    """Return the arguments of a Windows program whose launcher was given them in several pieces.

    A piece may be one argument, or part of a command line with several arguments and with quotes of its own.
    """
    if len(pieces) == 1:
        return split_as_windows(pieces[0])
    arguments = []
    for piece in pieces:
        if '"' in piece or re.search(r"(^|\s)--?[A-Za-z]", piece):
            arguments += split_as_windows(piece)
        elif piece:
            arguments.append(piece.strip())
    return arguments
