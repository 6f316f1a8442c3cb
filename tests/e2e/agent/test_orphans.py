"""However a run ends, no process of ours is left and production is back."""

import os
import signal

import pytest
from services import running
from support import eventually, processes_of, wrapper_bin

DECODES = """
def test_decodes(rig, llama_server):
    Path("agent.new").write_text(str(rig.session.hosts.links[None].facts["pid"]))
    Path("agent.new").rename("agent")
    for _ in range(200):
        llama_server.complete("Go", 1000, ignore_eos=True)

def test_next(llama_server): pass
"""
# Neither execs, and the worker's leaves both its session and its parent.
STUBBORN = {"server": 'trap "" TERM; "$REAL" "$@"; sleep 60', "worker": '(setsid "$REAL" "$@" &); sleep 60'}


def guardian_of(agent, folder):
    return next(pid for pid, argv in processes_of(folder).items() if "rig_agent" in argv and pid != agent)


ENDINGS = {
    "Ctrl-C": lambda run, agent, folder: os.killpg(run.pid, signal.SIGINT),
    "SIGTERM": lambda run, agent, folder: run.terminate(),
    "SIGKILL": lambda run, agent, folder: run.kill(),
    "SIGKILL of the group": lambda run, agent, folder: os.killpg(run.pid, signal.SIGKILL),
    "SIGKILL of the agent": lambda run, agent, folder: os.kill(agent, signal.SIGKILL),
    "SIGTERM of the agent": lambda run, agent, folder: os.kill(agent, signal.SIGTERM),
    "a frozen agent": lambda run, agent, folder: os.kill(agent, signal.SIGSTOP),
    "SIGKILL of agent and guardian": lambda run, agent, folder: [
        os.kill(pid, signal.SIGKILL) for pid in (guardian_of(agent, folder), agent)
    ],
}


def start_decoding(project, production, llama_bin, *args):
    folder = wrapper_bin(project.folder / "bin", llama_bin, **STUBBORN)
    timeouts = 'timeouts = { link = "6 s", stop = "0.2 s" }'
    project.rig(f"variants.candidate.bin = '{folder}'\n{timeouts}\n{production.table()}")
    project.tests(DECODES)
    process = project.start(*args)
    eventually((project.folder / "agent").exists)
    assert not production.is_up()
    return process, int((project.folder / "agent").read_text())


def assert_left_as_found(project, production, sandbox):
    eventually(lambda: not processes_of(sandbox))
    assert production.is_up()
    assert production.steps == ["stop", "start"]
    assert not list((sandbox / "state").glob("*.journal"))
    assert not list((sandbox / "tmp").iterdir())


@pytest.mark.parametrize("how", ENDINGS)
def test_every_ending(project, production, sandbox, llama_bin, how):
    with running("sleep", "120") as bystander:
        process, agent = start_decoding(project, production, llama_bin)
        ENDINGS[how](process, agent, sandbox)
        run = project.finish(process)
        assert_left_as_found(project, production, sandbox)
        assert bystander.poll() is None
    assert run.code != 0
    if "agent" in how:
        assert run.ending("test_decodes")[:2] == ("error", "host-lost")
        assert run.verdicts == {"test_decodes": "error", "test_next": "blocked"}
    else:
        assert run.record["verdict"] == "interrupted"
        assert run.verdicts == {"test_decodes": "interrupted", "test_next": "not-run"}


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout(project, production, sandbox, llama_bin, method):
    options = ["-p", "timeout", "--timeout=4", f"--timeout-method={method}", "-o", "timeout_func_only=true"]
    run = project.finish(start_decoding(project, production, llama_bin, *options)[0])
    assert_left_as_found(project, production, sandbox)
    if method == "signal":
        assert run.ending("test_decodes")[:2] == ("fail", "stalled")
        assert (run.verdicts["test_next"], run.record["rigs"]["t"]["boots"]) == ("pass", 2)
    else:
        assert run.record["verdict"] == "interrupted"


def test_when_heartbeats_stop_the_agent_gives_the_rig_back(project, production, sandbox, llama_bin):
    process, _ = start_decoding(project, production, llama_bin)
    os.kill(process.pid, signal.SIGSTOP)
    assert_left_as_found(project, production, sandbox)
    os.kill(process.pid, signal.SIGCONT)
    assert project.finish(process).ending("test_decodes")[:2] == ("error", "host-lost")
