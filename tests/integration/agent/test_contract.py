"""What an agent promises, whatever its host's system. Only the agent is imported, so this file runs on Windows too."""

import contextlib
import itertools
import json
import os
import queue
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
BUNDLE = runpy.run_path(str(TESTS.parent / "pytest_rig/hosts/bundle.py"))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
"""Under Wine, Python does not start with a plain file for a standard stream."""
HOST = {"name": "host", "gpu": None, "unified": False, "unified_gpus": []}


@dataclass
class System:
    is_windows: bool
    python: str
    under: list
    env: dict
    seen: object = str

    def program(self, *words):
        return [self.python, "-S", self.seen(TESTS / "fakes/program.py"), *map(str, words)]

    def command(self, *words, background=False):
        if self.is_windows:
            return 'start "" /b ' * background + subprocess.list2cmdline(self.program(*words))
        return shlex.join(self.program(*words)) + " &" * background


@pytest.fixture(scope="module", params=["native"] if os.name == "nt" else ["native", "wine"])
def system(request, tmp_path_factory):
    if request.param == "native":
        if os.name == "nt":  # a CI runner's own job lets nothing leave, and sshd's does
            runpy.run_path(str(TESTS / "fakes/windows_login.py"))["join_a_job"](0x800)
        yield System(os.name == "nt", sys.executable, [], {})
        return
    import needs
    import wine

    needs.require(wine.lack())
    env = wine.new_prefix(tmp_path_factory.mktemp("wine"))
    # Windows stays up for as long as this reads its input.
    keep = ["wine", wine.PYTHON, "-S", "-c", "print(flush=True); input()"]
    with subprocess.Popen(keep, env=os.environ | env, **PIPES) as keeper:
        keeper.stdout.readline()
        yield System(True, wine.PYTHON, ["wine"], env, wine.seen)


class Refused(Exception):
    pass


class Agent:
    def __init__(self, system, state, patience):
        self.system, self.events, self._replies, self._ids = system, [], queue.SimpleQueue(), itertools.count()
        argv = [*system.under, *BUNDLE["python_argv"](system.python, BUNDLE["BOOTSTRAP"])]
        env = os.environ | system.env | {"PYTEST_RIG_STATE_DIR": system.seen(state)}
        self.process = subprocess.Popen(argv, env=env, **PIPES)
        self._send(BUNDLE["bundle"]({"link": patience, "sensor": 30}, with_nvml=False))
        for task in (self._read, self._beat):
            threading.Thread(target=task, daemon=True).start()
        self.facts = self.hello()

    def _send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def _beat(self):
        with contextlib.suppress(OSError, ValueError):
            while True:
                self._send(b"\n")
                time.sleep(0.5)

    def _read(self):
        for line in self.process.stdout:
            message = json.loads(line) if line.startswith(b"{") else {"event": "noise", "text": line}
            (self._replies.put if "id" in message else self.events.append)(message)
        self._replies.put({"cause": "host-lost", "message": self.events[-20:]})

    def __getattr__(self, op):
        def call(*args):
            self._send(json.dumps({"id": next(self._ids), "op": op, "args": args, "keywords": {}}).encode() + b"\n")
            if "cause" in (reply := self._replies.get(timeout=120)):
                raise Refused(f"{reply['cause']}: {reply['message']}")
            return reply["result"]

        return call

    def run(self, *words, **env):
        return self.spawn("p", self.system.program(*words), self.facts["env"] | env, None)

    def listening(self, what="listen"):
        self.run(what, port := self.free_port("127.0.0.1", 0))
        eventually(lambda: "listening" in self.log or any(each["event"] == "exit" for each in self.events))
        assert "listening" in self.log, self.events
        return port

    def event(self, name):
        return eventually(lambda: next((each for each in self.events if each["event"] == name), None))

    @property
    def log(self):
        return "".join(each["text"] for each in self.events if each["event"] == "log")

    def take(self, run="ours"):
        return self.lock(["card"], {"run": run, "rig": "t", "pid": 1, "machine": "desk"})

    def hang_up(self):
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self.process.wait(120)


def eventually(condition):
    end = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < end, "still not so after a minute"
        time.sleep(0.02)
    return value


def is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def connect(system, tmp_path):
    agents = []

    def make(patience=300):
        agents.append(Agent(system, tmp_path / "st\u00e4te dir", patience))
        return agents[-1]

    yield make
    for agent in agents:
        agent.hang_up()
    eventually(lambda: not list(tmp_path.glob("*/*.journal")))


@pytest.fixture
def service(system, tmp_path):
    """A production that is up, as its table reaches the agent."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    first = subprocess.Popen([*system.under, *system.program("serve", port)], env=os.environ | system.env, **PIPES)
    eventually(lambda: is_open(port))
    commands = {"stop": system.command("stop", port), "start": system.command("serve", port, background=True)}
    times = {"timeout": 60, "drain": 30}
    yield port, {"health": f"http://127.0.0.1:{port}/health", "cwd": system.seen(tmp_path), **commands, **times}
    with contextlib.suppress(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/stop").close()
    first.wait(60)


def test_arguments_variables_and_output_stay_text(connect):
    words = [r"blk\.(1|2)\.ffn_.*=CPU", '{"a": "b \\" c"}', "F:\\a b\\", "", "%PATH% & ^ $x `y` !z!", "\u4e16\nb"]
    (agent := connect()).run("echo", *words, Mixed_Case="\u00e9 %TEMP%")
    assert agent.event("exit")["code"] == 3
    first, second, rest = agent.log.split("\n")
    assert (json.loads(first), second, rest) == ([words, "\u00e9 %TEMP%"], "two\u00e9\u4e16", "")


def test_a_crash_gives_its_status_and_no_dialog_holds_it(connect, system):
    (agent := connect()).run("crash")
    assert agent.event("exit")["code"] == (0xC0000005 if system.is_windows else -signal.SIGSEGV)


@pytest.mark.parametrize(("what", "grace"), [("polite", 60), ("deaf", 1)])
def test_a_stop_is_polite_first(connect, what, grace):
    port = (agent := connect()).listening(what)
    assert agent.listener("p", port)
    assert (agent.stop("p", grace), is_open(port)) == ([], False)
    assert (agent.event("exit")["code"] == 7) == (what == "polite")


def test_the_owner_of_a_port_is_found_behind_a_launcher_measured_and_ended_with_it(connect, system):
    port = (agent := connect()).listening("launcher")
    assert agent.listener("p", port)
    assert agent.family("p")["processes"] >= 2
    with socket.create_server(("127.0.0.1", 0)) as foreign:
        assert agent.listener("p", foreign.getsockname()[1]) is None
    with pytest.raises(Refused, match="port-in-use"):
        agent.free_port("127.0.0.1", port)
    facts, usage = agent.describe("p"), agent.usage("p")
    assert "python" in facts["exe"].rpartition("/")[2]
    assert any("ws2_32" in path.lower() if system.is_windows else "libc" in path for path in facts["mapped"])
    assert min(usage["peak"] >> 20, usage["private"] >> 20, usage["threads"], usage["cpu"]) > 0
    assert (agent.stop("p", 0), is_open(port)) == ([], False)


def test_a_floor_above_what_is_free_is_refused(connect):
    port = (agent := connect()).listening()
    free = agent.watch([HOST])["host"]
    with pytest.raises(Refused, match="floor-breached"):
        agent.arm({"host": 4 * free})
    assert is_open(port)


def test_a_lock_has_one_holder(connect):
    one, other = connect(), connect()
    one.take()
    with pytest.raises(Refused, match=r"rig-busy: card is held by .* \(rig t"):
        other.take("theirs")
    assert [other.status(["card"])[0]["state"] for _ in range(2)] == ["held", "held"]
    one.close()
    assert (other.status(["card"])[0]["state"], other.take("theirs")) == ("free", [])


@pytest.mark.parametrize("strike", ["hang up", "kill", "freeze"])
def test_whatever_ends_the_agent_its_processes_go_and_production_is_back(service, connect, strike):
    if strike == "freeze" and os.name == "nt":
        pytest.skip("Windows has no SIGSTOP")
    (served, spec), agent = service, connect(5 if strike == "freeze" else 300)
    agent.take()
    agent.stop_production(spec)
    port = agent.listening("launcher")
    assert not is_open(served)
    if strike == "hang up":
        agent.hang_up()
    else:
        agent.process.send_signal(signal.SIGSTOP) if strike == "freeze" else agent.process.kill()
    eventually(lambda: is_open(served))
    assert not is_open(port)
    after = connect()
    eventually(lambda: after.status(["card"])[0]["state"] == "free")
    after.hang_up()
    assert is_open(served)


def test_the_locks_stay_with_the_guardian_until_it_has_restored(service, connect, system):
    (served, spec), agent, other = service, connect(), connect()
    agent.take()
    agent.stop_production(spec | {"start": "exit 0"})
    agent.process.kill()
    agent.process.wait()
    assert other.status(["card"])[0]["state"] == "held"
    other.run("serve", served)
    eventually(lambda: other.status(["card"])[0]["state"] == "free")


def test_a_free_port_is_not_given_twice(connect):
    """The two sides of a speed comparison ask before either has bound its own."""
    agent = connect()
    assert len({agent.free_port("127.0.0.1", 0) for _ in range(256)}) == 256


def test_a_start_that_hangs_is_ended_and_the_next_run_restores(service, connect, system):
    (served, spec), agent = service, connect()
    hung = agent.free_port("127.0.0.1", 0)
    agent.take()
    agent.stop_production(spec | {"start": system.command("listen", hung), "timeout": 1})
    assert "PRODUCTION IS DOWN: `start` had not returned" in agent.close()["problem"]
    assert not is_open(hung)
    agent.hang_up()
    after = connect()
    assert after.status(["card"])[0]["state"] == "unfinished"
    (done,) = after.lock(["card"], {"run": "next", "rig": "t"}, False, spec)
    assert (done.startswith("restored production"), is_open(served)) == (True, True)


def test_production_is_not_stopped_if_its_start_would_run_only_in_part(service, connect, system):
    if not system.is_windows:
        pytest.skip("sh runs every line")
    served, spec = service
    with pytest.raises(Refused, match="only the first line"):
        connect().stop_production(spec | {"start": f"rem bring it back\n{spec['start']}"})
    assert is_open(served)
