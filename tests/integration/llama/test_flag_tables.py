"""Our tables of llama.cpp's flags and variables, against the pinned build's help and source."""

import re
import subprocess

import pytest

from pytest_rig.llama import paths
from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags, stock_flags
from pytest_rig.provision.pinned import pinned_source


def test_the_table_agrees_with_the_pinned_server(llama_bin):
    text = subprocess.run([llama_bin / "llama-server", "--help"], capture_output=True, text=True, check=True).stdout
    entries = re.findall(r"^((?:-[\w.-]+, +)*--?\w[\w.-]*)( \S)?(.*(?:\n(?!-).*)*)", text, re.M)
    assert len(entries) > 200
    for spellings, hint, about in entries:
        (flag,) = {stock_flags()[spelling] for spelling in spellings.replace(",", " ").split()}
        assert flag.takes_value == bool(hint), spellings
        assert flag.variable == next(iter(re.findall(r"\(env: (\w+)\)", about)), None)
    given = Flags.parse(["--ctx_size", "1", "--own", "-fa", "--jinja", "on", "--metrics"])
    assert [flag.spelling for flag in given if not Abilities(text).describes(flag)] == ["--own", "-fa", "--jinja"]


# These take a path too, and the source only reads it.
OTHER_FLAGS_THAT_READ = {"--hf-file", "--video-ffmpeg-dir", "--mcp-servers-config", "--binary-file"}
VARIABLES_THAT_WRITE_NOWHERE_OF_THE_USERS_CHOICE = {
    "GGML_BACKEND_PATH",
    "GGML_ET_KERNELS_PATH",
    "GGML_HEXAGON_PROFILE",
    "APIR_LLAMA_CPP_GGML_LIBRARY_PATH",
}


@pytest.mark.parametrize("program", ["llama-server", "llama-perplexity", "llama-fit-params", "llama-bench"])
def test_every_flag_that_takes_a_path_is_known_as_read_or_as_written(llama_bin, program):
    text = subprocess.run([llama_bin / program, "--help"], capture_output=True, text=True).stdout
    with_a_path = {
        Flags().name_of(option.name)
        for option in Abilities(text).options.values()
        if re.match(r" (FNAME|FILE|PATH|DIR|<filename>)", option.description)
    }
    assert "--model" in with_a_path
    assert with_a_path - {*paths.READ, *paths.WRITTEN, *paths.WRITTEN_IN} <= OTHER_FLAGS_THAT_READ


def test_a_writing_flags_variable_is_known_too():
    variables = {flag.variable for flag in stock_flags().values() if flag.name in (*paths.WRITTEN, *paths.WRITTEN_IN)}
    assert variables - {None} == {"LLAMA_ARG_LOG_FILE"} <= set(paths.VARIABLES_WRITTEN)


def test_every_variable_in_the_source_that_names_a_path_is_known(llama_bin):
    names = set()
    for folder in ("common", "src", "ggml/src", "tools/server", "tools/rpc", "tools/mtmd"):
        for file in (pinned_source() / folder).rglob("*.cpp"):
            names.update(re.findall(r'"((?:GGML|MTMD|APIR|LLAMA(?!_ARG))_[A-Z_]+)"', file.read_text(errors="replace")))
    ours = {*paths.VARIABLES_WRITTEN, *paths.VARIABLES_WRITTEN_IN, paths.CACHE_VARIABLE} - {"LLAMA_ARG_LOG_FILE"}
    assert ours <= names
    like_a_path = {name for name in names if re.search(r"_(DIR|FILE|PATH|PROFILE)$", name)}
    assert like_a_path - ours <= VARIABLES_THAT_WRITE_NOWHERE_OF_THE_USERS_CHOICE
