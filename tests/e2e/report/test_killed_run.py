"""The reports of a real run that is killed."""

import signal

import pytest
from sample_runs import allure_results, attached
from support import eventually

from pytest_rig import cli


@pytest.fixture
def no_allure(monkeypatch):
    monkeypatch.setattr("pytest_rig.cli.report.find_allure", lambda: None)


@pytest.mark.usefixtures("no_allure")
def test_a_killed_run_gets_its_reports_with_what_its_last_test_left(project):
    project.rig()
    project.tests("""
        import allure

        def test_steps(llama_server):
            allure.attach("my own words", "mine")
            with allure.step("goes well"):
                pass
            with allure.step("goes badly"):
                assert not "this"

        def test_killed(llama_server):
            multiturn(llama_server)
            Path("now").touch()
            time.sleep(300)
    """)
    process = project.start()
    eventually((project.folder / "now").exists, 120)
    process.send_signal(signal.SIGKILL)
    folder = project.finish(process).folder

    assert cli.main(["report", str(folder)]) == 0
    assert (folder / "summary.md").read_text().startswith("## ❌ pytest-rig verdict: interrupted")
    first, killed = allure_results(folder)
    steps = {step["name"]: step["status"] for step in first["steps"]}
    assert (steps["goes well"], steps["goes badly"]) == ("passed", "failed")
    assert attached(folder, first, "mine") == "my own words"
    assert killed["status"] == "broken"
    assert "launch_slot" in attached(folder, killed, "server log")
    assert len(attached(folder, killed, "turns").splitlines()) == 1 + 2 * 3
    drawn = {path.name for path in (folder / "charts").iterdir()}
    assert drawn >= {"t-memory.png", "002-test_killed-conversations.png", "002-test_killed-speed-against-depth.png"}
