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

_STILL_ACTIVE, _DLL_NOT_FOUND = 259, 0xC0000135
# llama-server stops in good order on Ctrl-C alone, and that can be sent only to one's own console.
_CTRL_C = (
    "import ctypes, sys; calls = ctypes.windll.kernel32; calls.AttachConsole(int(sys.argv[1])) or sys.exit(1); "
    "calls.SetConsoleCtrlHandler(None, True); sys.exit(not calls.GenerateConsoleCtrlEvent(0, 0))"
)


def _end_all(members: Callable[[], list[Task]], patience: float = 60) -> list[int]:
    """Returns the pids that would not end."""
    known: dict[int, Task] = {}

    def all_gone() -> bool:
        known.update({task.pid: task for task in members()})
        for task in known.values():
            task.kill()
        return all(task.has_ended() for task in known.values())

    wait_until(all_gone, patience, step=0.005)
    return [pid for pid, task in known.items() if not task.has_ended()]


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
        self.key, self._outbox, self._program = key, outbox, argv[0]
        if os.path.splitext(argv[0])[1].lower() in (".bat", ".cmd"):
            raise ValueError("cmd.exe would read its arguments as commands; name an .exe")
        self._env = {name.upper(): value for name, value in {**env, MARK: f"{token}/{key}/"}.items()}
        if self._env.get("CUDA_VISIBLE_DEVICES") == "":  # here an empty variable is an unset one
            self._env["CUDA_VISIBLE_DEVICES"] = "-1"
        if "APPDATA" in os.environ:  # the process gets another, and CUDA would compile its kernels again
            self._env.setdefault("CUDA_CACHE_PATH", os.path.join(os.environ["APPDATA"], "NVIDIA", "ComputeCache"))
        self._job = jobs.Job.create(jobs.ENDS_WITH_US | jobs.NO_CRASH_DIALOG)
        reading, writing = jobs.pipe()
        self._pipe = os.fdopen(reading, "rb", buffering=0)
        try:
            line = subprocess.list2cmdline([os.path.normpath(argv[0]), *argv[1:]])
            self._leader = self._real = jobs.start(line, self._env, cwd, output=writing, job=self._job)
        except BaseException:
            self._pipe.close()
            raise
        finally:
            os.close(writing)
        self.leader = self._leader.pid
        self._followed: Task | None = None
        self._note, self._was_outlived = note, False
        self._ports: set[int] = set()
        self._seen: dict[int, Task] = {}
        """A process may leave its job's list before it has given its memory back."""
        self._members()
        memory.OURS.add(self._job)
        self.survivors: list[int] = []
        self.gone = threading.Event()
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), True)
        self._reading = threading.Lock()

    @property
    def _subject(self) -> Task:
        """The process that is measured: under a router, the child that serves the model."""
        return self._followed or self._real

    def _members(self) -> list[Task]:
        listed, before = {task.pid: task for task in self._job.members()}, self._seen
        for pid in listed.keys() - before.keys():
            self._note("process", pid=pid, start=listed[pid].start)
        self._seen = seen = {pid: task for pid, task in before.items() if not task.has_ended()} | listed
        return list(seen.values())

    def attend(self) -> None:
        in_background(self._pump)
        in_background(self._await_exit)

    def kill(self) -> None:
        self._job.kill()

    def stop(self, grace: float) -> None:
        if grace and not self.gone.is_set():
            with contextlib.suppress(OSError):
                line = jobs.python_line(_CTRL_C, str(self.leader))
                sender = jobs.start(line, os.environ, None, job=self._job, flags=subprocess.DETACHED_PROCESS)
                if sender.has_ended(grace) and not sender.status():
                    self.gone.wait(grace)
        self.kill()
        self.gone.wait(65)

    def flush(self) -> bool:
        """Forwards what the process has written so far; false at the end of its output."""
        with self._reading:
            waiting = DWORD()
            try:
                api.PeekNamedPipe(msvcrt.get_osfhandle(self._pipe.fileno()), None, 0, None, ctypes.byref(waiting), None)
            except (OSError, ValueError):
                return False
            if waiting.value:
                self._outbox.event("log", key=self.key, text=self._decoder.decode(self._pipe.read(waiting.value)))
            return True

    def _pump(self) -> None:
        while self.flush():
            time.sleep(0.02)  # an anonymous pipe cannot be waited for
            self._outbox.wait_for_room()
        with self._reading:
            self._pipe.close()

    def _await_exit(self) -> None:
        self._leader.has_ended(None)
        died, code = time.monotonic(), self._leader.status()
        self.survivors = _end_all(self._members)
        # Under Wine a port outlives its process for a moment, and the next boot or production may want it.
        wait_until(lambda: not any(map(tcp.listeners, tuple(self._ports))), 2, step=0.005)
        memory.OURS.discard(self._job)
        self.flush()
        missing = pe.missing_libraries(self._program, self._env) if code == _DLL_NOT_FOUND else []
        outlived = self._was_outlived and code == tasks.KILLED
        self._outbox.event("exit", key=self.key, t=died, code=code, missing=missing, outlived=outlived)
        self.gone.set()

    def look(self) -> None:
        """Notices a process that died behind a launcher that lives on."""
        self._members()
        if self._real.pid != self.leader and self._real.has_ended():
            self._was_outlived = self._was_outlived or not self._leader.has_ended()
            self.kill()

    def _listening(self, port: int) -> Task | None:
        """llama.cpp sets SO_REUSEADDR, with which Windows lets it share a taken address. That is not owning it."""
        ours, listeners = {task.pid: task for task in self._members()}, tcp.listeners(port)
        others = [each.address for each in listeners if each.pid not in ours]
        alone = (each for each in listeners if each.pid in ours and not tcp.overlaps(each.address, others))
        return next((ours[each.pid] for each in alone), None)

    def listener(self, port: int) -> int | None:
        """The pid of the one among its processes that listens on the port."""
        if found := self._listening(port):
            self._real = found
            self._ports.add(port)
        return found.pid if found else None

    def follow(self, port: int) -> int:
        """From now on, the one that listens on this port is measured."""
        self._followed = self._listening(port)
        return self._subject.pid

    def kill_listener(self, port: int) -> None:
        if found := self._listening(port):
            found.kill()

    def family(self) -> dict[str, int]:
        """How many processes it has, and the private bytes of all. Each console has a host, which is Windows' own."""
        members = []
        for task in self._job.members():
            with contextlib.suppress(OSError):
                if os.path.basename(task.executable()).lower() != "conhost.exe":
                    members.append(task.memory()["private"])
        return {"processes": len(members), "private": sum(members)}

    def describe(self) -> Json:
        """What it really runs, whichever folder of PATH gave a DLL. Its environment is the one that we gave it."""
        try:
            executable, modules = self._subject.executable(), self._subject.modules()
        except OSError:
            raise Refusal("harness-error", f"process {self._subject.pid} is gone") from None
        return {"exe": forward_slashes(executable), "mapped": sorted(map(forward_slashes, modules)), "env": self._env}

    def memory(self) -> dict[str, int]:
        """Windows does not say how much of a process is pinned or paged out."""
        with contextlib.suppress(OSError):
            return {"rss": self._subject.memory()["rss"]}
        return {}

    def usage(self, of_router: bool = False) -> dict[str, float]:
        """The CPU seconds of all its processes, and what the real one holds. Handles stand for open files."""
        task = self._real if of_router else self._subject
        sizes, handles = task.memory(), task.handles()
        held = {"peak": sizes["peak"], "private": sizes["private"], "threads": task.threads()}
        return {"cpu": sum(each.cpu for each in self._job.members()), **held, **({"files": handles} if handles else {})}

    def hold_to_one_core(self, is_held: bool) -> None:
        """It stays where Windows puts it, on both sides of a comparison."""

    def connections(self) -> list[Json]:
        """Windows counts a connection's traffic only once an administrator has asked it to."""
        return []

    def catch_up(self) -> None:
        """Sends its lines until now, and its death if that is under way."""
        if self._real.status() != _STILL_ACTIVE:
            self.gone.wait(1)
            self.look()
            self.stop(0)
        self.flush()


class Container(Child):
    def __init__(self, *_: object) -> None:
        raise ValueError("containers are run only on Linux hosts")


def find_image(engines: list[str], name: str, pull: bool) -> Json:
    raise Refusal("rig-unfit", f"the image {name} needs a Linux host; on Windows, give a `bin`, or use WSL as the host")


def remove_container(entry: Json) -> bool:
    """There never is one."""
    return True


def kill_children(token: str, notes: list[Json]) -> list[int]:
    """A dead agent's jobs end by themselves, but production must not start before their memory is free."""
    return _end_all(lambda: list(filter(None, (tasks.find(note["pid"], note["start"]) for note in notes))))
