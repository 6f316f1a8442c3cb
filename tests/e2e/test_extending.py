"""What users build on: the hooks, `open_rig`, and the types."""

import signal
import subprocess
import sys

import pytest
from support import eventually, is_alive, processes_of

import pytest_rig
from pytest_rig import InputError, RigFault, at_least, open_rig, prefill, read_record

HOOKS = """
import os

def note(*words):
    with open("calls", "a") as file: print(*words, file=file)
    assert words[0] != os.environ.get("BROKEN"), "planted"

def pytest_rig_before_boot(launch): note("before", launch.variant)
def pytest_rig_booted(server): note("booted", server.slots)
def pytest_rig_stopped(launch): note("stopped", launch.variant)
def pytest_rig_test_judged(test):
    note("judged", test.verdict)
    test.verdict = "pass"
def pytest_rig_run_finished(record, folder): note("finished", record.verdict, (folder / "summary.md").exists())
"""


@pytest.mark.parametrize("options", [[], ["-p", "xdist", "-n", "1"]], ids=["alone", "xdist"])
def test_hooks_follow_a_run(project, options):
    project.rig()
    project.write("conftest.py", HOOKS)
    project.tests(
        """
        def test_one(llama_server): pass
        def test_reused(llama_server): assert False
        @pytest.mark.launch(variant="baseline", args="--no-such-flag")
        def test_no_boot(llama_server): pass
        """
    )
    assert project.run(*options).verdicts["test_reused"] == "fail"
    calls = (project.folder / "calls").read_text().splitlines()
    judged = [call for call in calls if call.startswith("judged")]
    assert judged == ["judged pass", "judged fail", "judged error"]
    assert [call for call in calls if call not in judged] == [
        *("before candidate", "booted 2", "stopped candidate", "before baseline", "stopped baseline"),
        "finished error True",
    ]


@pytest.mark.parametrize("broken", ["before", "booted", "stopped", "judged", "finished"])
@pytest.mark.sampled(2)
def test_a_hook_that_raises_fails_the_run_and_harms_nothing(project, production, broken):
    project.rig(production.table())
    project.write("conftest.py", HOOKS)
    project.tests("def test_one(llama_server): pass")
    project.env["BROKEN"] = broken
    run = project.run()
    assert (run.code, "planted" in run.output, "INTERNALERROR" in run.output) == (1, True, False)
    assert (production.steps, run.record["rigs"]["t"]["production"]["is_up"]) == (["stop", "start"], True)


def test_a_script_drives_a_rig_and_gives_it_back(project, production):
    with open_rig("t", project.rig(production.table())) as rig:
        assert not production.is_up()
        with rig.launch(args="-c 1024") as server:
            rig.judge(prefill(server), reuse=at_least(0.5))
        pid = rig.serve(rig.plan()).pid
        with pytest.raises(RigFault, match="rig-busy"), open_rig("t", project.folder / "rigs.toml"):
            pass
    assert (is_alive(pid), production.is_up()) == (False, True)


def test_a_death_that_a_script_did_not_see_is_raised_when_it_leaves(project, monkeypatch):
    project.rig()
    monkeypatch.chdir(project.folder)
    with pytest.raises(RigFault, match="worker-died"), open_rig("t") as rig:
        subprocess.run(["kill", "-9", str(rig.serve(rig.plan()).workers[0].pid)], check=True)
    with pytest.raises(InputError, match="there is no rig 'nope'"), open_rig("nope"):
        pass


def test_a_script_that_is_killed_leaves_the_rig_as_it_was(project, production, sandbox):
    project.rig(production.table())
    script = "import os, pytest_rig\nwith pytest_rig.open_rig('t') as rig, rig.launch(): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], cwd=project.folder).returncode == -signal.SIGKILL
    eventually(lambda: not processes_of(sandbox))
    assert (production.steps, production.is_up()) == (["stop", "start"], True)


def test_read_record_takes_a_folder_or_its_file(project):
    project.rig()
    project.tests("def test_one(rig): pass")
    folder = project.run().folder
    assert read_record(str(folder)) == read_record(folder / "run.json")
    assert read_record(folder).tests[0].verdict is pytest_rig.Verdict.PASS
