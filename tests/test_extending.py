"""What users build on: the hooks, `open_rig`, and the types."""

import json
import re
import signal
import subprocess
import sys
import typing

import pytest
from support import REPOSITORY, eventually, is_alive, processes_of

import pytest_rig
from pytest_rig import Cause, InputError, RequestFailed, Result, RigFault, at_least, open_rig, prefill, read_record
from pytest_rig.checks.speed.comparison import WorkloadChanges
from pytest_rig.config.checks import Workload
from pytest_rig.config.layers import Overrides
from pytest_rig.plan.launch import LaunchOptions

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


def test_a_failed_request_carries_its_status_and_body(bench):
    server = bench('args = "-c 512"').serve()
    with pytest.raises(RequestFailed) as absent:
        server.call("/absent")
    assert (absent.value.status, json.loads(absent.value.body)["error"]["code"]) == (404, 404)
    with pytest.raises(RequestFailed) as long:
        server.complete([300] * 600)
    assert (long.value.status, long.value.finding.cause, "exceed" in long.value.body) == (
        400,
        Cause.CONTEXT_OVERFLOW,
        True,
    )


def test_judge_shows_its_right_form_and_changes_nothing(bench):
    judge, result = bench().judge, Result("mine")
    with pytest.raises(TypeError, match=re.escape("judge(result, x=at_least(3))")):
        judge(x=3)
    result.measure("x", 1)
    before = repr(vars(result))
    with pytest.raises(RigFault):
        judge(result, x=at_least(2))
    assert repr(vars(result)) == before


def test_read_record_takes_a_folder_or_its_file(project):
    project.rig()
    project.tests("def test_one(rig): pass")
    folder = project.run().folder
    assert read_record(str(folder)) == read_record(folder / "run.json")
    assert read_record(folder).tests[0].verdict is pytest_rig.Verdict.PASS


def test_the_typed_keywords_are_the_tables_keys():
    assert set(typing.get_type_hints(LaunchOptions)) == {*Overrides.model_fields, "switches"} - {"inherited"}
    assert set(typing.get_type_hints(WorkloadChanges)) == set(Workload.model_fields) - {"metrics"}


def test_a_users_file_passes_mypy_and_a_misspelling_fails_it(tmp_path):
    source = (REPOSITORY / "tests/typed_user.py").read_text()
    assert [name for name in pytest_rig.__all__ if len(re.findall(rf"\b{name}\b", source)) < 2] == []
    mistakes = {
        "imports": "from pytest_rig import nonsense",
        "keyword": "def test(server: Server) -> None: multiturn(server, turn=2)",
        "launch": "def test(rig: Rig) -> None: rig.launch(arg='-c 1')",
        "bar": "def test(judge: Judge) -> None: judge(x=3)",
    }
    for name, line in {"right": "", **mistakes}.items():
        (tmp_path / f"{name}.py").write_text(f"{source}\n{line}\n")
    argv = [sys.executable, "-m", "mypy", "--strict", *map(str, tmp_path.glob("*.py"))]
    said = subprocess.run(argv, cwd=REPOSITORY, capture_output=True, text=True).stdout
    assert sorted(re.findall(r"(\w+)\.py:\d+: error", said)) == sorted(mistakes), said
