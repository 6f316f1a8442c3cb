"""A process of ours and all that descends from it: a session of its own, with its output forwarded."""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from ..threads import in_background, wait_until
from ..wire import MARK, Json, Outbox, Refusal
from . import cores, procfs, tcp

_FROZEN_AFTER = 2.0


def send(members: list[procfs.Stat], *signals: int) -> None:
    for member in members:
        for number in signals:
            if procfs.is_running(member.pid, member.start):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(member.pid, number)


def kill_family(leaders: dict[int, int], mark: str, patience: float = 60) -> list[int]:
    """Returns the pids that even SIGKILL did not end."""
    known: dict[int, procfs.Stat] = {}

    def all_gone() -> bool:
        # A dying process no longer shows its environment, so those seen once are remembered.
        known.update({member.pid: member for member in procfs.family(leaders, mark)})
        send(list(known.values()), signal.SIGKILL)
        seen = list(known.values())
        for member in seen:
            if not procfs.is_running(member.pid, member.start):
                del known[member.pid]
        return not seen

    wait_until(all_gone, patience, step=0.005)
    return list(known)


class Child:
    def __init__(
        self,
        key: str,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        token: str,
        note: Callable[..., None],
        outbox: Outbox,
    ) -> None:
        mark = f"{token}/{key}/"
        self.key, self._mark, self._outbox = key, f"{MARK}={mark}", outbox
        reading, writing = os.pipe()
        try:
            # Until it has exec'd, a child has no mark. Should we die now, it is known by its output.
            note("starting", pipe=os.fstat(writing).st_ino)
            self._popen = subprocess.Popen(
                argv,
                env={**env, MARK: mark},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                start_new_session=True,
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        self.leader = self.pid = self._popen.pid
        """`pid` becomes the process that owns the port, which differs behind a wrapper."""
        self.real: procfs.Stat | None = None
        self._followed = 0
        self.start = procfs.start_time(self.leader)
        note("process", pid=self.leader, start=self.start)
        self.survivors: list[int] = []
        self._cores: dict[int, set[int]] = {}
        self.gone = threading.Event()
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        os.set_blocking(self._pipe.fileno(), False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reading, self._reaping = threading.Lock(), threading.Lock()
        self._stopped_since: tuple[float, int] | None = None
        self._oom_kills = procfs.oom_kills()
        """Those that it has outlived."""
        self._was_outlived = False

    @property
    def subject(self) -> int:
        """The process that is measured: under a router, the child that serves the model."""
        return self._followed or self.pid

    def attend(self) -> None:
        in_background(self._pump)
        in_background(self._await_exit)

    def members(self) -> list[procfs.Stat]:
        return procfs.family({self.leader: self.start}, self._mark)

    def kill(self) -> None:
        """One system call, for the floor. Stragglers outside the group follow when the leader's exit is seen."""
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._popen.returncode is None:  # until it is reaped, its pid cannot be anybody else's
                os.killpg(self.leader, signal.SIGKILL)

    def stop(self, grace: float) -> None:
        if grace and not self.gone.is_set():
            send(self.members(), signal.SIGTERM, signal.SIGCONT)
            self.gone.wait(grace)
        self.kill()
        self.gone.wait(65)

    def flush(self) -> bool:
        """Forwards what the process has written so far; false at the end of its output."""
        with self._reading:
            for _ in range(16):
                try:
                    data = b"" if self._pipe.closed else os.read(self._pipe.fileno(), 1 << 16)
                except BlockingIOError:
                    return True
                if not data:
                    return False
                self._outbox.event("log", key=self.key, text=self._decoder.decode(data))
            return True

    def _pump(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while poller.poll() and self.flush():
            time.sleep(0.01)  # lines come in bursts; send each burst as one message
            self._outbox.wait_for_room()
        with self._reading:
            self._pipe.close()

    def _await_exit(self) -> None:
        os.waitid(os.P_PID, self.leader, os.WEXITED | os.WNOWAIT)
        died = time.monotonic()
        self.survivors = kill_family({self.leader: self.start}, self._mark)
        with self._reaping:
            code = self._popen.wait()
        self.flush()
        self._outbox.event("exit", key=self.key, t=died, **self.ending(code))
        self.gone.set()

    def ending(self, code: int) -> Json:
        oom = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and procfs.oom_kills() > self._oom_kills
        return {"code": code, "oom": oom, "outlived": self._was_outlived and code == -signal.SIGKILL}

    def lost_its_process(self) -> None:
        self._was_outlived = self._was_outlived or procfs.is_running(self.leader, self.start)
        self.kill()

    def look(self) -> None:
        """Notices a stopped process, and one that died behind a wrapper that lives on."""
        kills, found = procfs.oom_kills(), procfs.stat(self.pid)
        if kills > self._oom_kills and found and found.state not in "ZX" and not procfs.is_doomed(self.pid):
            self._oom_kills = kills
        if self.pid != self.leader and not (found and found.alive):
            self.lost_its_process()
            return
        if found and found.state not in "Tt" and self._followed:
            found = procfs.stat(self._followed)
        if not found or found.state not in "Tt":
            self._stopped_since = None
        elif not self._stopped_since or self._stopped_since[1] != found.cpu:
            self._stopped_since = time.monotonic(), found.cpu
        elif time.monotonic() - self._stopped_since[0] > _FROZEN_AFTER:
            self._stopped_since = None
            self._outbox.event("frozen", key=self.key)

    def _listening(self, port: int) -> procfs.Stat | None:
        """The first of a line: until it has exec'd, a router's child has the router's socket too."""
        held = {member: set(procfs.sockets_of(member.pid)) for member in self.members()}
        ours = set().union(*held.values())
        sockets = procfs.sockets_on(port) if ours else ()
        inode = next((each.inode for each in sockets if each.listening and each.inode in ours), None)
        holders = {member.pid: member for member, inodes in held.items() if inode in inodes}
        return next((member for member in holders.values() if member.parent not in holders), None)

    def listener(self, port: int) -> int | None:
        """The pid of the one among its processes that listens on the port."""
        if found := self._listening(port):
            self.real, self.pid = found, found.pid
        return found and found.pid

    def follow(self, port: int) -> int:
        """From now on, the one that listens on this port is measured."""
        found = self._listening(port)
        self._followed = found.pid if found else 0
        return self.subject

    def kill_listener(self, port: int) -> None:
        if found := self._listening(port):
            send([found], signal.SIGKILL)

    def family(self) -> dict[str, int]:
        """How many processes it has, and the private bytes of all."""
        members = self.members()
        return {"processes": len(members), "private": sum(procfs.holdings(each.pid)["private"] for each in members)}

    def describe(self) -> Json:
        """What it really runs, whatever wrapper or library path led there."""
        try:
            executable = os.readlink(f"/proc/{self.subject}/exe")
        except OSError:
            raise Refusal("harness-error", f"process {self.subject} is gone") from None
        return {
            "exe": executable,
            "mapped": sorted(procfs.mapped_files(self.subject)),
            "env": procfs.environment(self.subject),
        }

    def memory(self) -> dict[str, int]:
        return procfs.memory(self.subject)

    def usage(self, of_router: bool = False) -> dict[str, float]:
        """The CPU seconds of all its processes, and what the real one holds."""
        return {
            "cpu": sum(each.cpu for each in self.members()) / os.sysconf("SC_CLK_TCK"),
            **procfs.holdings(self.pid if of_router else self.subject),
        }

    def hold_to_one_core(self, is_held: bool) -> None:
        pids = [each.pid for each in self.members()]
        cores.widen(pids, self._cores)
        self._cores = cores.narrow(pids) if is_held else {}

    def connections(self) -> list[Json]:
        return tcp.connections(set(procfs.sockets_of(self.subject)))

    def catch_up(self) -> None:
        """Sends its lines until now, and its death if that is under way."""
        found = procfs.stat(self.pid)
        if not found or found.state in "ZX" or procfs.is_doomed(self.pid):
            self.gone.wait(1)  # so that it ends by its own signal, and a wrapper can say so
            if self.pid != self.leader:
                self.lost_its_process()
            self.stop(0)
        self.flush()


def kill_children(token: str, notes: list[Json]) -> list[int]:
    """Of an agent that may be dead, from what each `Child` noted. Returns the pids that would not end."""
    leaders = {note["pid"]: note["start"] for note in notes if note["kind"] == "process"}
    if notes and notes[-1]["kind"] == "starting":
        leaders.update(procfs.writers_to(notes[-1]["pipe"]))
    return kill_family(leaders, f"{MARK}={token}/")
