"""A process of ours and all that descends from it: a session of its own, with its output forwarded.

Our processes are known by their session, their parents and a mark in their environment, so even a wrapper script that
does not `exec` leaves nothing behind.
"""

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
"""Seconds for which a process must be stopped, and use no CPU, before it is reported as frozen."""
_KILL_TIMEOUT = 60
"""Seconds that a killed process may take to go. A GPU driver can hold it for a long time."""


def send(members: list[procfs.Stat], *signals: int) -> None:
    """Send signals to processes, checking before each that the pid is still that very process's."""
    for member in members:
        for number in signals:
            if procfs.is_running(member.pid, member.start):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(member.pid, number)


def kill_family(leaders: dict[int, int], mark: str) -> list[int]:
    """Kill all that `procfs.family` finds, until a look finds nothing. Returns the pids that SIGKILL did not end."""
    known: dict[int, procfs.Stat] = {}

    def kill_remaining() -> bool:
        # A dying process no longer shows its environment, so those seen once are remembered.
        known.update({member.pid: member for member in procfs.family(leaders, mark)})
        seen = list(known.values())
        send(seen, signal.SIGKILL)
        for member in seen:
            if not procfs.is_running(member.pid, member.start):
                del known[member.pid]
        return not seen  # any that we saw may have forked before it died, so look once more

    wait_until(kill_remaining, _KILL_TIMEOUT, step=0.005)
    return list(known)


def kill_children(token: str, notes: list[Json]) -> list[int]:
    """Kill the processes of an agent that may be dead, from its journal. Returns the pids that would not end."""
    leaders = {note["pid"]: note["start"] for note in notes if note["kind"] == "process"}
    if notes and notes[-1]["kind"] == "starting":  # the agent died before it could write that one's pid down
        leaders.update(procfs.writers_to(notes[-1]["pipe"]))
    return kill_family(leaders, f"{MARK}={token}/")


class Child:
    """A process that we started, with its descendants. Three of them matter, and are often one and the same.

    `leader` is the pid that we started, which may be a wrapper script's. `pid` is that of the process that owns the
    port. `measured_pid` is the one whose memory and files are reported.
    """

    def __init__(
        self,
        key: str,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        token: str,
        note: Callable[..., None],
        outbox: Outbox,
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        """Start it. `note` writes to the journal with this `token`. Call `attend` next."""
        mark = f"{token}/{key}/"
        self.key = key
        self._mark = f"{MARK}={mark}"
        self._outbox = outbox
        reading, writing = os.pipe()
        try:
            # Until it has exec'd, a child has no mark. Should we die now, it is known by its output.
            note("starting", pipe=os.fstat(writing).st_ino)
            self._popen = subprocess.Popen(
                argv,
                env={**env, MARK: mark},
                cwd=cwd,
                stdin=stdin,
                stdout=writing,
                stderr=writing,
                start_new_session=True,
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(writing)
        self.leader = self._popen.pid
        self.start = procfs.start_time(self.leader)
        note("process", pid=self.leader, start=self.start)
        self.pid = self.leader
        self.port_owner: procfs.Stat | None = None
        self._followed_pid = 0
        self.survivors: list[int] = []
        self.gone = threading.Event()
        self._cores_before: dict[int, set[int]] = {}
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        os.set_blocking(self._pipe.fileno(), False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reading = threading.Lock()
        self._reaping = threading.Lock()
        self._stopped_at: float | None = None
        self._cpu_when_stopped = 0
        self._oom_kills_survived = procfs.oom_kills()
        self._was_outlived = False

    @property
    def measured_pid(self) -> int:
        """The port's owner, or under a router the child that serves the model."""
        return self._followed_pid or self.pid

    def attend(self) -> None:
        """Start the threads that forward its output and report its exit."""
        in_background(self._forward_output)
        in_background(self._await_exit)

    def members(self) -> list[procfs.Stat]:
        """Return its living processes."""
        return procfs.family({self.leader: self.start}, self._mark)

    # Ending

    def kill(self) -> None:
        """Kill its process group in one system call, as the floor needs. The rest follow when the leader has exited."""
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._popen.returncode is None:  # until it is reaped, its pid cannot be anybody else's
                os.killpg(self.leader, signal.SIGKILL)

    def stop(self, grace: float) -> None:
        """Ask it to end, kill it after `grace` seconds, and wait until it is gone."""
        if grace and not self.gone.is_set():
            send(self.members(), signal.SIGTERM, signal.SIGCONT)
            self.gone.wait(grace)
        self.kill()
        self.gone.wait(_KILL_TIMEOUT + 5)

    def _await_exit(self) -> None:
        """When the leader exits, kill all the rest, and send the last output and then the "exit" event."""
        # WNOWAIT leaves it a zombie, so that its pid and its session stay ours while we look for the rest.
        os.waitid(os.P_PID, self.leader, os.WEXITED | os.WNOWAIT)
        died_at = time.monotonic()
        self.survivors = kill_family({self.leader: self.start}, self._mark)
        with self._reaping:
            code = self._popen.wait()
        self.flush()
        self._outbox.event("exit", key=self.key, t=died_at, **self.exit_facts(code))
        self.gone.set()

    def exit_facts(self, code: int) -> Json:
        """Return the exit's `code`, whether the OOM killer caused it, and whether a wrapper outlived the process."""
        was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # a shell reports a signal in the second way
        return {
            "code": code,
            "oom": was_killed and procfs.oom_kills() > self._oom_kills_survived,
            "outlived": self._was_outlived and code == -signal.SIGKILL,
        }

    def end_wrapper(self) -> None:
        """Kill what is left after the port's owner has died behind a wrapper, so that the death is reported."""
        if procfs.is_running(self.leader, self.start):
            self._was_outlived = True
        self.kill()

    # Watching

    def look(self) -> None:
        """Notice a frozen process, and one that died behind a wrapper that lives on. It is called at every tick."""
        oom_kills = procfs.oom_kills()  # read first: if the process is well after this, none of these hit it
        process = procfs.stat(self.pid)
        if oom_kills > self._oom_kills_survived and not _is_dying(process):
            self._oom_kills_survived = oom_kills
        if self.pid != self.leader and not (process and process.alive):
            self.end_wrapper()
            return
        if process and not process.is_stopped and self._followed_pid:
            process = procfs.stat(self._followed_pid)
        self._report_if_frozen(process)

    def _report_if_frozen(self, process: procfs.Stat | None) -> None:
        """Send a "frozen" event once a process has stayed stopped. One that still uses CPU is only being traced."""
        if not process or not process.is_stopped:
            self._stopped_at = None
        elif self._stopped_at is None or process.cpu != self._cpu_when_stopped:
            self._stopped_at = time.monotonic()
            self._cpu_when_stopped = process.cpu
        elif time.monotonic() - self._stopped_at > _FROZEN_AFTER:
            self._stopped_at = None
            self._outbox.event("frozen", key=self.key)

    def catch_up(self) -> None:
        """Send its output until now, and if it is dying, wait until its exit has been sent too."""
        if _is_dying(procfs.stat(self.pid)):
            self.gone.wait(1)  # so that it ends by its own signal, and a wrapper can say so
            if self.pid != self.leader:
                self.end_wrapper()
            self.stop(0)
        self.flush()

    def flush(self) -> bool:
        """Forward what it has written so far, up to 1 MiB. Returns False at the end of its output."""
        with self._reading:
            if self._pipe.closed:
                return False
            for _ in range(16):
                try:
                    data = os.read(self._pipe.fileno(), 1 << 16)
                except BlockingIOError:
                    return True
                if not data:
                    return False
                self._outbox.event("log", key=self.key, text=self._decoder.decode(data))
            return True

    def _forward_output(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while poller.poll() and self.flush():
            time.sleep(0.01)  # lines come in bursts; send each burst as one message
            self._outbox.wait_for_room()
        with self._reading:
            self._pipe.close()

    # Ports

    def _find_listener(self, port: int) -> procfs.Stat | None:
        """Return the one among its processes that listens on the port, if any does."""
        sockets_by_member = {member: set(procfs.sockets_of(member.pid)) for member in self.members()}
        if not any(sockets_by_member.values()):
            return None
        for found in procfs.sockets_on(port):
            if not found.listening:
                continue
            holders = {member.pid: member for member, inodes in sockets_by_member.items() if found.inode in inodes}
            # Until it has exec'd, a router's child holds the router's socket too. The parent is the owner.
            for member in holders.values():
                if member.parent not in holders:
                    return member
        return None

    def listener(self, port: int) -> int | None:
        """Return the pid of its process that listens on the port, and from now on take that for the real one."""
        found = self._find_listener(port)
        if found is None:
            return None
        self.port_owner = found
        self.pid = found.pid
        return found.pid

    def follow(self, port: int) -> int:
        """From now on, measure its process that listens on this port. Returns `measured_pid`."""
        found = self._find_listener(port)
        self._followed_pid = found.pid if found else 0
        return self.measured_pid

    def kill_listener(self, port: int) -> None:
        """Kill only its process that listens on this port."""
        found = self._find_listener(port)
        if found:
            send([found], signal.SIGKILL)

    def connections(self) -> list[Json]:
        """Return the TCP counters of the measured process's connections."""
        return tcp.connections(set(procfs.sockets_of(self.measured_pid)))

    # Measuring

    def family(self) -> dict[str, int]:
        """Return how many `processes` it has, and the `private` bytes of them all."""
        members = self.members()
        private = sum(procfs.resources(member.pid)["private"] for member in members)
        return {"processes": len(members), "private": private}

    def describe(self) -> Json:
        """Return what the measured process really runs, whatever wrapper or library path led there."""
        pid = self.measured_pid
        try:
            executable = os.readlink(f"/proc/{pid}/exe")
        except OSError:
            raise Refusal("harness-error", f"process {pid} is gone") from None
        return {"exe": executable, "mapped": sorted(procfs.mapped_files(pid)), "env": procfs.environment(pid)}

    def memory(self) -> dict[str, int]:
        """Return the measured process's resident, pinned and swapped bytes."""
        return procfs.memory(self.measured_pid)

    def usage(self, of_router: bool = False) -> dict[str, float]:
        """Return the `cpu` seconds of all its processes, and the resources of the measured one or of the router."""
        ticks = sum(member.cpu for member in self.members())
        pid = self.pid if of_router else self.measured_pid
        return {"cpu": ticks / os.sysconf("SC_CLK_TCK"), **procfs.resources(pid)}

    def hold_to_one_core(self, is_held: bool) -> None:
        """Pin all its threads to one core, or give them their cores back."""
        pids = [member.pid for member in self.members()]
        cores.restore(pids, self._cores_before)
        self._cores_before = cores.pin(pids) if is_held else {}


def _is_dying(process: procfs.Stat | None) -> bool:
    """Tell whether a process is gone, a zombie, or about to be one."""
    return process is None or process.is_zombie or procfs.is_doomed(process.pid)
