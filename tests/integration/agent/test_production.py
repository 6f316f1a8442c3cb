"""Production is a real llama-server, stopped and started by scripts."""

import json
import os
import signal
import subprocess

import pytest
from faults import FAKES, ON_A_CARD
from services import taken_port
from support import ending, eventually

from pytest_rig import Cause
from pytest_rig.agent import production as production_steps
from pytest_rig.agent.system import deadlocked_servers

QUICK = 'timeouts = { restore = "3 s", drain = "3 s" }\n'


def test_one_that_was_down_stays_down(bench, production):
    production.kill()
    b = bench(production.table())
    b.serve()
    b.session.release()
    assert (production.steps, production.is_up(), b.session.lease.problems) == ([], False, [])
    assert "was down before" in b.session.lease.notes[0]


@pytest.mark.parametrize(
    "flaw", ['model = "none.gguf"', 'args = "--no-such-flag"', "server.gpu = 7", "server.test_port = {}"]
)
def test_nothing_is_stopped_for_a_run_that_could_be_refused(bench, production, flaw):
    with taken_port() as port:
        b = bench(f"{flaw.format(port)}\n{production.table()}")
        assert ending(b.serve).verdict == "error"
    b.session.release()
    assert production.steps == []


def test_a_stop_that_does_not_work_boots_nothing(bench, production):
    production.script("stop", "echo no such pod; exit 3")
    b = bench(QUICK + production.table())
    finding = ending(b.serve)
    assert "still up after `stop` (exit 3)" in finding.message
    assert finding.lines == ("no such pod",)
    b.session.release()
    assert (production.steps, len(production.pids), b.session.boots) == (["stop"], 1, [])


def restart_with(production, prefix):
    """Starts production again, with words before the server's command."""
    production.kill()
    command = (production.folder / "start").read_text().split("\n", 2)[2]
    production.script("start", f"{prefix} {command}")
    production.start()


@pytest.fixture
def deadlocking(production):
    """A production that a first SIGTERM leaves answering `/health` and nothing else."""
    library = production.folder / "deadlock.so"
    subprocess.run(["cc", "-shared", "-fPIC", FAKES / "deadlock.c", "-o", library, "-ldl"], check=True)
    restart_with(production, f"LD_PRELOAD={library}")
    return production


def test_a_stop_that_deadlocks_the_server_is_run_again(bench, deadlocking):
    deadlocking.script("stop", "kill $(tail -n 1 pids)")
    b = bench(deadlocking.table())
    b.serve()
    b.session.release()
    assert (deadlocking.steps, deadlocking.is_up(), b.session.lease.problems) == (["stop", "stop", "start"], True, [])


def test_a_stop_that_waits_for_the_server_that_it_deadlocked_ends_in_a_restart(bench, deadlocking):
    (old,) = deadlocking.pids
    deadlocking.script("stop", f"kill {old}; while [ -e /proc/{old}/exe ]; do sleep 0.1; done")
    b = bench('timeouts = { restore = "8 s", drain = "3 s" }\n' + deadlocking.table())
    assert "`stop` has not returned" in ending(b.serve).message
    b.session.release()
    assert (deadlocking.steps, deadlocking.is_up(), b.session.lease.problems) == (["stop", "stop", "start"], True, [])
    assert old not in deadlocking.pids


def test_a_server_that_stays_deadlocked_is_not_called_healthy_nor_signalled(bench, deadlocking):
    (pid,) = deadlocking.pids
    deadlocking.script("stop", f"mkdir only-once && kill {pid}")
    b = bench(QUICK + deadlocking.table())
    assert "still up after `stop`" in ending(b.serve).message
    b.session.release()
    (problem,) = b.session.lease.problems
    assert (problem.cause, f"run `kill -9 {pid}`" in problem.message) == (Cause.RESTORE_FAILED, True)
    assert (deadlocking.pids, b.session.lease.production["is_up"]) == ([pid], False)
    assert b.session.lease.has_interrupted_production


def test_a_deadlock_that_passes_is_not_taken_for_a_stop(production, monkeypatch):
    spec = {"health": f"{production.url}/health", "drain": 0.2}
    readings = [[1]]
    monkeypatch.setattr(production_steps, "deadlocked_servers", lambda _: readings and readings.pop())
    monkeypatch.setattr(production_steps, "spec_of", lambda _: spec)
    monkeypatch.setattr(production_steps, "_force_stop", lambda *_: None)
    assert not production_steps._finish_stop(None, 0.2)


def test_a_server_that_was_started_with_the_signal_blocked_is_not_deadlocked(production):
    restart_with(production, "env --block-signal=TERM")
    os.kill(production.pids[0], signal.SIGTERM)
    assert (deadlocked_servers(production.port), production.is_up()) == ([], True)


def test_one_that_comes_back_without_its_gpu_memory_is_not_restored(bench, production, cards):
    cards.set(free_mib=1000)
    freed = json.dumps(json.loads(open(os.environ["FAKE_NVML"]).read())).replace("1000", "15000", 1)  # noqa: SIM115
    (production.folder / "freed").write_text(freed)
    production.script("stop", 'kill -9 $(tail -n 1 pids); sleep 0.2; cp freed new; mv new "$FAKE_NVML"')
    b = bench(ON_A_CARD + "timeouts.drain = '3 s'\n" + production.table())
    b.session.take()
    b.session.release()
    (problem,) = b.session.lease.problems
    assert problem.cause is Cause.RESTORE_FAILED
    assert "holds 0 MiB of gpu0, not 13.67 GiB" in problem.message


def test_without_stop_it_keeps_running_and_is_checked_afterwards(bench, production):
    b = bench(production.table(stop=False))
    b.serve()
    assert production.is_up()
    production.kill()
    b.session.release()
    assert [problem.cause for problem in b.session.lease.problems] == [Cause.PRODUCTION_UNHEALTHY]
    assert production.steps == []


def test_one_that_was_paused_and_so_never_answers_is_started(bench, production):
    production.script("stop", "kill -STOP $(tail -n 1 pids)")
    production.script("start", "kill -CONT $(tail -n 1 pids)")
    b = bench(production.table())
    b.session.take()
    b.session.release()
    assert (production.steps, production.is_up(), b.session.lease.problems) == (["stop", "start"], True, [])


@pytest.mark.parametrize("boots_again", [False, True])
def test_one_that_dies_after_it_was_restored_in_mid_run_is_reported(bench, production, boots_again):
    b = bench(production.table())
    b.session.take()
    b.session.lease.restore()
    production.kill()
    eventually(lambda: not production.is_up())
    found = [ending(b.serve)] if boots_again else []
    b.session.release()
    assert [finding.cause for finding in (*found, *b.session.lease.problems)] == [Cause.PRODUCTION_UNHEALTHY]
    assert (b.session.lease.production["was_up"], b.session.lease.production["is_up"]) == (True, False)
