"""Two ways to use the real product in a test: in this process (`Bench`), and as a user would (`Project`)."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_rig.agent.linux import procfs
from pytest_rig.config.load import parse_config
from pytest_rig.core.outcomes import RigFault
from pytest_rig.plan.launch import Request, with_variables
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.session import RigSession

REPOSITORY = Path(__file__).parent.parent

USUAL_ARGS = "-ngl 99 -ts 1,1 -np 2 -c 8192 -t 1"
# Tests give only what their rig `t` changes about this one.
BASE = """
format = 1
[rigs.base]
model = "builtin:tiny"
args = "USUAL_ARGS"
worker_args = "-t 1"
floor = "256 MiB"
host_floor = "256 MiB"
predict = false
timeouts = { boot = "1 min", stall = "30 s", stop = "2 s" }
workers = [{ name = "w1" }, { name = "w2" }]
sizes = { turns = 3, new_tokens = 32, generated = 16, depth = 320, prompt = 96, prompts = 1, loops = 2 }
variants = { baseline = { bin = "builtin" }, candidate = { bin = "builtin" } }

[rigs.t]
extends = "base"
""".replace("USUAL_ARGS", USUAL_ARGS)


def toml(changes=""):
    return BASE + textwrap.dedent(changes)


def ending(call, *args, **kwargs):
    """The finding with which a call fails."""
    with pytest.raises(RigFault) as caught:
        call(*args, **kwargs)
    return caught.value.finding


def eventually(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    found = procfs.stat(pid)
    return bool(found and found.alive)


def processes_of(folder):
    """Command lines by pid of the agents, guardians and llama.cpp processes of runs that live under this folder."""
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        env, argv = procfs.environment(pid), procfs.read(f"/proc/{pid}/cmdline").decode(errors="replace")
        ours = "PYTEST_RIG_PROCESS" in env or "rig_agent" in argv
        if ours and env.get("TMPDIR", "").startswith(f"{folder}/") and is_alive(pid):
            found[pid] = argv.replace("\0", " ")
    return found


def wrapper_bin(folder, real, server='exec "$REAL" "$@"', worker='exec "$REAL" "$@"'):
    """A folder of shell scripts in front of the real programs. `--help` and `--version` go straight through."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, body in (("llama-server", server), ("ggml-rpc-server", worker)):
        asked = 'case " $* " in *" --help "*|*" --version "*) exec "$REAL" "$@";; esac'
        (folder / name).write_text(f"#!/bin/sh\nREAL='{real / name}'\n{asked}\n{textwrap.dedent(body)}\n")
        (folder / name).chmod(0o755)
    return folder


class Bench:
    """Rig `t` without pytest's plugin: `rig`, `judge` and `serve()` are what the fixtures would give."""

    def __init__(self, folder, changes="", *, cell=None, seed=1, **session_options):
        self.config = with_variables(parse_config(toml(changes), folder / "rigs.toml").rig("t"))
        self.session = RigSession(self.config, folder / "logs", [Request(cell=cell)], **session_options)
        self.test = TestContext("test", seed, folder / "logs" / "test", self.session.hosts.origin)
        self.rig = Rig(self.session, self.test, cell)
        self.judge = self.rig.judge

    def serve(self, *args, **overrides):
        return self.rig.serve(self.rig.plan(*args, **overrides))


@dataclass
class Outcome:
    code: int
    output: str
    folder: Path

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_text())

    def test(self, name):
        """The one test whose id holds this text."""
        (found,) = (test for test in self.record["tests"] if name in test["id"])
        return found

    def ending(self, name):
        test = self.test(name)
        return test["verdict"], test["cause"], test["process"]

    @property
    def verdicts(self):
        return {test["id"].rpartition("::")[2].partition("[")[0]: test["verdict"] for test in self.record["tests"]}


class Project:
    """A user's folder, in which pytest and `pytest-rig` run as processes of their own."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {}
        self.runs = 0
        self.has_cache = False
        self.started = []
        folder.mkdir(exist_ok=True)
        self.write("pytest.ini", "[pytest]\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def rig(self, changes=""):
        return self.write("rigs.toml", toml(changes))

    def tests(self, source, name="test_it.py"):
        imports = (
            "import os, signal, time, pytest\nfrom pathlib import Path\n"
            "from pytest_rig import Result, at_least, at_most, composition, multiturn, parity, prefill\n"
        )
        return self.write(f"rigtests/{name}", imports + textwrap.dedent(source))

    def shipped_tests(self):
        for path in (REPOSITORY / "rigtests").glob("*.py"):
            self.write(f"rigtests/{path.name}", path.read_text())

    def _popen(self, argv, **options):
        # Other installed plugins would double the start-up time of every run.
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | self.env
        env = {name: value for name, value in env.items() if not name.startswith(("PYTEST_XDIST", "PYTEST_CURRENT"))}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL} | options
        argv = ["env", "--default-signal=INT", *argv]  # a shell's background job ignores it, and so would ours
        self.started.append(subprocess.Popen(argv, cwd=self.folder, env=env, text=True, process_group=0, **options))
        return self.started[-1]

    def start(self, *args, rig="t"):
        """Add `-p xdist` or `-p timeout` to load those plugins. `finish` waits for the run."""
        self.runs += 1
        out = self.folder / f"run{self.runs}"
        options = [f"--rig={rig}", f"--rig-out={out}"] if rig else []
        options += [] if self.has_cache else ["-p", "no:cacheprovider"]
        process = self._popen([sys.executable, "-m", "pytest", "-p", "rig", *options, *args])
        process.out = out
        return process

    def finish(self, process, timeout=240):
        output, _ = process.communicate(timeout=timeout)
        print(output)
        return Outcome(process.returncode, output, getattr(process, "out", self.folder))

    def run(self, *args, rig="t"):
        return self.finish(self.start(*args, rig=rig))

    def start_cli(self, *args, **options):
        return self._popen([sys.executable, "-m", "pytest_rig.cli", *map(str, args)], **options)

    def cli(self, *args):
        return self.finish(self.start_cli(*args))

    def close(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.communicate()
