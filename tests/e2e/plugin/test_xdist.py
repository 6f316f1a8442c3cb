"""Rigs under pytest-xdist: side by side, one owner each, one record, and nothing left after a crash or Ctrl-C."""

import http.server
import json
import os
import signal
import threading
from xml.etree import ElementTree

import pytest
from support import eventually, processes_of

XDIST = ("-p", "xdist")
RIGS = "".join(f'\n[rigs.{name}]\nextends = "t"' for name in "abc")
CONFTEST = """
    import os, pytest

    @pytest.fixture(autouse=True)
    def note_who_runs_it(request):
        with open("ran", "a") as file:
            print(request.node.name, os.environ.get("PYTEST_XDIST_WORKER", "main"), file=file)
"""


@pytest.fixture
def project(project):
    project.write("conftest.py", CONFTEST)
    project.rig(RIGS)
    return project


def ran(project):
    """(test, process), in the order in which they began."""
    return [tuple(line.split()) for line in (project.folder / "ran").read_text().splitlines()]


def verdicts(run, rig):
    return [test["verdict"] for test in run.record["tests"] if test["rig"] == rig]


@pytest.fixture
def production(project, sandbox):
    """Healthy while the file `serving` is there. Its `start` waits for the file `may-start`."""

    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if (project.folder / "serving").exists() else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    (project.folder / "serving").touch()
    start = "touch starting; until [ -e may-start ]; do sleep 0.05; done; . ./may-start; touch serving"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Health) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        health = f"http://127.0.0.1:{server.server_port}/health"
        table = f'[rigs.a.production]\nhealth = "{health}"\nstop = "rm serving"\nstart = "{start}"'
        project.rig(f"{RIGS}\n{table}")
        yield
        try:
            project.close()
            project.write("may-start", "")
            eventually(lambda: not processes_of(sandbox))  # an agent stays until it has seen production healthy
        finally:
            server.shutdown()


def test_rigs_run_side_by_side_each_in_gate_order_on_one_worker(project):
    project.tests("""
        @pytest.mark.gate_r
        def test_r(llama_server, judge):
            judge(composition(llama_server))

        @pytest.mark.gate_t
        def test_t(rig):
            assert rig.name != "b"

        @pytest.mark.gate_b
        def test_b(rig):
            Path(f"{rig.name}.here").touch()
            for _ in range(1200):
                if len(list(Path().glob("*.here"))) == 3:
                    return
                time.sleep(0.05)
            pytest.fail("the rigs do not run at the same time")
    """)
    run = project.run(*XDIST, "-n", "auto", rig="a,b,c")
    assert run.code == 1
    assert [verdicts(run, rig) for rig in "abc"] == [["pass"] * 3, ["pass", "fail", "blocked"], ["pass"] * 3]
    by_worker = [[test for test, worker in ran(project) if worker == f"gw{n}"] for n in range(3)]
    assert sorted(tests[:2] for tests in by_worker) == [[f"test_b[rig={r}]", f"test_t[rig={r}]"] for r in "abc"]
    assert [rig["boots"] for rig in run.record["rigs"].values()] == [1, 0, 1]

    assert not (project.folder / "rig-runs").exists()
    assert [len(list(project.folder.rglob(name))) for name in ("run.json", "summary.md", "junit.xml")] == [1, 1, 1]
    assert len(list(run.folder.glob("allure-results/*-result.json"))) == 9
    assert {path.name for path in (run.folder / "logs").iterdir()} <= set("abc")


def test_four_workers_on_one_rig_give_the_record_of_none(project):
    project.tests("""
        @pytest.mark.parametrize("n", range(3))
        def test_same(llama_server, n):
            assert llama_server.complete("Hello", 4).generated == 4

        @pytest.mark.launch(args="-c 4096")
        def test_other(llama_server):
            assert llama_server.context == 4096

        def test_no_rig():
            pass
    """)
    runs = [project.run(*XDIST, "-n", workers) for workers in "04"]
    for run in runs:
        assert (run.code, run.record["rigs"]["t"]["boots"], verdicts(run, "t")) == (0, 2, ["pass"] * 4)
        assert "5 passed" in run.output
    assert len({str([(test["id"], test["boots"]) for test in run.record["tests"]]) for run in runs}) == 1


def test_without_workers_rigs_run_in_turn(project):
    project.tests("def test_one(rig): pass\ndef test_two(rig): pass")
    assert project.run(*XDIST, rig="b,a").code == 0
    assert ran(project) == [(f"test_{name}[rig={rig}]", "main") for rig in "ba" for name in ("one", "two")]


CRASH = """
    def test_before(llama_server):
        pass

    def test_crash(llama_server, rig):
        if rig.name == os.environ["VICTIM"]:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_after(llama_server):
        pass
"""


def test_a_crashed_worker_is_an_error_that_blocks_its_rig_alone(project, production, sandbox):
    project.tests(CRASH)
    project.write("may-start", "sleep 1")
    project.env["VICTIM"] = "a"
    run = project.run(*XDIST, "-n", "2", rig="a,b")
    assert (project.folder / "serving").exists()
    assert not [command for command in processes_of(sandbox).values() if "-server" in command]
    assert (run.code, run.record["verdict"]) == (1, "error")
    assert (verdicts(run, "a"), verdicts(run, "b")) == (["pass", "error", "blocked"], ["pass"] * 3)
    assert [test for test, _ in ran(project) if "rig=a" in test] == ["test_before[rig=a]", "test_crash[rig=a]"]

    (error,) = ElementTree.parse(run.folder / "junit.xml").iter("error")
    assert "crashed" in error.get("message")
    results = [json.loads(path.read_text()) for path in run.folder.glob("allure-results/*-result.json")]
    assert sorted(result["status"] for result in results) == ["broken", *["passed"] * 4, "skipped"]
    assert "crashed" in (run.folder / "summary.md").read_text()


def test_a_crash_neither_hides_an_earlier_rigs_failed_restore_nor_costs_a_later_rig(project, production):
    project.tests(CRASH)
    project.write("may-start", "exit 3")
    project.env["VICTIM"] = "b"
    run = project.run(*XDIST, "-n", "1", rig="a,b,c")
    assert run.ending("giving_back[rig=a]")[:2] == ("error", "restore-failed")
    assert (verdicts(run, "b"), verdicts(run, "c")) == (["pass", "error", "blocked"], ["pass"] * 3)


SLOW = """
    def test_slow(llama_server, rig):
        Path(f"{rig.name}.here").touch()
        time.sleep(200)

    def test_never(rig):
        pass
"""


def start_slow_rigs(project, rigs="a", on_sigint="default_int_handler"):
    project.tests(SLOW)
    conftest = f"""
        import signal, xdist.workermanage
        signal.signal(signal.SIGINT, signal.{on_sigint})
        xdist.workermanage.NodeManager.EXIT_TIMEOUT = 0.2  # so that its ten seconds of patience run out in this test
    """
    project.write("conftest.py", conftest)
    process = project.start(*XDIST, "-n", "auto", rig=",".join(rigs))
    eventually(lambda: len(list(project.folder.glob("*.here"))) == len(rigs), 90)
    return process


@pytest.mark.parametrize(
    ("send", "number", "rigs", "on_sigint"),
    [(os.killpg, signal.SIGINT, "ab", "default_int_handler"), (os.kill, signal.SIGTERM, "a", "SIG_IGN")],
    ids=["ctrl-c", "a background job is told to end"],
)
def test_an_interrupted_run_waits_for_the_restore_and_records_it(project, production, send, number, rigs, on_sigint):
    process = start_slow_rigs(project, rigs, on_sigint)
    send(process.pid, number)
    eventually((project.folder / "starting").exists)
    project.write("may-start", "sleep 1")
    run = project.finish(process)
    assert (run.code, run.record["verdict"]) == (2, "interrupted")
    assert all(verdicts(run, rig) == ["interrupted", "not-run"] for rig in rigs)
    assert run.record["rigs"]["a"]["production"]["is_up"]
    assert run.test("test_slow[rig=a]")["boots"] == [1]
    assert "crashed" not in run.output


def test_a_second_interrupt_leaves_the_restore_to_the_agents(project, production):
    process = start_slow_rigs(project)
    os.killpg(process.pid, signal.SIGINT)
    eventually((project.folder / "starting").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert project.finish(process).record["verdict"] == "interrupted"
    project.write("may-start", "")
    eventually((project.folder / "serving").exists)


def test_a_killed_controller_leaves_nothing(project, production):
    project.write("may-start", "")
    process = start_slow_rigs(project)
    process.kill()
    assert project.finish(process, timeout=60).record["verdict"] == "interrupted"
    eventually((project.folder / "serving").exists)


def test_pytest_exit_in_one_worker_ends_the_run(project):
    project.tests("def test_it(rig): pytest.exit('enough', returncode=0) if rig.name == 'a' else time.sleep(200)")
    run = project.run(*XDIST, "-n", "2", rig="a,b")
    assert (run.code, run.record["verdict"]) == (2, "interrupted")
    assert "enough" in run.output
    assert "INTERNALERROR" not in run.output


def test_a_mistake_found_by_the_workers_is_a_usage_error(project):
    project.tests("@pytest.mark.launch(colour='red')\ndef test_it(llama_server): pass")
    run = project.run(*XDIST, "-n", "1")
    assert run.code == 4
    assert "colour" in run.output
    assert not run.folder.exists()


def test_workers_on_other_machines_are_refused(project):
    project.tests("def test_it(rig): pass")
    run = project.run(*XDIST, "--dist=load", "--tx=socket=127.0.0.1:1")
    assert run.code == 4
    assert "workers on this machine" in run.output
