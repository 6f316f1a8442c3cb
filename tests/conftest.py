import collections
import contextlib
import json
import os
import signal
import subprocess

import pytest
from faults import FakeCards
from hypothesis import settings
from services import Production
from support import Bench, Project, eventually, processes_of

from pytest_rig import provision
from pytest_rig.cli import main, tune

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# A test that forgets to name its own releases then fails, and does not reach GitHub.
os.environ["PYTEST_RIG_RELEASES"] = "none-in-tests"


@pytest.fixture(scope="session")
def llama_bin():
    return provision.builtin_bin()


@pytest.fixture
def sandbox(tmp_path, monkeypatch, llama_bin):
    """Locks and journals of the test's own, and the proof that it left no process behind."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("PYTEST_RIG_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("PYTEST_RIG", raising=False)
    yield tmp_path
    try:
        eventually(lambda: not processes_of(tmp_path))
    except AssertionError:
        pytest.fail(f"left behind: {processes_of(tmp_path)}")


@pytest.fixture
def bench(sandbox):
    made = []

    def make(changes="", **options):
        made.append(Bench(sandbox, changes, **options))
        return made[-1]

    yield make
    for each in made:
        each.session.release()


@pytest.fixture
def project(sandbox):
    project = Project(sandbox / "project")
    yield project
    project.close()


@pytest.fixture
def cards(sandbox, monkeypatch):
    return FakeCards(sandbox, monkeypatch)


@pytest.fixture
def production(sandbox):
    service = Production(sandbox / "production")
    service.start()
    yield service
    eventually(lambda: not processes_of(sandbox))
    service.kill()


@pytest.fixture
def small_disk(sandbox):
    def mount(size):
        disk.mkdir()
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], capture_output=True
        ).returncode:
            pytest.skip("a small file system cannot be mounted here")
        return disk

    disk = sandbox / "disk"
    yield mount
    if os.path.ismount(disk):
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def tuned(project, capsys, monkeypatch):
    """Runs `pytest-rig tune` in this process, with no chart."""
    monkeypatch.chdir(project.folder)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(tune, "_within", contextlib.nullcontext)  # SIGALRM is pytest-timeout's
    monkeypatch.setattr(tune, "draw", lambda *_: None)

    def run(*options):
        code, said = main(["tune", "--rig=t", "--json", *options]), capsys.readouterr()
        return code, json.loads(said.out) if said.out else said.err

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(step)`, every step-th case runs; all of them with ALL_CASES=1."""
    seen, left_out = collections.Counter(), []
    for item in [] if os.environ.get("ALL_CASES") else items:
        if mark := item.get_closest_marker("sampled"):
            if seen[item.function] % mark.args[0]:
                left_out.append(item)
            seen[item.function] += 1
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)
