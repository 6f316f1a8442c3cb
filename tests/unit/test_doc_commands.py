"""Every `pytest` and `pytest-rig` command of the README and the guides is one that the real parsers take."""

import re
import shlex

import pytest
from _pytest.config import get_config
from support import REPOSITORY

from pytest_rig.cli import _parser
from pytest_rig.config.gates import STANDARD_GATES

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", DOCS / "tutorial.md", DOCS / "concepts.md", *sorted(DOCS.glob("how-to/*.md"))]


def commands_in(text):
    """The words of each command in a shell block or between backticks, up to a comment, a pipe or a redirection."""
    lines = re.findall(r"`(pytest(?:-rig)? [^`]* [^`]*)`", text)  # a command's bare name is only a mention
    for block in re.findall(r"^ *```(?:sh|console)\n(.*?)^ *```", text, re.S | re.M):
        lines += re.findall(r"^[ $]*(pytest(?:-rig)? .*)", block.replace("\\\n", " "), re.M)
    for line in lines:
        words = shlex.split(line, comments=True)
        ends = [index for index, word in enumerate(words) if word in (">", ">>", "|", "&&")]
        yield words[: min(ends, default=len(words))]


@pytest.fixture(scope="module")
def parse():
    """Parses one command. A mistake raises SystemExit, UsageError or AssertionError."""
    config = get_config()
    for plugin in ("pytest_rig.plugin", "xdist.plugin"):
        config.pluginmanager.import_plugin(plugin)

    def parse_pytest(arguments):
        options = config._parser.parse(arguments)
        assert options.rig
        assert options.markexpr in ("", "smoke", *STANDARD_GATES)
        assert set(options.rig_gate or ()) <= set(STANDARD_GATES)

    def parse(words):
        program, *arguments = words
        if program == "pytest":
            parse_pytest(arguments)
            return
        _parser(arguments).parse_args(arguments)
        if arguments[0] == "bisect":
            parse_pytest(arguments[arguments.index("--") + 1 :])

    yield parse
    config._ensure_unconfigure()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(parse, page):
    commands = list(commands_in(page.read_text()))
    assert commands
    for words in commands:
        parse(words)


@pytest.mark.parametrize(
    "line",
    [
        "pytest-rig upgrade --rig=mine --swap",
        "pytest rigtests --rig=mine --rig-basis=old",
        "pytest rigtests --rig=mine -m gate_speed",
        "pytest-rig bisect --good=a --bad=b --source=. \\\n    -- rigtests --rig=mine --rig-gate=speed",
    ],
)
def test_a_wrong_command_is_caught(parse, line):
    (words,) = commands_in(f"```sh\n{line}  # a comment\n```\n")
    with pytest.raises((SystemExit, pytest.UsageError, AssertionError)):
        parse(words)
