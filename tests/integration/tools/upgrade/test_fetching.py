"""Putting archives and source builds on a rig's hosts, through their agents."""

import json
import os
import platform
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from fakes.github import GitHub
from needs import net_fixture  # noqa: F401
from support import toml

from pytest_rig.agent.builds import ORIGIN
from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.plan.launch import with_variables
from pytest_rig.tools.upgrade.fetching import fetch
from pytest_rig.tools.upgrade.options import fetched_builds
from pytest_rig.tools.upgrade.running import running_release
from pytest_rig.tools.upgrade.targets import must_be_fetched, resolve_target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the archives are named for x64")

PROJECT = """\
cmake_minimum_required(VERSION 3.14)
project(llama.cpp C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama SHARED word.c)
if(LLAMA_USE_PREBUILT_UI AND NOT EXISTS ${CMAKE_SOURCE_DIR}/ui-is-offline)
    set(UI "text/html; charset=utf-8")
endif()
file(WRITE ${CMAKE_BINARY_DIR}/note.h "#define NOTE \\"${GGML_NOTE} ${UI}\\"")
foreach(program llama-server llama-quantize llama-unwanted)
    add_executable(${program} main.c)
    target_include_directories(${program} PRIVATE ${CMAKE_BINARY_DIR})
    target_link_libraries(${program} llama)
endforeach()
"""
MAIN = """\
#include <stdio.h>
#include "note.h"
const char *word(void);
int main(void) {
#ifdef __OPTIMIZE__
    printf("optimised ");
#endif
    printf("%s %s", word(), NOTE);
}
"""


def folder_with(folder, **files):
    """A build that only has to be unpacked. An underscore in a name stands for a dash."""
    folder.mkdir(parents=True)
    for name, content in {"llama_server": b"\x7fELF", **files}.items():
        (folder / name.replace("_", "-")).write_bytes(content)
    return folder


@pytest.fixture
def github(sandbox, monkeypatch):
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(sandbox / "cache"))
    monkeypatch.setenv("HOME", str(sandbox / "home"))
    with GitHub(sandbox / "github") as server:
        yield server


def rig_of(folder, github, running, upgrade="", more=""):
    changes = f'{more}\nvariants = {{ baseline = {{ bin = "{running}" }}, candidate = {{ bin = "{running}" }} }}\n'
    changes += f'[rigs.t.upgrade]\nreleases = "{github.releases}"\n{upgrade}'
    return with_variables(parse_config(toml(changes), folder / "rigs.toml").rig("t"))


def get(rig, text):
    return Path(fetch(rig, resolve_target(rig, text))).expanduser()


@pytest.mark.parametrize("has_api", [True, False])
def test_a_cuda_build_gets_its_own_version_with_the_runtime(github, sandbox, has_api):
    github.has_api = has_api
    cuda = {"libggml_cuda.so": b"\0libcudart.so.12\0", "libcudart.so.12": b""}
    (sandbox / "current").symlink_to(folder_with(sandbox / "llama-b1", **cuda))
    for name in ("ubuntu-x64", "ubuntu-cuda-13.5-x64"):
        github.publish("b2", folder_with(sandbox / name), [name])
    runtime = folder_with(sandbox / "runtime", **{"libcudart.so.12": b"runtime"})
    github.publish("b2", folder_with(sandbox / "new", llama_server=b"cuda 12"), ["ubuntu-cuda-12.8-x64"], runtime)
    github.publish("b3", sandbox / "new", ["ubuntu-cuda-12.8-x64"])
    rig = rig_of(sandbox, github, "absent", 'link = "current"')

    folder = get(rig, "b2")
    assert folder.parent == sandbox / "pytest-rig-builds"
    assert [(folder / name).read_bytes() for name in ("llama-server", "libcudart.so.12")] == [b"cuda 12", b"runtime"]
    assert (running_release(rig), running_release(rig, str(folder))) == ("b1", "b2")
    with pytest.raises(InputError, match=r"b3 lacks cudart-llama-b3-bin-ubuntu-cuda-12\.8-x64\.tar\.gz"):
        get(rig, "b3")


def test_a_build_that_is_in_place_is_not_fetched_again(github, sandbox):
    github.publish("b2", folder_with(sandbox / "new"))
    rig = rig_of(sandbox, github, folder_with(sandbox / "old"), 'link = "/no/such/folder/current"')
    folder = get(rig, "latest")
    assert folder.parent == sandbox / "home/.local/share/pytest-rig/builds"
    shutil.rmtree(sandbox / "cache")
    assert get(rig, "release:b2") == folder
    assert len(github.downloads()) == 1


def test_where_the_files_do_not_tell_platform_does(github, sandbox):
    github.publish("b2", folder_with(sandbox / "new"), ["ubuntu-vulkan-x64"])
    both = folder_with(sandbox / "old", **{"libggml_cuda.so": b"", "libggml_vulkan.so": b""})
    with pytest.raises(InputError, match=r"cuda and vulkan.*rigs\.t\.upgrade\.platform"):
        get(rig_of(sandbox, github, both), "b2")
    assert "ubuntu-vulkan-x64" in get(rig_of(sandbox, github, both, 'platform = "ubuntu-vulkan-x64"'), "b2").name


def test_a_full_disk_is_named_and_leaves_no_half_of_a_build(github, sandbox, small_disk):
    github.publish("b2", folder_with(sandbox / "new", llama_server=random.Random(1).randbytes(600_000)))
    disk = small_disk("1m")
    (disk / "filler").write_bytes(bytes(600_000))
    rig = rig_of(sandbox, github, folder_with(sandbox / "old"), f'link = "{disk}/current"')
    with pytest.raises(RigFault, match=r"disk of .* is full"):
        get(rig, "b2")
    assert os.listdir(disk / "pytest-rig-builds") == [".lock"]
    (disk / "filler").unlink()
    assert (get(rig, "b2") / "llama-server").stat().st_size == 600_000


def test_each_host_gets_the_archive_for_its_own_build(net, sandbox, monkeypatch):
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(sandbox / "cache"))
    head, worker = net.add("head"), net.add("one")
    folder_with(head.home / "old")
    folder_with(worker.home / "old", **{"libggml_vulkan.so": b""})
    large = random.Random(1).randbytes(700_000)
    with GitHub(sandbox / "github") as github:  # on this machine's loopback, which the hosts cannot reach
        github.publish("b2", folder_with(sandbox / "cpu", llama_server=b"cpu"))
        github.publish("b2", folder_with(sandbox / "vulkan", llama_server=large), ["ubuntu-vulkan-x64"])
        rig = rig_of(sandbox, github, "~/old", 'link = "~/current"', net.rig("head", "one"))
        folder = fetch(rig, resolve_target(rig, "b2")).removeprefix("~/")
    assert [(host.home / folder / "llama-server").read_bytes() for host in (head, worker)] == [b"cpu", large]


@pytest.mark.parametrize(
    ("text", "problem"),
    [("", "name a build"), ("7800", "b7800 or pr:7800"), ("pr:x", "no pull request"), ("git:-x", "not a ref")],
)
def test_a_target_that_names_nothing_is_refused(github, sandbox, text, problem):
    with pytest.raises(InputError, match=problem):
        resolve_target(rig_of(sandbox, github, "old"), text)
    assert github.requests == []


def test_a_folder_comes_before_a_tag_of_its_name(github, sandbox, monkeypatch):
    monkeypatch.chdir(sandbox)
    rig = rig_of(sandbox, github, "old")
    assert must_be_fetched("b7800")
    (sandbox / "b7800").mkdir()
    assert not must_be_fetched("b7800")
    assert get(rig, "b7800") == sandbox / "b7800"
    assert fetch(rig, resolve_target(rig, "image:localhost/llama")) == "image:localhost/llama"


def test_a_pull_request_and_its_merge_base_are_built_as_the_running_build_was(github, sandbox):
    tree = sandbox / "tree"
    tree.mkdir()

    def git(*words):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", "-C", tree, *identity, *words], text=True).strip()

    def commit(word, **files):
        for name, text in {"word.c": f'const char *word(void) {{ return "{word}"; }}', **files}.items():
            (tree / name).write_text(text)
        git("add", ".")
        git("commit", "-qm", word)
        return git("rev-parse", "HEAD")

    git("init", "-qb", "master")
    base = commit("base", **{"CMakeLists.txt": PROJECT, "main.c": MAIN})
    git("checkout", "-qb", "topic")
    git("update-ref", "refs/pull/7/head", commit("proposed"))
    git("checkout", "-q", "master")
    commit("later", **{"ui-is-offline": ""})
    git("branch", "-q", "merged", "topic")
    git("update-ref", "refs/pull/8/head", "topic")
    github.publish_repository(tree)
    github.pulls = {7: {"base": {"ref": "master"}}, 8: {"base": {"ref": "merged", "sha": base}}}
    running = folder_with(sandbox / "build/bin", llama_server=b"\x7fELF text/html; charset=utf-8", llama_quantize=b"")
    (sandbox / "build/CMakeCache.txt").write_text("GGML_NOTE:STRING=mine\nCMAKE_BUILD_TYPE:STRING=Debug\n")
    rig = rig_of(sandbox, github, running)

    builds = fetched_builds(rig, {"baseline": None, "candidate": "pr:7"})
    assert resolve_target(rig, "pr:8").base.name == base
    with pytest.raises(InputError, match="came out without it"):
        get(rig, "master")
    with pytest.raises(InputError, match="no folder and no release's tag"):
        resolve_target(rig, "mastre")

    shutil.rmtree(sandbox / "cache")
    for variant, word in (("baseline", "base"), ("candidate", "proposed")):
        folder = Path(builds[variant]).expanduser()
        said = subprocess.check_output([folder / "llama-server"], text=True)
        assert said == f"optimised {word} mine text/html; charset=utf-8"
        assert {path.name for path in folder.glob("llama-*")} == {"llama-server", "llama-quantize"}
        assert json.loads((folder / ORIGIN).read_text())["cmake_options"]["GGML_NOTE"] == "mine"
