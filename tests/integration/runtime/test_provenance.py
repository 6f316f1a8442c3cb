"""A build or a model that changes during a run is noticed, at the next boot or else at the run's end."""

import os
import shutil

import pytest
from faults import copied_bin
from images import ENGINE, HAS_ENGINE, engine, image
from linked_builds import WRAPPERS, linked_builds, move_link
from support import ending

from pytest_rig import Cause, Verdict, provision

ALONE = "workers = []\nunset = '-ts'\n"


def causes_at_the_end(b):
    b.session.release()
    return [(finding.cause, finding.verdict) for finding in b.session.lease.problems]


def test_a_link_that_moves_behind_a_wrapper_stops_the_next_boot(bench, sandbox):
    b = bench(f"{ALONE}variants.candidate.bin = '{linked_builds(sandbox)}'")
    b.serve()
    move_link(sandbox)
    finding = ending(b.serve, args="-c 512")
    assert (finding.cause, finding.verdict) == (Cause.WRONG_BUILD, Verdict.ERROR)
    assert "new/llama-server" in finding.message


@pytest.mark.parametrize("moves", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_link_that_moves_after_the_last_boot_is_found_at_the_end(bench, sandbox, wrapper, moves):
    b = bench(f"{ALONE}variants.candidate.bin = '{linked_builds(sandbox, wrapper)}'")
    b.serve()
    if moves:
        move_link(sandbox)
    assert causes_at_the_end(b) == ([(Cause.WRONG_BUILD, Verdict.ERROR)] if moves else [])


@pytest.mark.parametrize("launch", ["bin = 'current'", "bin = 'old', env.LD_LIBRARY_PATH = 'current'"])
def test_a_link_that_moves_with_no_wrapper(bench, sandbox, launch):
    linked_builds(sandbox)
    b = bench(f"{ALONE}variants.candidate = {{ {launch} }}")
    b.serve()
    move_link(sandbox)
    assert causes_at_the_end(b) == [(Cause.WRONG_BUILD, Verdict.ERROR)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bin/llama-server", Cause.WRONG_BUILD),
        ("bin/ggml-rpc-server", Cause.WRONG_BUILD),
        ("bin/libggml-cpu.so.0", Cause.WRONG_BUILD),
        ("model.gguf", Cause.BAD_MODEL),
    ],
)
def test_a_file_that_is_replaced_under_a_running_launch(bench, sandbox, name, cause):
    copied_bin(sandbox / "bin")
    shutil.copy(provision.builtin_model("tiny"), sandbox / "model.gguf")
    b = bench("model = 'model.gguf'\nvariants.candidate.bin = 'bin'")
    b.serve()
    (sandbox / "next").write_bytes((sandbox / name).read_bytes() + b"\0")
    (sandbox / "next").replace(sandbox / name)
    assert causes_at_the_end(b) == [(cause, Verdict.ERROR)]


def test_a_test_may_remove_the_files_that_it_brought(bench, sandbox):
    libraries = copied_bin(sandbox / "libraries")
    model = shutil.copy(provision.builtin_model("tiny"), libraries / "own.gguf")
    b = bench(ALONE)
    b.serve(model=str(model), env={"LD_LIBRARY_PATH": str(libraries)})
    shutil.rmtree(libraries)
    assert causes_at_the_end(b) == []


def test_a_wrapper_that_hides_its_files_is_known_only_by_its_commit(bench, sandbox):
    folder = linked_builds(sandbox)
    (folder / "llama-server").write_text(f'#!/bin/sh\nexec env -i {sandbox}/current/llama-server "$@"\n')
    b = bench(f"{ALONE}variants.candidate.bin = '{folder}'")
    target = b.session.provenance.targets_of(b.serve().launch)["server"]
    assert not target.is_certain
    for path in (sandbox / "new").iterdir():
        if not path.is_symlink():
            path.write_bytes(path.read_bytes().replace(target.commit.encode(), b"f" * len(target.commit)))
    move_link(sandbox)
    assert causes_at_the_end(b) == [(Cause.WRONG_BUILD, Verdict.ERROR)]


@pytest.mark.skipif(not HAS_ENGINE, reason="podman is not installed; see .ci/install-hosts")
@pytest.mark.parametrize("moves", [True, False])
def test_a_tag_that_moves_during_the_run(bench, sandbox, moves):
    tag = f"localhost/pytest-rig-tests:moving-{os.getpid()}"
    engine("tag", image(), tag)
    try:
        b = bench(f"{ALONE}server.image.candidate = '{tag}'\ncontainers.engine = '{ENGINE}'")
        b.serve()
        if moves:
            (sandbox / "empty.tar").write_bytes(bytes(1024))
            engine("import", sandbox / "empty.tar", tag)
        assert causes_at_the_end(b) == ([(Cause.WRONG_BUILD, Verdict.ERROR)] if moves else [])
    finally:
        engine("rmi", tag)
