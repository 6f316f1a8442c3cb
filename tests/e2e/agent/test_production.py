"""Whole runs beside a real llama-server that scripts stop and start."""

import http.server
import os
import signal
import threading
from pathlib import Path

import pytest
from faults import ON_A_CARD
from support import eventually, is_alive, processes_of

from pytest_rig import at_least, sanity
from pytest_rig.agent.health import port_of
from pytest_rig.agent.linux import procfs

QUICK = 'timeouts = { restore = "3 s", drain = "3 s" }\n'


def test_it_is_stopped_for_the_run_and_restored_once_detached_from_the_runner(project, production):
    project.rig(production.table())
    project.env["RUNNER_TRACKING_ID"] = "github_123"
    project.env["GH_TOKEN"] = "for-releases"
    project.tests(
        f"""
        from pytest_rig.llama.client import Client
        def test_a(llama_server): assert not Client("{production.url}").is_healthy()
        def test_b(llama_server): assert False
        """
    )
    process = project.start()
    run = project.finish(process)
    assert run.verdicts == {"test_a": "pass", "test_b": "fail"}
    assert (production.steps, production.is_up()) == (["stop", "start"], True)
    facts = run.record["rigs"]["t"]["production"]
    assert (facts["was_up"], facts["is_up"]) == (True, True)
    assert all(facts[step]["host"] > 0 for step in ("before", "drained", "after"))
    (pid,) = production.pids
    assert not {"RUNNER_TRACKING_ID", "GH_TOKEN"} & procfs.environment(pid).keys()
    assert procfs.stat(pid).session != os.getsid(0)


def test_a_failed_restore_fails_the_run_loudly_and_can_be_finished_later(project, production):
    working = (production.folder / "start").read_text()
    production.script("start", "echo out of cheese; exit 1")
    project.rig(QUICK + production.table())
    project.tests("def test_it(llama_server): pass")
    run = project.run()
    assert (run.code, run.record["verdict"], run.verdicts["test_it"]) == (1, "error", "pass")
    assert run.ending("giving_back")[:2] == ("error", "restore-failed")
    assert "PRODUCTION IS DOWN" in run.output
    assert "out of cheese" in run.test("giving_back")["message"]
    assert production.steps == ["stop", "start"]
    assert "unfinished" in project.cli("status", "--rig=t").output
    assert project.cli("recover", "--rig=t").code == 1

    (production.folder / "start").write_text(working)
    recovered = project.cli("recover")
    assert (recovered.code, production.is_up()) == (0, True)
    assert "restored production" in recovered.output


def test_a_restore_that_cannot_succeed_can_be_forgotten(bench, project, production):
    production.script("start", "exit 1")
    b = bench(QUICK + production.table())
    b.session.take()
    b.session.release()
    project.rig(production.table())
    assert "forgot the restore" in project.cli("recover", "--rig=t", "--forget").output
    assert "nothing to recover" in project.cli("recover", "--rig=t").output
    assert not production.is_up()


@pytest.mark.parametrize("rebooted", [False, True])
def test_when_all_was_killed_the_next_run_finishes_the_job(bench, project, production, sandbox, rebooted):
    project.rig(production.table())
    project.tests("def test_it(llama_server):\n    Path('up').touch()\n    time.sleep(60)")
    process = project.start()
    eventually((project.folder / "up").exists)
    victims = [process.pid, *(pid for pid, argv in processes_of(sandbox).items() if rebooted or "rig_agent" in argv)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in victims:
            os.kill(pid, number)
    project.finish(process)
    (journal,) = (sandbox / "state").glob("*.journal")
    if rebooted:
        journal.write_text(journal.read_text().replace(procfs.boot_id(), "an earlier boot"))
    eventually(lambda: len(processes_of(sandbox)) == (0 if rebooted else 3))

    b = bench(production.table())
    b.session.take()
    assert "restored production after the run of" in b.session.lease.notes[0]
    b.session.release()
    assert (production.steps, production.is_up()) == (["stop", "start", "stop", "start"], True)


def test_a_stop_still_under_way_when_the_agent_dies_is_waited_for(project, production, sandbox):
    production.script("stop", "sleep 1; kill -9 $(tail -n 1 pids)")
    project.rig(production.table())
    project.tests("def test_it(llama_server): pass")
    process = project.start()
    eventually(lambda: production.steps)
    agent = min(processes_of(sandbox), key=lambda pid: (procfs.stat(pid).parent != process.pid, pid))
    os.kill(agent, signal.SIGKILL)
    process.kill()
    eventually(lambda: not processes_of(sandbox))
    assert (production.steps, production.is_up()) == (["stop", "start"], True)


def test_promotion_restores_it_and_runs_the_sanity_check(bench, project, production):
    b = bench(production.table() + "bars = { probe_prefill_rate = { reference = 1e9, below = '20%' } }")
    b.serve()
    with b.rig.production() as server:
        run = sanity(server)
    assert run["reuse"] > 0.99
    with pytest.raises(Exception, match=r"slower.*probe_prefill_rate"):
        b.judge(run, reuse=at_least(0.99))
    b.session.release()
    assert production.steps == ["stop", "start"]

    alone = project.cli("sanity", production.url, "--reference=1e9")
    assert (alone.code, "slower" in alone.output, "reuse" in alone.output) == (1, True, True)


def test_a_start_that_a_dead_agent_began_is_not_run_again(project, production, sandbox):
    launch = (production.folder / "start").read_text().split("\n", 2)[2]
    production.script("start", f"(sleep 7\n{launch}) &")
    project.rig(production.table())
    project.tests("def test_it(rig): Path('agent').write_text(str(rig.session.hosts.links[None].facts['pid']))")
    process = project.start()
    eventually(lambda: "start" in production.steps)
    os.kill(int((project.folder / "agent").read_text()), signal.SIGKILL)
    run = project.finish(process)
    assert (production.steps, production.is_up()) == (["stop", "start"], True)
    assert run.record["rigs"]["t"]["production"]["is_up"], "the run waits for the guardian, and knows how it ended"


def test_a_test_that_boots_by_hand_is_refused_before_the_stop_too(project, production):
    project.rig(f'model = "none.gguf"\n{production.table()}')
    project.tests("def test_one(rig): rig.serve(rig.plan())")
    assert (project.run().ending("test_one")[:2], production.steps) == (("error", "bad-model"), [])


def test_its_memory_is_not_held_against_our_ceilings(project, production, cards):
    cards.set(free_mib=15000)
    (production.folder / "freed").write_text(Path(os.environ["FAKE_NVML"]).read_text())
    cards.set(free_mib=1000)
    production.script("stop", 'kill -9 $(tail -n 1 pids); sleep 1.2; cp freed new; mv new "$FAKE_NVML"')
    project.rig(ON_A_CARD.replace(" }", ', ceiling = "2 GiB" }') + production.table() + "holds_memory = false")
    project.tests("def test_one(llama_server): pass")
    run = project.run()
    assert (run.code, run.test("test_one")["metrics"]["peak_used_mib[gpu0]"]["value"]) == (0, 1384)


def test_a_stop_that_outlasts_all_patience_does_not_strike_after_the_run(project, production):
    production.script("stop", "echo $$ > stopper; sleep 600; kill -9 $(tail -n 1 pids)")
    project.rig(f'timeouts = {{ drain = "1 s", restore = "3 s" }}\n{production.table()}')
    project.tests("def test_it(llama_server): pass")
    run = project.run()
    stopper = int((production.folder / "stopper").read_text())
    if is_left := is_alive(stopper):
        os.killpg(os.getpgid(stopper), signal.SIGKILL)
    assert (is_left, production.is_up(), run.record["rigs"]["t"]["production"]["is_up"]) == (False, True, True)
    assert run.record["rigs"]["t"]["downtime"] == 0


def test_a_slow_stop_is_seen_through_and_undone(project, production):
    production.script("stop", "sleep 5; kill -9 $(tail -n 1 pids)")
    project.rig(f'timeouts.drain = "1 s"\n{production.table()}')
    project.tests("def test_it(llama_server): pass")
    run = project.run()
    assert (run.code, production.steps, production.is_up()) == (1, ["stop", "start"], True)
    assert run.record["rigs"]["t"]["downtime"] > 0


def test_recover_takes_a_mended_start_and_says_so_and_a_hung_one_is_ended(project, production):
    table = production.table()
    project.rig(QUICK + table.replace(f"sh {production.folder}/start", "echo $$ > hung; exec sleep 600"))
    project.tests("def test_it(rig): pass")
    assert project.run().ending("giving_back")[1] == "restore-failed"
    hung = int((project.folder / "hung").read_text())
    if is_left := is_alive(hung):
        os.kill(hung, signal.SIGKILL)
    project.rig(table)
    recovered = project.cli("recover", "--rig=t")
    assert (is_left, recovered.code, production.is_up()) == (False, 0, True)
    assert "as rigs.toml now has them" in recovered.output


@pytest.mark.parametrize("options", [[], ["-p", "xdist", "-n", "1"]], ids=["alone", "xdist"])
def test_a_run_killed_in_its_first_test_has_the_stop_on_record(project, production, sandbox, options):
    project.rig(production.table())
    project.tests("def test_it(rig): os.killpg(0, signal.SIGKILL)")
    run = project.run(*options)
    assert run.record["rigs"]["t"]["production"].get("was_up")
    assert "!!!" in project.cli("report", run.folder).output


def test_one_production_has_one_lock_however_it_is_spelt(project, production):
    other = production.table().replace("127.0.0.1", "localhost").replace("rigs.t.", "rigs.u.")
    project.rig(f'{production.table()}\n[rigs.u]\nextends = "base"\n{other}')
    project.tests(
        """
        def test_it(rig):
            Path(rig.name).touch()
            while rig.name == "t" and not Path("go on").exists(): time.sleep(0.05)
        """
    )
    first = project.start()
    eventually((project.folder / "t").exists)
    second = project.run(rig="u")
    project.write("go on", "")
    assert (second.ending("test_it")[1], project.finish(first).code) == ("rig-busy", 0)


def test_a_health_url_is_asked_on_its_schemes_port_and_with_its_credentials(project):
    asked = []

    class Guarded(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Authorization"])
            self.send_response(200 if asked[-1] else 401)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.rig(f'production.health = "http://me:p%40ss@127.0.0.1:{server.server_port}/health"')
        project.tests("def test_it(rig): pass")
        run = project.run()
        server.shutdown()
    assert (run.record["rigs"]["t"]["production"]["was_up"], asked[:1]) == (True, ["Basic bWU6cEBzcw=="])
    assert [port_of(f"{scheme}://box/health") for scheme in ("http", "https")] == [80, 443]
