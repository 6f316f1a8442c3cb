"""Nothing that we did not write is changed or removed, no result is lost, and no secret is written down."""

import os
import sqlite3

import pytest
from support import eventually

THEIRS = ["allure-results/mine-result.json", "logs/app.log", "charts/sales.png", "notes.txt"]


@pytest.fixture
def passing(project):
    project.rig()
    project.tests("def test_it(llama_server): pass")
    return project


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="replace")


def test_their_files_in_the_run_folder_outlive_the_run_its_report_and_prune(passing):
    paths = [passing.write(f"out/reports/{name}", "mine") for name in THEIRS]
    assert passing.run("--rig-out=out/reports").code == 0
    assert passing.cli("report", "out/reports").code == 0
    assert passing.cli("prune", "out", "--keep=0").code == 0
    assert sorted(path for path in passing.folder.glob("out/reports/**/*") if path.is_file()) == sorted(paths)
    assert {path.read_text() for path in paths} == {"mine"}


@pytest.mark.parametrize("name", ["junit.xml", "summary.md", "run.json"])
def test_a_folder_in_which_a_run_would_replace_their_file_is_refused(passing, name):
    path = passing.write(f"reports/{name}", "mine")
    run = passing.run("--rig-out=reports")
    assert (run.code, name in run.output, path.read_text(), os.listdir(path.parent)) == (4, True, "mine", [name])


def test_two_runs_at_once_cannot_share_a_folder(project):
    project.rig('[rigs.u]\nextends = "base"')
    project.tests(
        """
        def test_it(rig):
            Path(rig.name).touch()
            while rig.name == "t" and not Path("go on").exists(): time.sleep(0.05)
            assert rig.name == "u"
        """
    )
    first = project.start()
    eventually((project.folder / "t").exists)
    second = project.run(f"--rig-out={first.out}", rig="u")
    project.write("go on", "")
    assert (project.finish(first).record["verdict"], second.code) == ("fail", 4)


def test_prune_removes_no_run_that_the_history_could_not_store(passing, small_disk):
    disk = small_disk("300m")
    passing.run(f"--rig-out={disk}/rig-runs/one")
    os.system(f"cat /dev/zero > {disk}/filler 2>/dev/null")
    pruned = passing.cli("prune", disk / "rig-runs", "--keep=0")
    assert (pruned.code != 0, (disk / "rig-runs/one/run.json").exists()) == (True, True)


@pytest.mark.parametrize("command", [["history"], ["history", "--rebuild"], ["prune", "--keep=0"]])
def test_a_newer_history_is_refused_and_left_alone(passing, command):
    passing.run("--rig-out=runs/one")
    database = sqlite3.connect(path := passing.folder / "runs/history.sqlite")
    database.execute("PRAGMA user_version = 99")
    database.close()
    before, done = path.read_bytes(), passing.cli(command[0], "runs", *command[1:])
    assert (done.code, "upgrade it" in done.output, path.read_bytes()) == (2, True, before)
    assert sorted(os.listdir(path.parent)) == ["history.sqlite", "one"]


@pytest.mark.parametrize("command", [["report", "huge"], ["compare", "huge", "huge"]])
def test_a_huge_file_is_refused_unread(project, command):
    os.truncate(project.write("huge", ""), 300 << 20)
    done = project.cli(*command)
    assert (done.code, "larger than 256 MiB" in done.output) == (2, True)


def test_what_productions_commands_print_is_masked(project, production):
    production.script("start", "set -x; HF_TOKEN=first-of-two true --password second-of-two; exit 1")
    project.rig(f'timeouts.restore = "3 s"\n{production.table()}')
    project.tests("def test_it(rig): pass")
    run = project.run()
    said = run.output + everything_in(run.folder) + project.cli("recover", "--rig=t").output
    assert ("HF_TOKEN=***" in said, "-of-two" in said) == (True, False)


def test_allure_pytests_own_results_are_masked(project):
    project.rig('args = "--api-key never-written-down"')
    project.tests(
        """
        import allure
        def test_it(llama_server):
            allure.attach("never-written" + "-down")
            print(key := "never-written" + "-down")
            assert not key
        """
    )
    project.run("-p", "allure_pytest", "--alluredir=theirs")
    said = everything_in(project.folder / "theirs")
    assert ("***" in said, "never-written-down" in said) == (True, False)


@pytest.mark.parametrize(
    "setting", ['GITHUB_PAT = "{}"', 'LLAMA_API_KEYS = "{}"', 'MIRROR = "https://{}@example.invalid"']
)
def test_further_forms_of_a_secret(passing, setting):
    passing.rig("env." + setting.format("never-written-down"))
    run = passing.run()
    said = run.output + everything_in(run.folder) + passing.cli("plan", "--rig=t").output
    assert (run.code, "never-written-down" in said) == (0, False)
