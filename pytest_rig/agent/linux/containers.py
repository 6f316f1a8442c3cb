"""A process of ours in a container, through podman's or docker's command line.

It runs as this user, on the host's network, with our mark in its environment. So it is found, measured and killed
like any other process, and the floor never waits for an engine.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Callable

from ..threads import in_background, wait_until
from ..wire import KERNEL_CACHES, MARK, Json, Outbox, Refusal
from . import procfs
from .children import Child, kill_family, send

_ENGINE_TIMEOUT = 60
_ENGINE_FAILED = 125
_CREATION_SECONDS = 2
"""How long Docker's daemon is given to finish creating a container whose client has been killed."""
_LONGEST_LINE = 60_000
"""Bytes of one variable in an --env-file. Both engines stop reading at 64 KiB."""


def _ask(engine: str, *words: str, timeout: float | None = _ENGINE_TIMEOUT) -> subprocess.CompletedProcess[str]:
    """Run a command of the engine. If it cannot be run or hangs, that is returned as an ordinary failure."""
    argv = [engine, *words]
    try:
        return subprocess.run(argv, input="", capture_output=True, errors="replace", timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, _ENGINE_FAILED, "", str(error))


def _last_error_line(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2]


def find_image(engines: list[str], name: str, pull: bool) -> Json:
    """Describe an image from the first of the engines that has it. With `pull`, one that none has is fetched.

    Raises Refusal otherwise. If no engine answers at all, that is the reason given, since it may well have the image.
    """
    installed = [path for path in map(shutil.which, engines) if path]
    if not installed:
        raise Refusal("rig-unfit", f"{' or '.join(engines)} is not installed, and the image {name} needs it")
    for engine in installed:
        inspected = _ask(engine, "image", "inspect", "--", name)
        if inspected.returncode == 0:
            return _describe_image(engine, json.loads(inspected.stdout)[0])
    answers = {engine: _ask(engine, "images", "--quiet") for engine in installed}
    working = [engine for engine in installed if answers[engine].returncode == 0]
    silent = [
        f"{engine} does not answer: {_last_error_line(answers[engine])}"
        for engine in installed
        if engine not in working
    ]
    if not working:
        raise Refusal("rig-unfit", "; ".join(silent))
    if not pull:
        missing = f"{working[0]} has no image {name}; pull it, or set containers.pull = true"
        raise Refusal("wrong-build", "; ".join([missing, *silent]))
    pulled = _ask(working[0], "pull", "--", name, timeout=None)
    if pulled.returncode != 0:
        raise Refusal("wrong-build", f"the image {name} could not be pulled: {_last_error_line(pulled)}")
    return find_image(working[:1], name, pull=False)


def _describe_image(engine: str, inspected: Json) -> Json:
    """Return what we need to know of an image and of its engine, from the output of `image inspect`."""
    config = inspected.get("Config") or {}
    is_podman = "podman" in _ask(engine, "--version").stdout.lower()  # `docker` may be podman under another name
    if is_podman:
        is_rootless = os.getuid() != 0
    else:
        is_rootless = "name=rootless" in _ask(engine, "info", "--format={{json .SecurityOptions}}").stdout
    # An image that was built here has no digest from a registry.
    digests = inspected.get("RepoDigests") or [inspected.get("Digest") or inspected["Id"]]
    return {
        "engine": engine,
        "is_podman": is_podman,
        "is_rootless": is_rootless,
        "id": inspected["Id"].rpartition(":")[2],
        "digest": digests[0].rpartition("@")[2],
        "command": (config.get("Entrypoint") or []) + (config.get("Cmd") or []),
        "workdir": config.get("WorkingDir") or "/",
    }


def _csv_row(*fields: str) -> str:
    """Join the fields of --mount or --gpus. Both engines read those as CSV, so a comma in a path is safe."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()


def _gpu_options(image: Json, gpus: list[Json]) -> list[str]:
    """Return the options that give a container these cards and no others."""
    options = []
    amd_cards = [gpu for gpu in gpus if gpu["vendor"] == "amd"]
    if amd_cards and os.path.exists("/dev/kfd"):
        options.append("--device=/dev/kfd")
    for card in amd_cards:
        # Not the whole of /dev/dri: Vulkan would use every card there.
        for node in sorted(os.listdir(f"{card['folder']}/drm")):
            if node.startswith(("card", "renderD")):
                options.append(f"--device=/dev/dri/{node}")
    nvidia_uuids = [gpu["uuid"] for gpu in gpus if gpu["vendor"] == "nvidia"]
    if not nvidia_uuids:
        options.append("--env=NVIDIA_VISIBLE_DEVICES=void")  # an image asks for all, and a runtime may oblige
    elif image["is_podman"]:
        options += [f"--device=nvidia.com/gpu={uuid}" for uuid in nvidia_uuids]
    else:
        options += ["--gpus", _csv_row(f"device={','.join(nvidia_uuids)}")]
    return options


def _user_options(image: Json) -> list[str]:
    """Return the options that run a container as this user, with the groups that open a GPU."""
    options = ["--userns=host"]  # Docker's userns-remap and podman's `userns` setting would make it another user
    if not image["is_rootless"]:
        groups = [f"--group-add={group}" for group in os.getgroups()]
        return [*options, f"--user={os.getuid()}:{os.getgid()}", *groups]
    options.append("--user=0:0")  # root in a rootless container is this user outside it
    if image["is_podman"] and shutil.which("crun"):
        options.append("--group-add=keep-groups")
    return options


def _limit_options() -> list[str]:
    """Return podman's options for the limits on files and processes that a native process would have.

    Docker gets none: its containers inherit the daemon's limits, and a rootless daemon could not raise those to ours.
    """
    pid_max = int(procfs.read("/proc/sys/kernel/pid_max") or 32768)  # podman lowers its own limit to this

    def capped(limit: int) -> int:
        return pid_max if limit < 0 else min(limit, pid_max)  # "unlimited" is negative

    soft_files, hard_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_processes, hard_processes = resource.getrlimit(resource.RLIMIT_NPROC)
    return [
        f"--ulimit=nofile={soft_files}:{hard_files}",
        f"--ulimit=nproc={capped(soft_processes)}:{capped(hard_processes)}",
    ]


def _mount_options(mounts: dict[str, bool]) -> list[str]:
    """Return the options that mount each existing path at the same path. `mounts` says which are writable."""
    options = []
    for path, is_writable in sorted(mounts.items()):
        if os.path.exists(path):
            fields = ["type=bind", f"source={path}", f"target={path}"]
            if not is_writable:
                fields.append("readonly")
            options += ["--mount", _csv_row(*fields)]
    return options


def _kernel_cache(state_folder: str) -> str:
    """Return this user's lasting folder for compiled kernels, and make it if need be.

    A container's own files go when it does, so without this each boot would compile its kernels again.
    """
    folder = os.path.join(state_folder, f"kernels-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():  # all users may write in the state folder
        raise Refusal("rig-unfit", f"{folder} is not a folder of this user's own; remove it")
    return folder


def _fits_env_file(variable: str, value: str) -> bool:
    """Tell whether the engine would read a variable back unchanged from a line of an --env-file."""
    return "\n" not in value and "\r" not in value and len(os.fsencode(variable + value)) < _LONGEST_LINE


def _write_env_file(descriptor: int, env: dict[str, str]) -> None:
    """Write variables into a pipe as an --env-file has them, and close it."""
    with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as pipe:  # the engine may have given up
        for variable, value in env.items():
            pipe.write(os.fsencode(f"{variable}={value}\n"))


def run_line(spec: Json, name: str, argv: list[str], passed_on: list[str]) -> list[str]:
    """Return the engine's command that runs `argv` in a container called `name`.

    The engine reads the container's variables from its standard input, and takes those in `passed_on` from its own
    environment. Every user could read them in a command line, and Docker's snap may not open a file of ours.
    """
    image = spec["image"]
    words = [image["engine"]]
    if image["is_podman"] and os.path.isdir("/sys/fs/cgroup/unified") and shutil.which("runc"):
        words.append("--runtime=runc")  # crun refuses cgroups in hybrid mode
    words += ["run", f"--name={name}", "--label=pytest-rig", "--pull=never", "--network=host", "--sig-proxy=false"]
    if image["is_podman"]:
        words += _limit_options()
    else:
        words.append("--log-driver=none")
    words += ["--no-healthcheck", "--security-opt=label=disable"]
    words += [*_user_options(image), *_gpu_options(image, spec["gpus"])]
    words += ["--env-file=/dev/stdin", *(f"--env={variable}" for variable in passed_on)]
    words += _mount_options(spec["mounts"])
    return [*words, *spec["args"], f"--entrypoint={argv[0]}", image["id"], *argv[1:]]


def _kill_monitor(name: str) -> None:
    """Kill podman's monitor of a container, and the runtime's process below it.

    If its client is killed just as it starts them, podman forgets both, and they wait for good. Neither has our mark.
    """
    for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        argv = procfs.read(f"/proc/{pid}/cmdline").split(b"\0")
        monitor = procfs.stat(pid) if argv[0].endswith(b"conmon") and name.encode() in argv else None
        if monitor:
            kill_family({pid: monitor.start}, f"{MARK}={name}/")


def remove_container(entry: Json, *, may_be_unborn: bool = True) -> bool:
    """Remove the container of a journal's entry, by the name that only we gave it. Tells whether it is surely gone.

    `may_be_unborn` says that its client may have been killed while the container was being created. Docker's daemon
    then goes on, and denies all knowledge of the container until it has finished.
    """
    words = ["rm", "--force", "--volumes"]
    if entry["is_podman"]:
        words.append("--time=0")
    patience = _CREATION_SECONDS if may_be_unborn and not entry["is_podman"] else 0
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        done = _ask(entry["engine"], *words, entry["name"])
        if may_be_unborn and entry["is_podman"]:
            _kill_monitor(entry["name"])
        said = done.stderr.lower()
        if "no such container" in said:
            if waited >= patience:
                return True
        elif "already in progress" in said and waited < _ENGINE_TIMEOUT:  # the clean-up races with the client's exit
            patience = 0
        else:
            return done.returncode == 0
        time.sleep(0.2)


def _is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


class Container(Child):
    """A child whose leader is the engine's client, and whose real process is inside a container."""

    def __init__(
        self,
        key: str,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        token: str,
        note: Callable[..., None],
        outbox: Outbox,
        spec: Json,
    ) -> None:
        """Start it. `spec` has what `run_line` reads, the host's `state` folder, and a `fifo` to make or None."""
        image = spec["image"]
        name = f"pytest-rig-{token}-{key.rpartition('#')[2]}"
        self._entry = {"engine": image["engine"], "is_podman": image["is_podman"], "name": name}
        self._note = note
        self._killed_by_us = False
        if spec["fifo"]:
            os.mkfifo(spec["fifo"])
        kernels = _kernel_cache(spec["state"])
        self._mounts = {**spec["mounts"], kernels: True}
        env = {**dict.fromkeys(KERNEL_CACHES, kernels), **env}
        in_file = {variable: value for variable, value in env.items() if _fits_env_file(variable, value)}
        others = {variable: value for variable, value in env.items() if variable not in in_file}
        line = run_line({**spec, "mounts": self._mounts}, name, argv, [MARK, *others])

        note("container", **self._entry)
        reading, writing = os.pipe()
        in_background(_write_env_file, writing, in_file)
        try:
            super().__init__(key, line, {**os.environ, **others}, cwd, token, note, outbox, stdin=reading)
        finally:
            os.close(reading)

    def members(self) -> list[procfs.Stat]:
        """Return its processes inside the container, without the engine's client and helpers."""
        inside = []
        for member in super().members():
            with contextlib.suppress(OSError):
                # A client from a snap has a root of its own too, but stays in the leader's session.
                if not os.path.samefile(f"/proc/{member.pid}/root", "/") and member.session != self.leader:
                    inside.append(member)
        return inside

    def kill(self) -> None:
        """Kill the process inside directly, so that its memory is free at once, and then the client."""
        self._killed_by_us = True
        if self.port_owner:
            send([self.port_owner], signal.SIGKILL)
        super().kill()

    def end_wrapper(self) -> None:
        """Do nothing: the client is about to exit by itself, with the status of the process inside."""

    def catch_up(self) -> None:
        """As for any child, but if the process inside is dying, first give the client time to report how."""
        owner = self.port_owner
        if owner and (not procfs.is_running(owner.pid, owner.start) or procfs.is_doomed(self.pid)):
            self.gone.wait(_ENGINE_TIMEOUT)
        super().catch_up()

    def exit_facts(self, code: int) -> Json:
        """Remove the container, and return the exit's `code` and whether the OOM killer caused it."""
        oom = super().exit_facts(code)["oom"] and not self._killed_by_us
        if code == 128 + signal.SIGKILL and not self._killed_by_us and not oom:
            oom = self._engine_says("OOMKilled")
        if remove_container(self._entry, may_be_unborn=code < 0 and self.pid == self.leader):
            self._note("removed", name=self._entry["name"])
        self.survivors = kill_family({self.leader: self.start}, self._mark)
        if code > 128:  # the engine reports signal N as 128 + N, and we as -N
            code = 128 - code
        return {"code": code, "oom": oom}

    def _engine_says(self, state: str) -> bool:
        """Ask the engine whether the container is in a state, such as "Running"."""
        words = ["container", "inspect", "--format={{.State." + state + "}}", self._entry["name"]]
        return _ask(self._entry["engine"], *words).stdout.strip() == "true"

    def describe(self) -> Json:
        """As for any child, and what the container shares with the host. Waits for a container that is starting.

        `root` is where the host sees the container's files, and `unshared` lists the mounts that show other files
        than ours. Raises Refusal if the process has ended, or runs where we cannot find it.
        """
        if self.pid == self.leader:
            self.pid = self._first_process()
        pid = self.measured_pid
        root = f"/proc/{pid}/root"
        unshared = [path for path in self._mounts if os.path.exists(path) and not _is_same_file(path, root + path)]
        has_our_network = _is_same_file("/proc/self/ns/net", f"/proc/{pid}/ns/net")
        described = super().describe()  # last, since it raises if the process has gone meanwhile
        return {**described, "root": root, "unshared": unshared, "has_our_network": has_our_network}

    def _first_process(self) -> int:
        """Wait for a process to appear in the container, and return its pid."""
        deadline = time.monotonic() + _ENGINE_TIMEOUT
        was_running = False
        while time.monotonic() < deadline:
            wait_until(lambda: self.gone.is_set() or self.members(), 2, step=0.05)
            inside = self.members()
            if inside:
                return inside[0].pid
            if self.gone.is_set():
                raise Refusal("harness-error", "the container has ended")
            is_running = self._engine_says("Running")
            if is_running and was_running:
                problem = "its container's process cannot be found on this host, so no floor could guard it"
                fix = "use an engine that runs containers on this host, as this user, and not in a virtual machine"
                raise Refusal("rig-unfit", f"{problem}; {fix}")
            was_running = is_running
        raise Refusal("rig-unfit", f"its container did not start in {_ENGINE_TIMEOUT} s")
