"""`pytest-rig init`. The GPUs are made up; the binaries are real."""

import errno
import os
import subprocess
import sys

import pytest
from support import REPOSITORY

from pytest_rig.cli import init, main
from pytest_rig.config.load import load_config

CARDS = [{"index": index, "name": f"Card\n{index}", "uuid": f"GPU-{index}"} for index in range(3)]


@pytest.fixture
def folder(sandbox, monkeypatch):
    """On a machine with no GPU and no llama.cpp."""
    for name in ("HOME", "PATH"):
        monkeypatch.setenv(name, str(sandbox / "nothing"))
    monkeypatch.setattr(init, "gpus_here", list)
    return sandbox / "project"


def build(folder, real, *names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).symlink_to(real / name)
    return folder


def proposed(folder):
    assert main(["init", str(folder)]) == 0
    rigs = load_config(folder / "rigs.toml").rigs
    assert rigs["local"].workers
    return rigs["here"]


def test_it_writes_the_shipped_files(folder):
    assert main(["init", str(folder), "--examples"]) == 0
    for path in (REPOSITORY / "rigs.toml", REPOSITORY / "conftest.py", *(REPOSITORY / "rigtests").glob("*.py")):
        assert (folder / path.relative_to(REPOSITORY)).read_text() == path.read_text()
    assert not (folder / ".github").exists()
    assert main(["init", str(folder), "--ci"]) == 0
    workflow = ".github/workflows/rig-nightly.yml"
    assert (folder / workflow).read_text() == (REPOSITORY / workflow).read_text()


def test_the_examples_come_only_on_request(folder):
    assert main(["init", str(folder)]) == 0
    assert list(load_config(folder / "rigs.toml").rigs) == ["local"]
    assert len((folder / "rigs.toml").read_text().splitlines()) < 40


def test_what_is_there_is_kept_and_the_proposal_is_only_shown(folder, monkeypatch, capsys):
    monkeypatch.setattr(init, "gpus_here", lambda: CARDS)
    folder.mkdir()
    (folder / "rigs.toml").write_text("mine")
    (folder / "conftest.py").symlink_to("elsewhere")
    assert main(["init", str(folder)]) == 0
    assert (folder / "rigs.toml").read_text() == "mine"
    assert not (folder / "elsewhere").exists()
    out = capsys.readouterr().out
    assert (out.count("kept "), "[rigs.here]" in out, "--rig=local" in out) == (2, True, False)


def test_a_folder_that_cannot_be_written_is_named(folder, capsys):
    folder.write_text("a file")
    assert main(["init", str(folder)]) == 2
    assert "project: cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "workers"), [(1, ["GPU-0"]), (3, ["GPU-1", "GPU-2"])])
def test_it_proposes_a_split_over_the_cards(folder, monkeypatch, llama_bin, count, workers):
    monkeypatch.setattr(init, "gpus_here", lambda: CARDS[:count])
    beside = build(folder.parent / "llama.cpp" / "build" / "bin", llama_bin, "llama-server", "ggml-rpc-server")
    rig = proposed(folder)
    assert (rig.server.gpu, [card for worker in rig.workers for card in worker.gpu]) == (("GPU-0",), workers)
    assert rig.variants["candidate"].bin == str(beside)


def test_a_build_without_rpc_gets_every_card_and_no_worker(folder, monkeypatch, llama_bin):
    monkeypatch.setattr(init, "gpus_here", lambda: CARDS[:2])
    build(folder / "build-cuda" / "bin", llama_bin, "llama-server")
    rig = proposed(folder)
    assert (rig.server.gpu, rig.workers, rig.variants["candidate"].bin) == (("GPU-0", "GPU-1"), (), "build-cuda/bin")


def test_cards_without_a_build_leave_the_folder_to_a_variable(folder, monkeypatch):
    monkeypatch.setattr(init, "gpus_here", lambda: CARDS[:2])
    assert proposed(folder).variants["candidate"].bin.startswith("${LLAMA_BIN")


def test_a_new_users_path(project, llama_bin, monkeypatch):
    monkeypatch.setattr(init, "gpus_here", list)
    monkeypatch.setenv("MODEL", "builtin:tiny")
    build(project.folder / "build" / "bin", llama_bin, "llama-server", "ggml-rpc-server")
    proposed(project.folder)
    project.write("cmd.sh", "CUDA_VISIBLE_DEVICES= build/bin/llama-server -m $MODEL -c 512")
    with (project.folder / "rigs.toml").open("a") as file:
        assert project.start_cli("import", "cmd.sh", "--name=mine", stdout=file, stderr=None).wait() == 0
    assert main(["check", "--rig=here,mine", f"--config={project.folder / 'rigs.toml'}"]) == 0


def test_a_builds_path_among_the_options_does_not_rename_the_tests(tmp_path, llama_bin):
    assert main(["init", str(tmp_path)]) == 0
    argv = [sys.executable, "-m", "pytest", "rigtests/test_gate_b.py", "--co", "-q", "--rig-baseline", llama_bin]
    listed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    assert listed.startswith("rigtests/test_gate_b.py::")


def ignored_by_git(folder, path):
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return subprocess.run(["git", "check-ignore", "-q", path], cwd=folder).returncode == 0


@pytest.mark.parametrize("own", [None, b"*.log"])
def test_git_ignores_the_runs_and_a_users_gitignore_is_not_touched(tmp_path, own):
    if own:
        (tmp_path / ".gitignore").write_bytes(own)
    assert main(["init", str(tmp_path)]) == 0
    assert ignored_by_git(tmp_path, "rig-runs/20250101-local/run.json")
    assert not ignored_by_git(tmp_path, "rigs.toml")
    if own:
        assert (tmp_path / ".gitignore").read_bytes() == own


@pytest.mark.parametrize("files_that_fit", [1, 5])
def test_after_a_full_disk_a_second_run_gives_whole_files(folder, monkeypatch, capsys, files_that_fit):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    synced = []

    def fsync_on_a_small_disk(descriptor):
        synced.append(descriptor)
        if len(synced) > files_that_fit:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_on_a_small_disk)
        assert main(["init", str(folder)]) == 2
    assert "cannot be written: No space left" in capsys.readouterr().err
    assert len(contents(folder)) == files_that_fit

    assert main(["init", str(folder)]) == 0
    assert main(["init", str(folder.with_name("undisturbed"))]) == 0
    assert contents(folder) == contents(folder.with_name("undisturbed"))


def test_on_a_real_full_disk_no_file_is_left_half_written(small_disk):
    disk = small_disk("8k")
    assert main(["init", str(disk), "--examples"]) == 2
    assert [path.name for path in disk.iterdir()] == ["conftest.py"]
