"""However a run ends: nothing of ours is left, the rig is free, production is back, and the record is readable."""

import os
import signal
import subprocess
import sys

import pytest
from services import running
from support import ending, eventually, processes_of

from pytest_rig import Cause
from pytest_rig.agent import locks, recovery
from pytest_rig.agent.journal import Journal
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.system import Child
from pytest_rig.hosts import link


def guardian_of(agent, folder):
    return next(pid for pid, argv in processes_of(folder).items() if "rig_agent" in argv and pid != agent)


def test_an_agent_that_freezes_before_it_has_a_guardian(bench, sandbox, monkeypatch):
    monkeypatch.setattr(link, "BOOTSTRAP", f"import os;os.kill(os.getpid(),{signal.SIGSTOP:d});{link.BOOTSTRAP}")
    monkeypatch.setattr(link, "_START_TIMEOUT", 1)
    assert ending(bench('timeouts.link = "1 s"').serve).cause is Cause.HOST_LOST
    eventually(lambda: not processes_of(sandbox), 5)


@pytest.mark.parametrize("step", ["locks.Locks.release", "wire.Outbox.close"])
def test_an_agent_that_freezes_after_its_clean_up(bench, sandbox, monkeypatch, step):
    freeze = f"import os,rig_agent.main;rig_agent.{step}=lambda _:os.kill(os.getpid(),{signal.SIGSTOP:d})"
    prepare = f'sys.meta_path.insert(0,_Bundle(b["modules"]));{freeze};start(**b)'
    monkeypatch.setattr(link, "BOOTSTRAP", link.BOOTSTRAP.replace("start(**b)", prepare))
    rig = bench('timeouts.link = "3 s"')
    rig.serve()
    rig.session.release()
    eventually(lambda: not processes_of(sandbox), 15)
    eventually(lambda: locks.status("rig-t")["state"] == "free", 5)


def test_a_frozen_guardian_is_not_left_behind(bench, sandbox):
    rig = bench()
    rig.serve()
    os.kill(guardian_of(rig.session.hosts.links[None].facts["pid"], sandbox), signal.SIGSTOP)
    rig.session.release()
    eventually(lambda: not processes_of(sandbox), 15)


def test_a_relieved_guardian_leaves_the_journal_to_the_next_holder_of_the_locks(sandbox):
    script = """if True:  # found by the word rig_agent
        import os
        from pytest_rig.agent import journal, recovery
        ours = journal.Journal.create()
        guardian = recovery.guard(ours, 5)
        guardian.relieve()
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    eventually(lambda: not processes_of(sandbox), 10)
    assert len(list(Journal.tokens())) == 1


def test_a_process_that_a_dying_agent_had_not_yet_written_down(sandbox, monkeypatch):
    """As between fork and exec, it has no mark in its environment."""
    journal, started, popen = Journal.create(), [], subprocess.Popen

    def start_and_die(argv, env, **options):
        started.append(popen(argv, **options))
        raise SystemExit

    with running("sleep", "60") as bystander:
        monkeypatch.setattr(subprocess, "Popen", start_and_die)
        with pytest.raises(SystemExit):
            Child("worker", ["sleep", "60"], {}, "/", journal.token, journal.note, None)
        recovery.finish(journal.reread())
        assert (started[0].wait(5), bystander.poll()) == (-signal.SIGKILL, None)


def test_the_guardian_cleans_up_after_an_agent_that_goes_just_as_it_is_signalled(sandbox):
    script = """if True:
        import os
        from pytest_rig.agent import journal, recovery, threads
        from pytest_rig.agent.linux import procfs
        procfs.is_running = lambda pid, start: threads.wait_until(lambda: not os.path.exists(f"/proc/{pid}"), 5)
        ours = journal.Journal.create()
        recovery.guard(ours, 5)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    eventually(lambda: not list(Journal.tokens()), 10)


def test_a_reused_pid_is_never_taken_for_ours():
    with running("sleep", "60") as other:
        start = procfs.start_time(other.pid)
        assert procfs.is_running(other.pid, start)
        assert not procfs.is_running(other.pid, start - 1)
    leader = os.getsid(0)
    assert procfs.family({leader: procfs.start_time(leader) + 1}, "NO_SUCH=mark") == []
