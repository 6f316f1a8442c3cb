"""Things enter the cache whole or not at all, and are made once."""

import subprocess
import sys

import pytest

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.cache import once

MAKER = """
import sys
from pathlib import Path
from pytest_rig.provision.cache import once

def make(partial):
    partial.write_text(sys.argv[2])
    print("making", flush=True)
    sys.stdin.read()

once(Path(sys.argv[1]), make)
"""


def maker(path, content):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", MAKER, path, content], text=True, **pipes)


def test_a_second_run_waits_and_takes_the_first_ones_result(tmp_path):
    path = tmp_path / "thing"
    with maker(path, "first") as first:
        assert first.stdout.readline() == "making\n"
        with maker(path, "second") as second:
            waited = second.stderr.readline()
            first.stdin.close()
            made, _ = second.communicate()
    assert "Waiting for another run" in waited
    assert (made, second.returncode, path.read_text()) == ("", 0, "first")


def test_a_killed_run_leaves_nothing_that_looks_finished(tmp_path):
    path = tmp_path / "thing"
    with maker(path, "half") as killed:
        killed.stdout.readline()
        killed.kill()
    assert not path.exists()
    assert once(path, lambda partial: partial.mkdir()).is_dir()


def test_an_unusable_cache_folder_is_an_input_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot make .*thing"):
        once(tmp_path / "file/thing", lambda partial: partial.touch())
