"""Builds that have the unified `llama` program, in place of separate programs or beside them."""

import pytest
from support import ending, wrapper_bin
from unified import unified_bin

from pytest_rig import Cause
from pytest_rig.runtime.predict import predict


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    return unified_bin(tmp_path_factory.mktemp("unified"))


def connected(bench, folder, more=""):
    made = bench(f'workers = []\nvariants.candidate.bin = "{folder}"\n{more}')
    made.session.hosts.connect(None)
    return made.session.hosts, made.rig.plan()


def test_memory_is_predicted_with_no_tool_beside_the_server(bench, unified):
    hosts, launch = connected(bench, unified)
    assert predict(hosts, launch, {}).certain["host"] > 0


def test_a_router_is_started_through_it(bench, unified, sandbox):
    (sandbox / "models.ini").write_text("[wren]\nmodel = builtin:tiny\n")
    server = bench(f'workers = []\nvariants.candidate.bin = "{unified}"\nrouter.preset = "models.ini"').serve()
    assert server.launch.router
    assert server.complete("Hello", 2).generated


@pytest.mark.parametrize(
    ("more", "start"), [("", ["llama-server"]), ('server.program = "llama serve"', ["llama", "serve"])]
)
def test_of_both_the_one_that_production_starts_is_run(bench, unified, llama_bin, sandbox, more, start):
    folder = wrapper_bin(sandbox / "both", llama_bin)
    (folder / "llama").symlink_to(unified / "llama")
    hosts, launch = connected(bench, folder, more)
    assert hosts.programs.binding(launch.server).argv([]) == [f"{folder}/{start[0]}", *start[1:]]


def test_another_projects_llama_is_not_taken_for_it(bench, sandbox):
    (sandbox / "other").mkdir()
    (sandbox / "other/llama").write_text("#!/bin/sh\necho 'usage: llama [-h] {model,stack}'\nexit 2\n")
    (sandbox / "other/llama").chmod(0o755)
    hosts, launch = connected(bench, sandbox / "other")
    assert not hosts.programs.has(launch.server, ("llama-perplexity",))
    assert ending(hosts.programs.locate, launch.server).cause is Cause.WRONG_BUILD
