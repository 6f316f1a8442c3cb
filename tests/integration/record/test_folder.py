"""git sees no run, and goes on seeing the user's own files."""

import subprocess

import pytest

from pytest_rig.record.folder import new_folder


def seen_by_git_after_a_run(project, chosen):
    subprocess.run(["git", "init", "-q", project], check=True)
    with new_folder(project, chosen, ["t"]) as folder:
        (folder / "run.json").write_text("{}")
    listing = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=project, text=True)
    return listing.splitlines()


@pytest.mark.parametrize("out", [None, "out", "new/and/deep"])
def test_a_folder_that_we_make_is_ignored(tmp_path, out):
    assert seen_by_git_after_a_run(tmp_path, out and tmp_path / out) == []


def test_the_runs_of_an_earlier_release_become_ignored(tmp_path):
    (tmp_path / "rig-runs").mkdir()
    (tmp_path / "rig-runs/history.sqlite").touch()
    assert seen_by_git_after_a_run(tmp_path, None) == []


def test_the_user_s_folder_and_gitignore_are_left_as_they_are(tmp_path):
    (tmp_path / "rig-runs").mkdir()
    (tmp_path / "rig-runs/.gitignore").write_text("2*/\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    assert seen_by_git_after_a_run(tmp_path, None) == ["mine/notes.txt", "rig-runs/.gitignore"]
    assert "mine/notes.txt" in seen_by_git_after_a_run(tmp_path, tmp_path / "mine")
