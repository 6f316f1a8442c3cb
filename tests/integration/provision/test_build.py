"""Building and `setup`, on a stand-in CMake project with a package index and a git repository of its own."""

import argparse
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_rig.cli import setup as command
from pytest_rig.core.outcomes import InputError
from pytest_rig.provision import PINNED_COMMIT, BuildError, build, builtin_bin, compiler, pinned

PROJECT = """\
cmake_minimum_required(VERSION 3.14)
project(llama.cpp C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama SHARED word.c)
add_executable(llama-server main.c)
target_link_libraries(llama-server llama)
target_compile_definitions(llama-server PRIVATE "NOTE=\\"${NOTE}${LLAMA_BUILD_COMMIT}\\"")
foreach(tool %s)
    add_executable(${tool} main.c)
    target_link_libraries(${tool} llama)
    target_compile_definitions(${tool} PRIVATE NOTE="")
endforeach()
"""
MAIN = """\
#include <stdio.h>
const char *word(void);
int main(void) {
#ifdef __OPTIMIZE__
    printf("optimised ");
#endif
    printf("%s %s", word(), NOTE);
}
"""


def files(word="one", tools="ggml-rpc-server llama-fit-params unwanted"):
    return {
        "CMakeLists.txt": PROJECT % tools,
        "main.c": MAIN,
        "word.c": f'const char *word(void) {{ return "{word}"; }}',
    }


def write(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, text in contents.items():
        if not (folder / name).exists() or (folder / name).read_text() != text:
            (folder / name).write_text(text)
    return folder


def says(binaries):
    return subprocess.check_output([Path(binaries) / "llama-server"], text=True).strip()


def programs(binaries):
    return {path.name for path in binaries.iterdir()} - {"libllama.so"}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, and a pip that knows only an index in this test's folder."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "GIT_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(tmp_path / "the cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", files())


@pytest.fixture
def setup(capfd):
    def run(*argv):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args(["--json", "--no-models", *map(str, argv)])) == 0
        return Path(json.loads(capfd.readouterr().out)["bin"])

    return run


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The stand-in, published and pinned as the real source distribution is. Its build backend is not installed."""
    members = {f"vendor/llama.cpp/{name}": text for name, text in files().items()}
    members |= {
        "PKG-INFO": "Metadata-Version: 2.1\nName: stand-in\nVersion: 1.0\n",
        "pyproject.toml": '[build-system]\nrequires = ["absent"]\nbuild-backend = "absent.build"\n',
        "vendor/llama.cpp/models/large.gguf": "",
        "vendor/llama.cpp/../../stray": "",
    }
    archive = tmp_path / "index/stand-in/stand_in-1.0.tar.gz"
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(f"stand_in-1.0/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    archive.with_name("index.html").write_text(f'<!DOCTYPE html><a href="{archive.name}">{archive.name}</a>')
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    sdist = replace(pinned.SDIST, name="stand-in", version="1.0", sha256=sha256, backend="absent.build")
    monkeypatch.setattr(pinned, "SDIST", sdist)
    return archive


def test_the_pinned_tree_is_fetched_and_built_once(published, setup, tmp_path):
    binaries = setup()
    assert binaries == builtin_bin(make=False)
    assert says(binaries) == f"one {PINNED_COMMIT}"
    assert {path.name for path in pinned.pinned_source().iterdir()} == set(files())
    assert not list(tmp_path.rglob("stray"))

    published.unlink()
    made = (binaries / "llama-server").stat().st_mtime_ns
    assert says(setup("--out", tmp_path / "copy")) == says(binaries)
    assert (binaries / "llama-server").stat().st_mtime_ns == made

    with_options = setup("--cmake=-DNOTE=gpu-")
    assert says(with_options) == f"optimised one gpu-{PINNED_COMMIT}"
    assert says(binaries) == f"one {PINNED_COMMIT}"


def test_an_interrupted_pinned_build_is_not_used_and_goes_on(published, monkeypatch):
    run = compiler._run

    def interrupt(done, total):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", lambda argv, log, report: run(argv, log, interrupt))
        with pytest.raises(KeyboardInterrupt):
            builtin_bin()
    assert not builtin_bin(make=False).exists()
    published.unlink()
    assert says(builtin_bin()) == f"one {PINNED_COMMIT}"


def test_an_archive_with_another_hash_is_refused(published):
    published.write_bytes(published.read_bytes() + b"\0")
    with pytest.raises(InputError, match=pinned.SDIST.sha256):
        builtin_bin()
    assert not builtin_bin(make=False).exists()


def test_an_index_without_the_package_is_named():
    with pytest.raises(InputError, match=r"cannot fetch llama-cpp-python.*pip config list"):
        builtin_bin()


def test_a_rebuild_is_incremental_and_keeps_nothing_stale(tree, tmp_path):
    binaries = build(tree, tmp_path / "build", ["-DNOTE=noted"])
    assert says(binaries) == "optimised one noted"
    assert programs(binaries) == {"llama-server", "ggml-rpc-server", "llama-fit-params"}
    untouched = tmp_path / "build/CMakeFiles/llama-server.dir/main.c.o"
    compiled = untouched.stat().st_mtime_ns

    write(tree, files("old", tools="rpc-server extra"))
    assert says(build(tree, tmp_path / "build", ["-DNOTE=noted"])) == "optimised old noted"
    assert programs(binaries) == {"llama-server", "rpc-server"}
    assert untouched.stat().st_mtime_ns == compiled

    assert says(build(tree, tmp_path / "build", extra_targets=["extra"])) == "optimised old"
    assert "extra" in programs(binaries)


@pytest.mark.parametrize(
    "fault", [{"word.c": "#error planted"}, {"CMakeLists.txt": "message(FATAL_ERROR planted)"}], ids=["C", "CMake"]
)
def test_a_failed_build_shows_its_log(tree, tmp_path, fault):
    with pytest.raises(BuildError, match="planted") as error:
        build(write(tree, fault), tmp_path / "build")
    assert str(error.value).endswith(str(error.value.log))
    assert "planted" in error.value.log.read_text()


def test_a_missing_compiler_is_not_blamed_on_the_tree(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="build-essential") as error:
        build(tree, tmp_path / "build")
    assert not isinstance(error.value, BuildError)


def test_cmake_and_ninja_are_found_without_activating_the_environment(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert all(map(shutil.which, compiler.toolchain(["--toolchain=cross.cmake"])))


def test_the_output_folder_is_self_contained_and_survives_a_failed_build(tree, setup, tmp_path):
    out = tmp_path / "out"
    assert setup("--source", tree, "--out", out) == out
    setup("--source", write(tree, files("two")), "--out", out)
    with pytest.raises(BuildError):
        setup("--source", write(tree, {"word.c": "#error"}), "--out", out)
    shutil.rmtree(tmp_path / "the cache")
    assert says(out) == "optimised two"


def test_a_users_tree_is_built_quickly_only_when_asked(tree, setup):
    assert [says(setup("--source", tree, *more)) for more in ([], ["--quick"])] == ["optimised one", "one"]


def test_folders_with_the_users_files_are_left_alone(tree, setup, tmp_path):
    mine = write(tmp_path / "mine", {"notes.txt": "mine"})
    with pytest.raises(InputError, match=r"notes\.txt"):
        setup("--source", tree, "--out", mine)
    with pytest.raises(InputError, match="empty build folder"):
        build(tree, mine)
    assert os.listdir(mine) == ["notes.txt"]


def test_git_refs_are_built_side_by_side(tree, setup):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", tree, *identity, *arguments], text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "one")
    first = git("rev-parse", "--short", "HEAD")
    write(tree, files("two"))
    git("commit", "-qam", "two")

    candidate = setup("--git", tree)
    baseline = setup("--git", tree, "--ref", first)
    assert (says(baseline), says(candidate)) == ("optimised one", "optimised two")
    with pytest.raises(InputError, match="cannot get absent from"):
        setup("--git", tree, "--ref", "absent")


@pytest.mark.parametrize(
    ("argv", "fix"),
    [
        (["--ref", "main"], "needs --git"),
        (["--git", ""], "is empty"),
        (["--git", "tree", "--ref=-x"], "is not a ref"),
        (["--source", "absent"], "no CMakeLists.txt"),
    ],
)
def test_bad_options_name_their_fix(setup, argv, fix):
    with pytest.raises(InputError, match=fix):
        setup(*argv)


def test_a_build_gets_no_token_of_githubs(tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "for-releases")
    assert compiler._run(["env"], tmp_path / "log", lambda *_: None)
    log = (tmp_path / "log").read_text()
    assert ("PATH=" in log, "for-releases" in log) == (True, False)
