"""The GitHub workflows: actionlint, what they promise, and the nightly one's own scripts run for real."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from needs import tool
from support import REPOSITORY, Outcome, eventually

from pytest_rig.config.units import parse_duration
from pytest_rig.record.model import RunRecord

WORKFLOWS = REPOSITORY / ".github/workflows"
NIGHTLY = yaml.safe_load((WORKFLOWS / "rig-nightly.yml").read_text())
JOB = NIGHTLY["jobs"]["rig"]
STEPS = {step.get("id") or step["uses"].partition("@")[0]: step for step in JOB["steps"]}


def actionlint(*paths):
    return subprocess.run([tool("actionlint"), f"-shellcheck={tool('shellcheck')}", *paths], capture_output=True)


def test_the_workflows_pass_actionlint_and_a_broken_one_does_not(tmp_path):
    linted = actionlint(*WORKFLOWS.iterdir())
    assert linted.returncode == 0, linted.stdout.decode()
    (tmp_path / "broken.yml").write_text(
        (WORKFLOWS / "rig-nightly.yml").read_text().replace("inputs.gates", "inputs.x")
    )
    assert b'"x" is not defined' in actionlint(tmp_path / "broken.yml").stdout


def test_no_pull_request_starts_the_nightly_and_no_input_becomes_code():
    assert set(NIGHTLY[True]) == {"schedule", "workflow_dispatch"}  # YAML reads `on` as true
    assert NIGHTLY["permissions"] == {"contents": "read"}
    assert not [step for step in JOB["steps"] if "${{" in step.get("run", "")]


def test_the_nightly_asks_for_no_default_label():
    """A runner without those takes none of the self-hosted jobs that a fork inherits."""
    assert JOB["runs-on"] == "rig-${{ matrix.rig }}"


def test_the_sampled_cases_all_run_on_a_schedule():
    workflow = yaml.safe_load((WORKFLOWS / "all-cases.yml").read_text())
    assert "schedule" in workflow[True]
    assert workflow["jobs"]["test"]["steps"][-1]["run"].endswith("ALL_CASES=1 make test")


def test_the_windows_workflow_names_files_that_exist():
    named = re.findall(r"\b(?:tests|pytest_rig)/[\w/]+\.py", (WORKFLOWS / "windows.yml").read_text())
    assert named
    assert [path for path in named if not (REPOSITORY / path).is_file()] == []


def test_the_time_limits_nest():
    deadline = parse_duration(re.search(r"--rig-deadline=(\w+)", STEPS["gates"]["run"])[1])
    assert deadline < STEPS["gates"]["timeout-minutes"] * 60
    assert sum(step["timeout-minutes"] for step in JOB["steps"]) < JOB["timeout-minutes"]


class Context(SimpleNamespace):
    def __getattr__(self, name):
        return ""


def evaluate(expression, **contexts):
    """The few operators of GitHub's expressions that the workflow uses mean the same in Python."""
    functions = {"format": str.format, "toJSON": json.dumps, "fromJSON": json.loads, "always": lambda: True}
    code = expression.removeprefix("${{").removesuffix("}}").replace("||", "or").replace("&&", "and")
    return eval(code, functions | {name: Context(**values) for name, values in contexts.items()})


@pytest.mark.parametrize(
    ("event", "inputs", "variables", "rigs"),
    [
        ("schedule", {}, {"RIGS": '["a", "b"]'}, ["a", "b"]),
        ("schedule", {}, {}, []),
        ("workflow_dispatch", {"rig": 'c","d'}, {"RIGS": '["a", "b"]'}, ['c","d']),
        ("workflow_dispatch", {"rig": "c"}, {}, ["c"]),
    ],
)
def test_each_rig_gets_a_job_of_its_own(event, inputs, variables, rigs):
    contexts = {"github": {"event_name": event}, "inputs": inputs, "vars": variables}
    matrix = evaluate(JOB["strategy"]["matrix"]["rig"], **contexts) if evaluate(JOB["if"], **contexts) else []
    assert matrix == rigs
    assert JOB["concurrency"] == {"group": "rig-${{ matrix.rig }}", "cancel-in-progress": False}
    assert JOB["strategy"]["fail-fast"] is False


class Runner:
    """Runs the job's scripts as GitHub's runner would. What it would install is there already."""

    def __init__(self, project, **inputs):
        self.folder, self.outcomes = project.folder, {}
        self.files = {name: project.write(f"../{name}", "") for name in ("ENV", "PATH", "STEP_SUMMARY")}
        github = {"server_url": str(project.folder.parent), "repository": "project", "sha": "feature"}
        contexts = {"github": github, "inputs": inputs, "vars": {}, "matrix": {"rig": "t"}}
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        self.env |= {name: evaluate(value, **contexts) for name, value in JOB["env"].items()}
        self.env |= {f"GITHUB_{name}": str(path) for name, path in self.files.items()}
        self.env |= {"GITHUB_REPOSITORY": "me/llama.cpp", "GITHUB_RUN_ID": "7", "GITHUB_RUN_ATTEMPT": "1"}
        self.env |= {"RIG_HOME": str(project.folder.parent / "a store"), "RIG_BUILD": "--cmake=-DA=1 --cmake=-DB=2"}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        self.finish("folders", self.start("folders"))
        self.outcomes["install"] = "success"
        self.store, self.run = Path(self.env["STORE"]), Path(self.env["RUN"])

    def start(self, name):
        return subprocess.Popen(["bash", "-eo", "pipefail", "-c", STEPS[name]["run"]], cwd=self.folder, env=self.env)

    def finish(self, name, process):
        self.outcomes[name] = "failure" if process.wait(240) else "success"
        self.env |= dict(line.split("=", 1) for line in self.files["ENV"].read_text().splitlines())

    def go_on(self, last=None, pretend=()):
        for name, step in list(STEPS.items())[list(STEPS).index("sides") :]:
            steps = {name: Context(outcome=outcome) for name, outcome in self.outcomes.items()}
            if name in self.outcomes:
                continue
            if not (evaluate(step["if"], steps=steps) if "if" in step else "failure" not in self.outcomes.values()):
                self.outcomes[name] = "skipped"
            elif "run" in step and name not in pretend:
                self.finish(name, self.start(name))
            else:
                self.outcomes[name] = "success"
            if name == last:
                break

    def steps_that(self, outcome):
        return [name for name in self.outcomes if self.outcomes[name] == outcome]

    @property
    def summary(self):
        return self.files["STEP_SUMMARY"].read_text()


@pytest.fixture
def fork(project, llama_bin, monkeypatch, sandbox):
    """A repository with the branches master and feature, whose "build" puts scripts in front of the real programs."""
    (sandbox / "cache").mkdir()
    (sandbox / "cache/models").symlink_to(llama_bin.parent / "models")
    monkeypatch.setenv("PYTEST_RIG_CACHE", str(sandbox / "cache"))
    project.rig()
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.21)
        project(fork NONE)
        foreach(program llama-server ggml-rpc-server)
            configure_file(script bin/${program} @ONLY)
            add_custom_target(${program})
        endforeach()
        """,
    )
    git = ["git", "-C", project.folder, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    for branch in ("master", "feature"):
        script = f'#!/bin/sh\necho built from {branch} with @A@@B@\nexec {llama_bin}/@program@ "$@"\n'
        project.write("script", script).chmod(0o755)
        for words in (["checkout", "-qB", branch], ["add", "-A"], ["commit", "-qm", branch]):
            subprocess.run([*git, *words], check=True)
    return project


def test_a_night_builds_both_sides_runs_the_gates_reports_and_prunes(fork):
    fork.tests("""
        @pytest.mark.gate_perf
        @pytest.mark.parametrize(("variant", "branch"), [("baseline", "master"), ("candidate", "feature")])
        def test_r(rig, judge, variant, branch):
            with rig.launch(variant) as server:
                assert f"built from {branch} with 12" in server.log
                judge(composition(server))

        @pytest.mark.gate_quality
        def test_not_asked_for(rig):
            assert False
    """)
    runner = Runner(fork, gates="gate_perf")
    for number in range(14):
        old = runner.store / f"runs/old{number}"
        (old / "logs").mkdir(parents=True)
        (old / "logs/collected.json").touch()
        (old / "run.json").write_text(RunRecord(verdict="pass", started=number).model_dump_json())
    runner.go_on()
    assert runner.steps_that("failure") == runner.steps_that("skipped") == []
    record = Outcome(0, "", runner.run).record
    assert (record["verdict"], record["strict"], len(record["tests"])) == ("pass", True, 2)
    assert runner.summary == (runner.run / "summary.md").read_text()
    assert [old.name for old in runner.store.glob("runs/*") if not (old / "logs").exists()] == ["old0"]
    if shutil.which("allure", path=runner.env["PATH"]):
        assert (runner.run / "allure-report/index.html").exists()
        assert (runner.store / "allure-history.jsonl").read_text().count("\n") == 1


def test_a_cancelled_night_still_recovers_reports_and_uploads(fork):
    fork.tests("@pytest.mark.gate_b\ndef test_b(llama_server): Path('up').touch(); time.sleep(200)")
    fork.tests("@pytest.mark.gate_t\ndef test_t(rig): pass", "test_later.py")
    runner = Runner(fork, gates="gate_b,gate_t")
    runner.go_on(last="build")
    gates = runner.start("gates")
    try:
        eventually((fork.folder / "up").exists, 90)
    finally:
        gates.send_signal(signal.SIGTERM)
        runner.finish("gates", gates)
    runner.go_on(pretend=["report"])  # building the page takes seconds
    assert (runner.steps_that("failure"), runner.steps_that("skipped")) == (["gates"], [])
    assert "interrupted" in runner.summary


def test_a_ref_that_does_not_build_fails_the_job_and_stays_text(fork):
    runner = Runner(fork, baseline="$(touch${IFS}ran)")
    runner.go_on()
    assert runner.steps_that("failure") == ["build"]
    assert runner.steps_that("skipped") == ["gates", "report", "actions/upload-artifact"]
    assert runner.summary.startswith("No gate ran")
    assert not (fork.folder / "ran").exists()


@pytest.mark.parametrize("candidate", ["master", "v1", "its short hash"])
def test_a_commit_is_not_compared_with_itself(fork, candidate):
    git = ["git", "-C", fork.folder, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    subprocess.run([*git, "tag", "-m", "one", "v1", "master"], check=True)
    if candidate == "its short hash":
        candidate = subprocess.check_output([*git, "rev-parse", "--short", "master"], text=True).strip()
    runner = Runner(fork, candidate=candidate)
    runner.go_on(last="gates")
    assert (runner.steps_that("failure"), runner.steps_that("skipped")) == (["sides"], ["build", "gates"])
    assert "the same commit" in runner.summary


def test_nothing_is_compiled_below_the_floor(fork, capfd):
    fork.rig('host_floor = "1000 TiB"')
    runner = Runner(fork)
    runner.go_on(last="build")
    assert runner.steps_that("failure") == ["build"]
    assert "under its floor" in capfd.readouterr().err
    assert not (runner.store / "baseline").exists()


def test_the_install_step_asks_for_its_source(fork, capfd):
    assert Runner(fork).start("install").wait() != 0
    assert "PYTEST_RIG_SOURCE: set this repository variable" in capfd.readouterr().err
