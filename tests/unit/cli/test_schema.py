"""The published JSON Schema."""

import json
import tomllib

import pytest
from jsonschema import Draft202012Validator
from support import REPOSITORY, toml

from pytest_rig.cli import main
from pytest_rig.cli.schema import schema

SCHEMA = json.loads(schema())


def complaints(text):
    return [error.json_path for error in Draft202012Validator(SCHEMA).iter_errors(tomllib.loads(text))]


def test_the_published_schema_is_current(capsys):
    assert main(["schema"]) == 0
    published = json.loads((REPOSITORY / "docs" / "rigs.schema.json").read_text())
    assert published == json.loads(capsys.readouterr().out), "run: make reference"
    Draft202012Validator.check_schema(published)


def test_it_accepts_the_shipped_file_and_tables_that_extends_completes():
    assert complaints((REPOSITORY / "rigs.toml").read_text()) == []
    assert complaints(toml('production.stop = "x"\nfloor = 0\nserver.gpu = [0, 1]')) == []


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ('flor = "1 GiB"', ""),
        ("inherited = []", ""),
        ("floor = 512", ".floor"),
        ('floor = "512"', ".floor"),
        ("timeouts.boot = 90", ".timeouts.boot"),
        ('server.memory = "shared"', ".server.memory"),
        ('cells.c.argz = "-c 1"', ".cells.c"),
        ("workers = [{ port = 0 }]", ".workers[0].port"),
    ],
)
def test_it_marks_a_mistake(line, place):
    assert complaints(toml(line)) == [f"$.rigs.t{place}"]


def test_it_carries_the_descriptions_of_inherited_keys():
    assert SCHEMA["$defs"]["Cell"]["properties"]["env"]["description"] == "Variables for every process."
