"""The types and calls that users' own code relies on."""

import json
import re
import subprocess
import sys
import typing

import pytest
from support import REPOSITORY

import pytest_rig
from pytest_rig import Cause, RequestFailed, Result, RigFault, at_least
from pytest_rig.checks.speed.comparison import WorkloadChanges
from pytest_rig.config.checks import Workload
from pytest_rig.config.layers import Overrides
from pytest_rig.plan.launch import LaunchOptions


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
