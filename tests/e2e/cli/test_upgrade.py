"""`upgrade` and `rollback` on a real server that starts from a link. The suite is small, and GitHub is on loopback."""

import json
import os
import subprocess

import pytest
from fakes.github import GitHub
from linked_production import LinkedProduction, other_build, write_quick_suite
from support import eventually, processes_of

from pytest_rig.agent.threads import wait_until


@pytest.fixture
def github(sandbox, project):
    with GitHub(sandbox / "github") as github:
        project.env |= {"PYTEST_RIG_RELEASES": github.releases, "PYTEST_ADDOPTS": "-p rig"}
        yield github


@pytest.fixture
def imported(sandbox, project, github):
    """Starts a production, and imports its unit file or its script as the rig `mine`."""
    made = []

    def make(file="unit", **options):
        production = LinkedProduction(sandbox / "production", **options)
        made.append(production)
        production.start()
        project.env |= production.env
        importing = project.start_cli("import", getattr(production, file), "--name=mine", stderr=subprocess.DEVNULL)
        project.write("rigs.toml", project.finish(importing).output)
        write_quick_suite(project)
        return production

    yield make
    wait_until(lambda: not processes_of(sandbox), 30)
    for production in made:
        production.kill()


def words(outcome):
    return " ".join(outcome.output.split())


def the_run(project):
    return max(project.folder.glob("rig-runs/2*"), key=os.path.getmtime)


def test_import_upgrade_and_rollback_with_a_client_asking_throughout(project, sandbox, github, imported):
    production = imported(below="build/bin")
    github.publish("b9001", other_build(sandbox / "new"))
    with production.polled() as answered:
        upgrade = project.cli("upgrade", "--rig=mine", "--switch", "--notify=cat > told; echo $PYTEST_RIG_RESULT > how")
        assert upgrade.code == 0
        new = eventually(production.answering_build)
        assert os.path.basename(new).startswith("b9001-")
        assert "production runs b9001, and answers" in words(upgrade)
        assert len(upgrade.output.rpartition("rig mine: DEPLOY")[2].splitlines()) < 24
        assert "pytest-rig rollback --rig=mine" in (project.folder / "told").read_text()
        assert (project.folder / "how").read_text() == "switched\n"
        assert "trusts b9001 since" in project.cli("status", "--rig=mine").output

        again = project.cli("upgrade", "--rig=mine", "--switch")
        assert (again.code, again.output) == (0, "mine is already on b9001; there is nothing to do\n")
        assert project.cli("rollback", "--rig=mine").code == 0
        eventually(lambda: len(answered) == 3)
    assert answered == [str(production.old), new, str(production.old)]
    assert production.steps == ["stop", "start"] * 3, "once for the test, the switch and the rollback"

    nightly = project.cli("upgrade", "--rig=mine", "--switch", "--skip-refused")
    assert (nightly.code, production.steps) == (0, ["stop", "start"] * 3)
    assert "b9001 is not tried again: rolled back" in nightly.output
    rows = json.loads(project.cli("history", "--upgrades", "--json").output)
    listed = [(row["old"], row["new"], row["verdict"], row["outcome"]) for row in rows]
    assert listed == [("old", "b9001", "deploy", "switched"), ("b9001", "old", None, "rolled back")]


def test_the_options_that_a_screen_advises_are_taken(project, sandbox, imported):
    imported()
    new = other_build(sandbox / "production/new")
    assert project.cli("upgrade", new, "--rig=mine", "--rig-deadline=0.01s").code == 1
    first = the_run(project)
    assert json.loads((first / "run.json").read_text())["rigs"]["mine"]["release"] == "not-shown"

    again = project.cli("upgrade", new, "--rig=mine", "--rig-deadline=1h", "--rig-soak=1min", f"--rig-resume={first}")
    assert again.code == 0
    command = json.loads((the_run(project) / "run.json").read_text())["command"]
    assert {"--rig-soak=60.000000s", f"--rig-resume={first}"} <= set(command)


def test_a_refused_build_is_switched_to_only_once_accepted_and_goes_back_if_it_does_not_start(
    project, sandbox, imported
):
    production = imported()
    new = other_build(sandbox / "production/new", "SLOWER", "FAILS_TO_START")
    with production.polled() as answered:
        assert project.cli("upgrade", new, "--rig=mine", "--switch").code == 1
        assert os.readlink(production.link) == "old"
        assert project.cli("accept", the_run(project)).code == 0

        failed = project.cli("upgrade", the_run(project), "--rig=mine", "--switch")
        assert failed.code == 1
        assert "`start` exited with 1" in words(failed)
        assert "no such luck" in words(failed)
        assert (os.readlink(production.link), production.answering_build()) == ("old", str(production.old))
    assert answered == [str(production.old)]

    (new / "FAILS_TO_START").unlink()
    library = next(path for path in new.glob("libggml-base.so.*") if not path.is_symlink())
    tested = library.read_bytes()
    library.write_bytes(tested + b"\0")
    steps = production.steps
    refused = project.cli("upgrade", the_run(project), "--rig=mine", "--switch")
    assert (refused.code, production.steps) == (1, steps)
    assert "has changed since new was tested" in words(refused)

    library.write_bytes(tested)
    assert project.cli("upgrade", the_run(project), "--rig=mine", "--switch").code == 0
    assert production.answering_build() == str(new)
    assert len(list(project.folder.glob("rig-runs/2*"))) == 1


def test_a_server_from_a_plain_script_is_never_signalled(project, sandbox, imported):
    production = imported("script")
    pid = (production.folder / "pid").read_text()
    new = other_build(sandbox / "production/new")
    told = project.cli("upgrade", new, "--rig=mine")
    assert (told.code, os.readlink(production.link)) == (0, "old")
    assert f"ln -sfn {new} {production.link}" in words(told)

    moved = project.cli("upgrade", the_run(project), "--rig=mine", "--switch")
    assert (moved.code, production.link.resolve()) == (0, new)
    assert "restart the server" in words(moved)
    assert (production.answering_build(), (production.folder / "pid").read_text()) == (str(production.old), pid)
    assert production.steps == []
    assert "restart it" in project.cli("upgrade", new, "--rig=mine").output


def test_a_killed_upgrade_takes_its_test_with_it_and_production_comes_back(project, sandbox, imported):
    production = imported()
    project.tests("@pytest.mark.gate_b\ndef test_endless(rig):\n    time.sleep(600)", "test_a.py")
    upgrade = project.start_cli("upgrade", other_build(sandbox / "production/new"), "--rig=mine", "--switch")
    eventually(lambda: production.steps == ["stop"], 60)
    upgrade.kill()
    assert eventually(production.answering_build, 60) == str(production.old)
