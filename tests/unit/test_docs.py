"""The manual's examples parse, its links lead somewhere, and its reference matches the code."""

import itertools
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
from manual import PAGES, examples, name_of
from support import REPOSITORY

import pytest_rig
from pytest_rig.cli import _COMMANDS, _parser
from pytest_rig.cli.schema import schema
from pytest_rig.config.load import parse_config
from pytest_rig.judge.results import MEASURES
from pytest_rig.record.model import RunRecord
from pytest_rig.tools.importers import KINDS

GENERATOR = runpy.run_path(str(REPOSITORY / "docs/make_reference.py"))
# Taken while the tests are collected, before one of them can declare a metric of its own.
CURRENT = GENERATOR["current_files"]()
LINKING = [*PAGES, REPOSITORY / "CONTRIBUTING.md", REPOSITORY / "CHANGELOG.md"]


def reference(name):
    return (REPOSITORY / "docs/reference" / name).read_text()


def without_code_blocks(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.S | re.M)


@pytest.mark.parametrize("text", examples("toml"))
def test_toml_examples_load(text):
    assert parse_config(text, Path("rigs.toml")).rigs


@pytest.mark.parametrize("text", examples("sh"))
def test_command_examples_parse(text):
    for line in re.findall(r"^pytest-rig (.*)", text.replace("\\\n", " "), re.M):
        words = list(itertools.takewhile(lambda word: word not in (">", ">>", "|"), shlex.split(line, comments=True)))
        assert _parser(words).parse_args(words).run


@pytest.mark.parametrize("path", LINKING, ids=name_of)
def test_links_lead_somewhere(path):
    broken = []
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", without_code_blocks(path)):
        linked = path.parent / target if target else path
        if not linked.exists():
            broken.append(target)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", without_code_blocks(linked), re.M)
            if anchor not in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]:
                broken.append(f"{target}#{anchor}")
    assert broken == []


def test_the_source_names_only_pages_that_exist():
    named = set()
    for folder in ("pytest_rig", "rigtests", "benchmarks", "tests"):
        for path in (REPOSITORY / folder).rglob("*.py"):
            named.update(re.findall(r"\bdocs/[\w/-]+\.md", path.read_text()))
    assert [page for page in sorted(named) if not (REPOSITORY / page).exists()] == []


@pytest.mark.parametrize("path", CURRENT, ids=name_of)
def test_the_reference_is_current(path):
    assert path.read_text() == CURRENT[path], "run: make reference"


@pytest.mark.parametrize(
    ("page", "tables"),
    [("rigs-toml.md", json.loads(schema())), ("run-json.md", RunRecord.model_json_schema())],
    ids=["rigs.toml", "run.json"],
)
def test_the_reference_has_every_table_and_key(page, tables):
    text = reference(page)
    shown = re.findall(r"\w+", " ".join(re.findall(r"<!-- from the code: (.*)", text)))
    missing = []
    for name, table in tables["$defs"].items():
        if "properties" not in table or name in ("Reproduction", "Request", "Expectation", "Answer"):
            continue  # an enum, or the inside of a finding's `reproduction`
        if name not in shown:
            missing.append(name)
        missing += [f"{name}.{key}" for key in table["properties"] if not re.search(rf"[`.]{key}[`.\[]", text)]
    assert missing == []


def test_every_cause_is_listed_with_its_verdict():
    listed = dict(re.findall(r"^\| `(.*?)` \| (fail|error) \|", reference("causes.md"), re.M))
    assert listed == {cause: cause.verdict for cause in pytest_rig.Cause}


@pytest.mark.parametrize(
    ("page", "names"),
    [("commands.md", _COMMANDS), ("python.md", [*pytest_rig.__all__, *MEASURES]), ("launch-files.md", KINDS)],
    ids=["commands", "exports and metrics", "kinds of file"],
)
def test_every_name_is_mentioned(page, names):
    text = reference(page)
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
