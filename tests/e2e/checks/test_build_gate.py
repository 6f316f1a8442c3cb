"""gate_b, run as a user would."""

import json

from support import wrapper_bin

from pytest_rig import (
    provision,
)


def test_each_launch_boots_once_in_a_gate_and_a_wrong_build_is_the_first_cause(project):
    project.shipped_tests()
    wrapper_bin(project.folder / "bin", provision.builtin_bin())  # which hides from preflight that the builds are one
    project.rig('variants.control.args = "--rope-freq-base 1000"\nsizes.lengths = [33]\nvariants.candidate.bin = "bin"')
    project.env["PYTEST_ADDOPTS"] = "-p rig"
    planned = json.loads(project.cli("plan", "--rig=t", "--json", "-m", "gate_b").output)["boots"]
    run = project.run("-m", "gate_b")
    booted = [boot["variant"] for boot in run.record["rigs"]["t"]["launches"]]
    assert booted == [boot["variant"] for boot in planned] == ["baseline", "control", "candidate"]
    assert [test["cause"] for test in run.record["tests"]][:2] == ["parity-broken", "wrong-build"]
    assert "first cause: wrong-build" in run.output
