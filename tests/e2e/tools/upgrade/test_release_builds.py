"""Releases as pytest's builds, and the search for the first bad one."""

import json
import platform

import pytest
from fakes.github import GitHub
from support import wrapper_bin

from pytest_rig.config.load import load_config
from pytest_rig.plan.launch import with_variables
from pytest_rig.tools.upgrade.bisecting import bisect_releases
from pytest_rig.tools.upgrade.targets import resolve_target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the archives are named for x64")


@pytest.fixture
def github(project, sandbox, llama_bin, monkeypatch):
    """Production runs b10. The fault, one slot in place of two, came with b17."""
    monkeypatch.setattr("pytest_rig.tools.upgrade.download.cache_dir", lambda: sandbox / "cache")
    good = wrapper_bin(sandbox / "llama-b10", llama_bin)
    bad = wrapper_bin(sandbox / "bad", llama_bin, server='exec "$REAL" "$@" -np 1')
    (project.folder / "current").symlink_to(good)
    with GitHub(sandbox / "github") as server:
        for number in (10, 11, 14, 15, 17, 18, 22):
            server.publish(
                f"b{number}", bad if number >= 17 else good, ["ubuntu-arm64" if number == 15 else "ubuntu-x64"]
            )
        upgrade = f'releases = "{server.releases}", link = "current", platform = "ubuntu-x64"'
        project.rig(f'workers = []\nargs = "-np 2 -c 1024 -t 1"\nunset = "-ts"\nupgrade = {{ {upgrade} }}')
        project.tests("""
            @pytest.mark.gate_r
            def test_slots(llama_server):
                assert llama_server.slots == 2

            @pytest.mark.gate_release
            def test_other(llama_server):
                assert llama_server.call("/health")
        """)
        yield server


def test_xdist_workers_run_the_release_that_the_controller_fetched(project, github):
    github.publish_version("v1.0.0", "b14")
    outcome = project.run("-p", "xdist", "-n", "1", "-k", "slots", "--rig-candidate=release:latest")
    assert outcome.verdicts == {"test_slots": "pass"}
    (boot,) = outcome.record["rigs"]["t"]["launches"]
    assert boot["commands"][0]["argv"][0].startswith(f"{project.folder}/pytest-rig-builds/b14-ubuntu-x64-")
    assert sum(seen.path.endswith("/releases/latest") for seen in github.requests) == 1


def test_a_tag_that_is_no_release_is_a_plain_error(project, github):
    outcome = project.cli("check", "--rig=t", "--candidate=b12")
    assert outcome.code != 0
    assert "has no release b12" in outcome.output
    assert "Traceback" not in outcome.output


def test_the_first_bad_release_is_found_with_only_the_failed_test(project, github, monkeypatch):
    options = ["--rig-gate=gate_release", "--rig-baseline=current"]
    failed = project.run(*options, "--rig-candidate=b22")
    assert failed.record["rigs"]["t"]["release"] == "do-not-deploy"

    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    rig = with_variables(load_config(project.folder / "rigs.toml").rig("t"))
    found = bisect_releases(rig, failed.folder, resolve_target(rig, "b22"), ["-p", "rig", "--rig=t", *options])

    assert (found.first_bad, found.last_good, found.tries) == ("b17", "b14", 2)
    assert failed.record["rigs"]["t"]["first_bad"] == "b17"
    assert "b17" in (failed.folder / "bug-report.md").read_text()
    for record in failed.folder.glob("bisect/*/run.json"):
        assert all("test_slots" in test["id"] for test in json.loads(record.read_text())["tests"])
    kept = sorted(path.name.partition("-")[0] for path in project.folder.glob("pytest-rig-builds/b*"))
    assert kept == ["b14", "b22"]
