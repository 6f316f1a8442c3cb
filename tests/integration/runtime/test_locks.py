"""One run per GPU, or per rig where there is none."""

import os
import threading

import pytest
from faults import ON_A_CARD
from support import Bench, ending, eventually

from pytest_rig import Cause, Verdict
from pytest_rig.agent.journal import Journal


def test_a_busy_rig_says_who_holds_it_and_since_when(bench, project):
    bench().session.take()
    project.rig()
    project.tests("def test_one(llama_server): pass\ndef test_more(llama_server): pass")
    run = project.run()
    assert run.ending("test_one")[:2] == ("error", "rig-busy")
    assert run.verdicts["test_more"] == "blocked"
    assert run.record["rigs"]["t"]["boots"] == 0
    for text in (run.test("test_one")["message"], project.cli("status", "--rig=t").output):
        assert f"pid {os.getpid()}" in text
        assert "since 20" in text


def test_waiting_gets_the_rig_once_it_is_free(bench, project):
    holder, said = bench(), []
    holder.session.take()
    waiter = bench(wait=60, say=said.append)
    thread = threading.Thread(target=waiter.session.take)
    thread.start()
    eventually(lambda: said)
    assert "waiting for the rig" in said[0]
    holder.session.release()
    thread.join()
    assert waiter.session.broken is None
    waiter.session.release()
    project.rig()
    assert "t (rig-t): free" in project.cli("status", "--rig=t").output


def test_waiting_ends(bench):
    bench().session.take()
    finding = ending(bench(wait=0.3).session.take)
    assert (finding.cause, finding.verdict) == (Cause.RIG_BUSY, Verdict.ERROR)


def test_rigs_lock_by_gpu(bench, cards):
    bench(ON_A_CARD).session.take()
    bench("server.gpu = '3060'").session.take()
    assert "GPU-aaaa is held by" in ending(bench("server.gpu = '01:00.0'").session.take).message


def test_a_run_that_cannot_have_all_its_gpus_holds_none(bench, cards):
    bench("server.gpu = 1").session.take()
    assert ending(bench("server.gpu = [0, 1]").session.take).cause is Cause.RIG_BUSY
    bench("server.gpu = 0").session.take()


def test_lock_files_are_open_to_every_user(bench, sandbox):
    old = os.umask(0o077)
    try:
        bench().session.take()
    finally:
        os.umask(old)
    assert (sandbox / "state").stat().st_mode & 0o7777 == 0o1777
    assert (sandbox / "state" / "rig-t.lock").stat().st_mode & 0o777 == 0o666


@pytest.mark.parametrize("whose", ["another user's", "writable by others"])
def test_a_journal_that_is_not_safely_ours_means_busy(sandbox, whose):
    journal = Journal.create()
    journal.close(finished=False)
    path = sandbox / "state" / f"{journal.token}.journal"
    if whose == "writable by others":
        path.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(path, 12345, 12345)
    else:
        pytest.skip("only root can make another user's file")
    (sandbox / "state" / "rig-t.lock").write_text(f'{{"token": "{journal.token}", "user": "ci"}}')
    session = Bench(sandbox).session
    finding = ending(session.take)
    session.release()
    assert finding.cause is Cause.RIG_BUSY
    assert "the run of ci" in finding.message
    assert "pytest-rig recover" in finding.message
    assert path.exists()
