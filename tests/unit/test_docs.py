"""The manual's examples parse, its links lead somewhere, and its tables match the code."""

import re
from pathlib import Path

import pytest
from support import REPOSITORY

import pytest_rig
from pytest_rig.cli import _COMMANDS, _parser
from pytest_rig.config.load import parse_config

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M), 1)
    ]


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


@pytest.mark.parametrize("text", examples("toml"))
def test_toml_examples_load(text):
    assert parse_config(text, Path("rigs.toml")).rigs


@pytest.mark.parametrize("text", examples("sh"))
def test_command_examples_parse(text):
    for line in re.findall(r"^pytest-rig ([^#>|\n]*)", text.replace("\\\n", " "), re.M):
        assert _parser(line.split()).parse_args(line.split()).run


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_cause_is_listed_with_its_verdict():
    rows = re.findall(r"^\| (`.*?`) \| (fail|error) \|", page("causes.md"), re.M)
    listed = {cause: verdict for causes, verdict in rows for cause in re.findall(r"`(.*?)`", causes)}
    assert listed == {cause: cause.verdict for cause in pytest_rig.Cause}


def test_every_command_and_scenario_is_mentioned():
    assert [name for name in _COMMANDS if f"`{name}" not in page("commands.md")] == []
    functions = [name for name in pytest_rig.__all__ if name.islower()]
    manual = "".join(
        map(page, ("writing-tests.md", "extending.md", "api.md", "speed.md", "release.md", "soak.md", "containers.md"))
    )
    assert [name for name in functions if not re.search(rf"`@?{name}[`(]", manual)] == []
