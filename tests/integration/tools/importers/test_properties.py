"""What holds for any text that the importers are given."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_rig.config.load import parse_config
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.tools import importers
from pytest_rig.tools.importers.batch import Batch
from pytest_rig.tools.importers.posix_flow import Shell
from pytest_rig.tools.importers.powershell import PowerShell
from pytest_rig.tools.importers.statement import Statement

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), max_size=12)


def files_of(text):
    return importers.Files([(Path("pasted"), text)])


BITS = [
    *"'\"`\\^$%(){}[]<>|&;#=,@!~ \n",
    *("llama-server ", "rpc-server ", "-m ", "--rpc ", "h:1 ", "--port ", "-H ", "x", "A=", "$A", "${A:-", "export "),
    *("ssh ", "docker run ", "-e ", "-v ", "-p ", "cd ", "set ", "$env:", "@(", "Start-Process ", "[a]\n", "m = ", "1"),
]


@given(st.lists(TEXT, max_size=5))
def test_quoted_words_come_back_in_every_shell(words):
    (command,) = Shell(shlex.join(["x", *words]), Statement(files_of("").given[0]))
    assert command.words[1:] == words
    words = [word for word in words if '\\"' not in word]
    (command,) = PowerShell(
        " ".join(["x", *("'{}'".format(word.replace("'", "''")) for word in words)]), Statement(files_of("").given[0])
    )
    assert command.words[1:] == words
    words = [word for word in words if word.isprintable() and not set(word) & set('"\\\u201c')]
    (command,) = Batch(
        " ".join(["x", *(f'"{word.replace("%", "%%")}"' for word in words)]), Statement(files_of("").given[0])
    )
    assert command.words[1:] == words


@given(st.lists(TEXT | st.sampled_from(["${A}", "$${A:-b}", "\\", "'", '"', "{worker1}", ""]), min_size=1, max_size=4))
def test_any_value_survives_the_way_through_toml(parts):
    value = "v" + "".join(parts)
    text = shlex.join(["env", f"X={value}", "/b/llama-server", "-m", "/m", "-a", value])
    (draft,) = importers.read(files_of(text), "sh")
    if not set(value) & set("\b\f"):  # the loader takes these for the remains of a backslash
        server = resolve(parse_config(draft.toml("r"), Path("/r.toml")).rig("r"), Request()).server
        assert (server.flags.argv, server.env) == (["-a", value], {"X": value})


@pytest.mark.parametrize("kind", importers.KINDS)
@given(bits=st.lists(st.sampled_from(BITS), max_size=14), more=st.lists(st.sampled_from(BITS), max_size=14))
def test_any_text_gives_toml_that_loads_or_a_refusal(kind, bits, more):
    middle = "\n[a]\nrpc = " if kind == "preset" else "\nllama-server -m x "
    try:
        drafts = importers.read(files_of("".join([*bits, middle, *more])), kind)
    except importers.Unreadable:
        return
    for draft in drafts:
        assert parse_config(draft.toml("r"), Path("/r.toml")).rig("r").model
