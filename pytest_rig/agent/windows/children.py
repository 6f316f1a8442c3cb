"""A process of ours and all that descends from it: a job of its own, with its output forwarded."""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import io
import msvcrt
import os
import subprocess
import threading
import time
from collections.abc import Callable
from ctypes.wintypes import DWORD

from ..threads import in_background, wait_until
from ..wire import MARK, Json, Outbox, Refusal
from . import api, jobs, memory, pe, tasks, tcp
from .host import forward_slashes
from .tasks import Task

_STILL_ACTIVE = 259
_DLL_NOT_FOUND = 0xC0000135
_KILL_TIMEOUT = 60
"""Seconds that a killed process may take to go. A GPU driver can hold it for a long time."""
# llama-server stops in good order on Ctrl-C alone, and that can be sent only to one's own console.
_CTRL_C = (
    "import ctypes, sys; calls = ctypes.windll.kernel32; calls.AttachConsole(int(sys.argv[1])) or sys.exit(1); "
    "calls.SetConsoleCtrlHandler(None, True); sys.exit(not calls.GenerateConsoleCtrlEvent(0, 0))"
)


def _end_all(members: Callable[[], list[Task]]) -> list[int]:
    """Kill every process that `members` returns, until all have ended. Returns the pids that would not end."""
    known: dict[int, Task] = {}

    def all_gone() -> bool:
        known.update({task.pid: task for task in members()})
        for task in known.values():
            task.kill()
        return all(task.has_ended() for task in known.values())

    wait_until(all_gone, _KILL_TIMEOUT, step=0.005)
    return [pid for pid, task in known.items() if not task.has_ended()]


def _environment(env: dict[str, str]) -> dict[str, str]:
    """Return the variables as Windows needs them: in capitals, and adjusted for CUDA."""
    adjusted = {name.upper(): value for name, value in env.items()}
    if adjusted.get("CUDA_VISIBLE_DEVICES") == "":  # here an empty variable is an unset one
        adjusted["CUDA_VISIBLE_DEVICES"] = "-1"
    if "APPDATA" in os.environ:  # the process gets another, and CUDA would compile its kernels again
        adjusted.setdefault("CUDA_CACHE_PATH", os.path.join(os.environ["APPDATA"], "NVIDIA", "ComputeCache"))
    return adjusted


class Child:
    """A process that we started, with its descendants. Three of them matter, and are often one and the same.

    `_leader` is the one that we started, which may be a launcher. `_port_owner` listens on the port. `_measured` is
    the one whose memory and files are reported.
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
    ) -> None:
        """Start it. `note` writes to the journal with this `token`. Call `attend` next."""
        self.key = key
        self._outbox = outbox
        self._program = argv[0]
        if os.path.splitext(argv[0])[1].lower() in (".bat", ".cmd"):
            raise ValueError("cmd.exe would read its arguments as commands; name an .exe")
        self._env = _environment({**env, MARK: f"{token}/{key}/"})
        self._job = jobs.Job.create(jobs.ENDS_WITH_US | jobs.NO_CRASH_DIALOG)
        reading, writing = jobs.pipe()
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        try:
            line = subprocess.list2cmdline([os.path.normpath(argv[0]), *argv[1:]])
            self._leader = jobs.start(line, self._env, cwd, output=writing, job=self._job)
        except BaseException:
            self._pipe.close()
            raise
        finally:
            os.close(writing)
        self.leader = self._leader.pid
        self._port_owner = self._leader
        self._followed: Task | None = None
        self._note = note
        self._was_outlived = False
        self._ports: set[int] = set()
        self._seen: dict[int, Task] = {}
        """Its processes by pid, until they have ended. One may leave the job's list before its memory is free."""
        self._members()  # which puts the leader in the journal
        memory.RUNNING_JOBS.add(self._job)
        self.survivors: list[int] = []
        self.gone = threading.Event()
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), True)
        self._reading = threading.Lock()

    @property
    def _measured(self) -> Task:
        """The port's owner, or under a router the child that serves the model."""
        return self._followed or self._port_owner

    def _members(self) -> list[Task]:
        """Return its living processes, and put those that are new in the journal."""
        listed = {task.pid: task for task in self._job.members()}
        before = self._seen
        for pid in listed.keys() - before.keys():
            self._note("process", pid=pid, start=listed[pid].start)
        seen = {pid: task for pid, task in before.items() if not task.has_ended()}
        seen.update(listed)
        self._seen = seen
        return list(seen.values())

    def attend(self) -> None:
        """Start the threads that forward its output and report its exit."""
        in_background(self._forward_output)
        in_background(self._await_exit)

    def kill(self) -> None:
        """Kill all its processes in one call, without waiting."""
        self._job.kill()

    def stop(self, grace: float) -> None:
        """Send it Ctrl-C, kill it after `grace` seconds, and wait until it is gone."""
        if grace and not self.gone.is_set():
            with contextlib.suppress(OSError):
                line = jobs.python_line(_CTRL_C, str(self.leader))
                sender = jobs.start(line, os.environ, None, job=self._job, flags=subprocess.DETACHED_PROCESS)
                if sender.has_ended(grace) and not sender.status():
                    self.gone.wait(grace)
        self.kill()
        self.gone.wait(_KILL_TIMEOUT + 5)

    def flush(self) -> bool:
        """Forward what it has written so far. Returns False at the end of its output."""
        with self._reading:
            waiting = DWORD()
            try:
                api.PeekNamedPipe(msvcrt.get_osfhandle(self._pipe.fileno()), None, 0, None, ctypes.byref(waiting), None)
            except (OSError, ValueError):
                return False
            if waiting.value:
                self._outbox.event("log", key=self.key, text=self._decoder.decode(self._pipe.read(waiting.value)))
            return True

    def _forward_output(self) -> None:
        while self.flush():
            time.sleep(0.02)  # an anonymous pipe cannot be waited for
            self._outbox.wait_for_room()
        with self._reading:
            self._pipe.close()

    def _await_exit(self) -> None:
        """When the leader exits, kill all the rest, and send the last output and then the "exit" event."""
        self._leader.has_ended(within=None)
        died_at = time.monotonic()
        code = self._leader.status()
        self.survivors = _end_all(self._members)
        # Under Wine a port outlives its process for a moment, and the next boot or production may want it.
        wait_until(lambda: not any(tcp.listeners(port) for port in tuple(self._ports)), 2, step=0.005)
        memory.RUNNING_JOBS.discard(self._job)
        self.flush()
        missing = pe.missing_libraries(self._program, self._env) if code == _DLL_NOT_FOUND else []
        outlived = self._was_outlived and code == tasks.KILLED
        self._outbox.event("exit", key=self.key, t=died_at, code=code, missing=missing, outlived=outlived)
        self.gone.set()

    def look(self) -> None:
        """Notice new processes, and one that died behind a launcher that lives on. It is called at every tick."""
        self._members()
        if self._port_owner.pid != self.leader and self._port_owner.has_ended():
            if not self._leader.has_ended():
                self._was_outlived = True
            self.kill()

    def _find_listener(self, port: int) -> Task | None:
        """Return the one among its processes that listens on the port, unless a stranger listens there too.

        llama.cpp sets SO_REUSEADDR, with which Windows lets it share a taken address. That is not owning it.
        """
        ours = {task.pid: task for task in self._members()}
        listeners = tcp.listeners(port)
        foreign_addresses = [listener.address for listener in listeners if listener.pid not in ours]
        for listener in listeners:
            if listener.pid in ours and not tcp.overlaps(listener.address, foreign_addresses):
                return ours[listener.pid]
        return None

    def listener(self, port: int) -> int | None:
        """Return the pid of its process that listens on the port, and from now on take that for the real one."""
        found = self._find_listener(port)
        if found is None:
            return None
        self._port_owner = found
        self._ports.add(port)
        return found.pid

    def follow(self, port: int) -> int:
        """From now on, measure its process that listens on this port. Returns the measured pid."""
        self._followed = self._find_listener(port)
        return self._measured.pid

    def kill_listener(self, port: int) -> None:
        """Kill only its process that listens on this port."""
        found = self._find_listener(port)
        if found:
            found.kill()

    def family(self) -> dict[str, int]:
        """Return how many `processes` it has, and the `private` bytes of them all."""
        private_sizes = []
        for task in self._job.members():
            with contextlib.suppress(OSError):
                if os.path.basename(task.executable()).lower() != "conhost.exe":  # Windows adds one to each console
                    private_sizes.append(task.memory()["private"])
        return {"processes": len(private_sizes), "private": sum(private_sizes)}

    def describe(self) -> Json:
        """Return what the measured process really runs, whichever folder gave a DLL, and the variables we gave it."""
        task = self._measured
        try:
            executable = task.executable()
            modules = task.modules()
        except OSError:
            raise Refusal("harness-error", f"process {task.pid} is gone") from None
        return {"exe": forward_slashes(executable), "mapped": sorted(map(forward_slashes, modules)), "env": self._env}

    def memory(self) -> dict[str, int]:
        """Return the measured process's resident bytes. Windows does not say how many are pinned or paged out."""
        with contextlib.suppress(OSError):
            return {"rss": self._measured.memory()["rss"]}
        return {}

    def usage(self, of_router: bool = False) -> dict[str, float]:
        """Return the `cpu` seconds of all its processes, and the resources of the measured one or of the router."""
        task = self._port_owner if of_router else self._measured
        sizes = task.memory()
        usage = {
            "cpu": sum(member.cpu for member in self._job.members()),
            "peak": sizes["peak"],
            "private": sizes["private"],
            "threads": task.threads(),
        }
        handles = task.handles()
        if handles:
            usage["files"] = handles  # the nearest thing that Windows counts
        return usage

    def hold_to_one_core(self, is_held: bool) -> None:
        """Do nothing: the process stays where Windows puts it, on both sides of a comparison."""

    def connections(self) -> list[Json]:
        """Return no counters: Windows counts a connection's traffic only once an administrator has asked it to."""
        return []

    def catch_up(self) -> None:
        """Send its output until now. If the port's owner is dying, kill the rest, and wait until the exit is sent."""
        if self._port_owner.status() != _STILL_ACTIVE:
            self.gone.wait(1)  # so that a launcher can exit by itself, with its own code
            self.look()
            self.stop(0)
        self.flush()


class Container(Child):
    """Always refused on Windows."""

    def __init__(self, *_: object) -> None:
        raise ValueError("containers are run only on Linux hosts")


def find_image(engines: list[str], name: str, pull: bool) -> Json:
    """Raise Refusal, since no image can be run here."""
    raise Refusal("rig-unfit", f"the image {name} needs a Linux host; on Windows, give a `bin`, or use WSL as the host")


def remove_container(entry: Json) -> bool:
    """Say that it is gone, since there never is a container here."""
    return True


def kill_children(token: str, notes: list[Json]) -> list[int]:
    """Kill the processes in a journal's notes, and wait for them. Returns the pids that would not end.

    A dead agent's jobs end by themselves, but production must not start before their memory is free.
    """

    def still_running() -> list[Task]:
        found = [tasks.find(note["pid"], note["start"]) for note in notes]
        return [task for task in found if task]

    return _end_all(still_running)
