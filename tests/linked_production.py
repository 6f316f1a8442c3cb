"""A real production server that starts from a link, a client that never stops asking it, and a quick release suite."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from pathlib import Path

from faults import copied_bin
from support import eventually, free_port

from pytest_rig import provision
from pytest_rig.agent.linux import procfs
from pytest_rig.agent.system import running_programs
from pytest_rig.config.gates import STANDARD_GATES
from pytest_rig.llama.client import Client, Disconnected, Refused

_PATIENCE = 30
"""Seconds. A request that is sent just as the server stops may never be answered."""
QUICK_SUITE = """
@pytest.mark.gate_b
@pytest.mark.launch(variants=["baseline", "candidate"])
def test_both_builds_boot(rig):
    for variant in ("baseline", "candidate"):
        assert rig.serve(rig.plan(variant)).complete("Hello", 1).generated

@pytest.mark.gate_release
def test_the_build_has_no_fault(llama_server, judge):
    result = Result("planted")
    if Path(llama_server.launch.server.bin, "SLOWER").exists():
        result.find(Cause.SLOWER, "a planted loss of speed", key="planted")
    judge(result)
"""
ONLY_THE_QUICK_SUITE = "".join(
    f"[gates.{name}]\nrequired = false\n" for name in STANDARD_GATES if name not in ("gate_b", "gate_release")
)

# A stand-in for systemd, which does not run here. Like a unit of Type=simple, `start` returns at once.
# `stop` waits for the server, and kills one that SIGTERM does not end.
_SYSTEMCTL = """#!/bin/sh
cd "$(dirname "$0")/.."
case " $* " in
*" stop "*)
    echo stop >> steps
    pid=$(cat pid)
    kill $pid
    for _ in $(seq 100); do [ -e /proc/$pid/exe ] || exit 0; sleep 0.05; done
    kill -9 $pid;;
*" start "*)
    echo start >> steps
    [ -e current/FAILS_TO_START ] && echo "no such luck" && exit 1
    sh start.sh >/dev/null 2>&1 &
    echo $! > pid;;
esac
exit 0
"""


def write_quick_suite(project):
    project.tests(f"from pytest_rig.core.outcomes import Cause\n{QUICK_SUITE}")
    with (project.folder / "rigs.toml").open("a") as file:
        file.write(ONLY_THE_QUICK_SUITE)


def other_build(folder, *marks, padding=1):
    """The real build with other digests, and with empty files by which the suite or `start` can be made to fail."""
    copied_bin(folder, ("libllama.", lambda data: data + b"\0" * padding))
    for mark in marks:
        (folder / mark).touch()
    return folder


class LinkedProduction:
    """In `folder`: the build `old`, the link `current` to it, start.sh, and a unit file with its `systemctl`."""

    def __init__(self, folder, below="", old=None, model="tiny", args="-c 2048 -np 1 -t 1"):
        """`below` is where the programs are behind the link, such as "bin". `old` is a build to use as it is."""
        self.folder, self.port, self.link = folder, free_port(), folder / "current"
        self.client = Client(f"http://127.0.0.1:{self.port}")
        (folder / "tools").mkdir(parents=True)
        if old is None:
            old = folder / "old"
            (old / below).parent.mkdir(parents=True, exist_ok=True)
            copied_bin(old / below)
        self.old = old / below
        self.link.symlink_to(os.path.relpath(old, folder))
        program = self.link / below / "llama-server"
        command = f"{shlex.join([str(program), '-m', str(provision.builtin_model(model))])} {args} --port {self.port}"
        self.script, self.unit = folder / "start.sh", folder / "llama.service"
        self.script.write_text(f"#!/bin/sh\nexec {command}\n")
        self.unit.write_text(f"[Service]\nExecStart={command}\n")
        for name, text in (("systemctl", _SYSTEMCTL), ("sudo", '#!/bin/sh\n[ "$1" = -n ] && shift\nexec "$@"\n')):
            (folder / "tools" / name).write_text(text)
            (folder / "tools" / name).chmod(0o755)
        self.env = {"PATH": f"{folder / 'tools'}:{os.environ['PATH']}"}

    def start(self):
        subprocess.run([self.folder / "tools/systemctl", "start"], check=True)
        eventually(self.client.is_healthy, 120)
        (self.folder / "steps").write_text("")

    def kill(self):
        for program in running_programs():
            if program["exe"].startswith(f"{self.folder}/") or program in running_programs(self.port):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(program["pid"], signal.SIGKILL)
        eventually(lambda: not running_programs(self.port))

    @property
    def steps(self):
        return (self.folder / "steps").read_text().split()

    def answering_build(self):
        """The folder of the build that answers a completion on production's port, or None if none does."""
        before = running_programs(self.port)
        with contextlib.suppress(Refused, Disconnected):
            self.client.call("/completion", {"prompt": [100, 101], "n_predict": 1}, timeout=_PATIENCE)
            if before and [each["pid"] for each in before] == [each["pid"] for each in running_programs(self.port)]:
                return os.path.dirname(before[0]["exe"])
        return None

    def polled(self):
        return _polled(self.answering_build)


class SplitProduction:
    """A server that starts from ~/llama/current and, given a `Network`, a worker that does so on another host.

    Builds go by their folder's name up to the first dash: "old", or a release's tag.
    """

    def __init__(self, folder, home, model, net=None):
        self.folder, self.port, self.model, self.net = folder, free_port(), model, net
        self.client = Client(f"http://127.0.0.1:{self.port}")
        self.worker = net and net.add("one")
        self.links = [each / "llama/current" for each in (home, *([self.worker.home] if net else []))]
        folder.mkdir()
        for link in self.links:
            link.parent.mkdir(parents=True)
            copied_bin(link.with_name("old"))
            link.symlink_to("old")
        start = stop = rpc = ""
        if net:
            net.configure("*", "KexAlgorithms curve25519-sha256")
            ssh = f"ssh -n -F {net.ssh_config} one"
            worker = f"~/llama/current/ggml-rpc-server -H {self.worker.address} -p 50060 -t 1"
            listens = f"until (: > /dev/tcp/{self.worker.address}/50060) 2>&-; do sleep 0.02; done"
            start = f"{ssh} '{worker} >/dev/null 2>&1 & echo $! > {folder}/worker; {listens}'\n"
            stop = f"{ssh} 'kill -9 $(cat {folder}/worker)'\n"
            rpc = f"--rpc {self.worker.address}:50060 -ngl 99"
        server = f"{self.links[0]}/llama-server -m {model} -c 2048 -np 1 -t 1 --port {self.port} {rpc}"
        fails = "if [ -e fails ]; then rm fails; exit 1; fi\n"
        (folder / "start").write_text(f"cd {folder}\n{fails}{start}{server} >/dev/null 2>&1 &\necho $! > pid\n")
        (folder / "stop").write_text(f"cd {folder}\nkill -9 $(cat pid)\n{stop}exit 0\n")

    def rig(self):
        text = f"""
            [rigs.t]
            model = "{self.model}"
            args = "-c 2048 -np 1 -t 1 -ngl 99"
            floor = "256 MiB"
            host_floor = "256 MiB"
            predict = false
            timeouts = {{ link = "4 s", drain = "10 s", restore = "20 s" }}
            variants.candidate.bin = "~/llama/current"
            upgrade = {{ link = "~/llama/current", platform = "ubuntu-x64" }}
            production.health = "{self.client.url}/health"
            production.stop = "sh {self.folder}/stop"
            production.start = "sh {self.folder}/start"
            """
        if self.net:
            text += f"""
            ssh_args = ["-F", "{self.net.ssh_config}"]
            workers = [{{ name = "w", host = "one", port = 50060, args = "-t 1" }}]
            """
        return text

    def start(self):
        subprocess.run(["sh", self.folder / "start"], check=True)
        eventually(self.client.is_healthy)

    def _programs(self):
        """Production's own processes, and none of a test's."""
        ports = (f"\0{self.port}\0".encode(), b"\0" + b"50060\0")
        folders = tuple(f"{link.parent.resolve()}/" for link in self.links)
        ours = [each for each in running_programs() if each["exe"].startswith(folders)]
        return [each for each in ours if any(port in procfs.read(f"/proc/{each['pid']}/cmdline") for port in ports)]

    def kill(self):
        for program in self._programs():
            os.kill(program["pid"], signal.SIGKILL)

    def fail_to_start_once(self):
        (self.folder / "fails").touch()

    def forget_failure(self):
        (self.folder / "fails").unlink(missing_ok=True)

    def is_switching(self):
        return self.links[0].with_name(".current.pending.json").exists()

    def leftovers(self):
        suffixes = ("pending.json", "undone.json", "forward", "back")
        paths = [link.with_name(f".current.{suffix}") for link in self.links for suffix in suffixes]
        return [path for path in paths if os.path.lexists(path)]

    def linked(self):
        return {link.resolve().name.partition("-")[0] for link in self.links}

    def running(self):
        return {Path(program["exe"]).parent.name.partition("-")[0] for program in self._programs()}

    def answers(self):
        with contextlib.suppress(Refused, Disconnected):
            return bool(self.client.call("/completion", {"prompt": [100, 101], "n_predict": 1}, timeout=_PATIENCE))
        return False

    def polled(self):
        def answering_builds():
            before = self.running()
            return self.answers() and before == self.running() and before

        return _polled(answering_builds)


@contextlib.contextmanager
def _polled(ask):
    """Calls `ask` again and again. Yields a list that gets each answer which differs from the one before."""
    answers, has_ended = [], threading.Event()

    def poll():
        while not has_ended.wait(0.1):
            answer = ask()
            if answer and answers[-1:] != [answer]:
                answers.append(answer)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        eventually(lambda: answers)
        yield answers
    finally:
        has_ended.set()
        thread.join()
