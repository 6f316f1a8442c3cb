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
import subprocess
from collections.abc import Callable

from ..wire import MARK, Json, Outbox, Refusal
from . import procfs
from .children import Child, kill_family, send

_ENGINE_TIMEOUT = 60
_ENGINE_FAILED = 125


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
        inspected = _ask(engine, "image", "inspect", name)
        if inspected.returncode == 0:
            return _describe_image(engine, json.loads(inspected.stdout)[0])
    answers = {engine: _ask(engine, "images", "--quiet") for engine in installed}
    working = [engine for engine in installed if answers[engine].returncode == 0]
    if not working:
        raise Refusal("rig-unfit", f"{installed[0]} does not answer: {_last_error_line(answers[installed[0]])}")
    if not pull:
        raise Refusal("wrong-build", f"{working[0]} has no image {name}; pull it, or set containers.pull = true")
    pulled = _ask(working[0], "pull", name, timeout=None)
    if pulled.returncode != 0:
        raise Refusal("wrong-build", f"the image {name} could not be pulled: {_last_error_line(pulled)}")
    return find_image(working[:1], name, pull=False)


def _describe_image(engine: str, inspected: Json) -> Json:
    """Return what we need to know of an image and of its engine, from the output of `image inspect`."""
    config = inspected.get("Config") or {}
    is_podman = "podman" in _ask(engine, "--version").stdout.lower()  # `docker` may be podman under another name
    is_rootless = os.getuid() != 0 and (is_podman or "rootless" in _ask(engine, "info").stdout)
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
    if not image["is_rootless"]:
        groups = [f"--group-add={group}" for group in os.getgroups()]
        return [f"--user={os.getuid()}:{os.getgid()}", *groups]
    options = ["--user=0:0"]  # root in a rootless container is this user outside it
    if image["is_podman"] and shutil.which("crun"):
        options.append("--group-add=keep-groups")
    return options


def _limit_options() -> list[str]:
    """Return the options that give a container the limits on files and processes that a native process would have."""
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


def run_line(spec: Json, name: str, argv: list[str], env: dict[str, str], env_file: str) -> list[str]:
    """Write `env_file`, and return the engine's command that runs `argv` in a container called `name`.

    Variables go through the file because every user of the host can read a command line.
    """
    image = spec["image"]
    words = [image["engine"]]
    if image["is_podman"] and os.path.isdir("/sys/fs/cgroup/unified") and shutil.which("runc"):
        words.append("--runtime=runc")  # crun refuses cgroups in hybrid mode
    words += ["run", f"--name={name}", "--label=pytest-rig", "--pull=never", "--network=host", "--sig-proxy=false"]
    if not image["is_podman"]:
        words.append("--log-driver=none")
    words += ["--no-healthcheck", "--security-opt=label=disable"]
    words += [*_user_options(image), *_limit_options(), *_gpu_options(image, spec["gpus"])]
    words.append(f"--env-file={env_file}")
    with open(env_file, "w", encoding="utf-8", errors="surrogateescape") as file:
        for variable, value in env.items():
            if "\n" in value:  # which such a file cannot hold
                words.append(f"--env={variable}={value}")
            else:
                file.write(f"{variable}={value}\n")
    words += _mount_options(spec["mounts"])
    return [*words, *spec["args"], f"--entrypoint={argv[0]}", image["id"], *argv[1:]]


def remove_container(entry: Json) -> bool:
    """Remove the container of a journal's entry, by the name that only we gave it. Tells whether it is surely gone."""
    words = ["rm", "--force", "--volumes"]
    if entry["is_podman"]:
        words.append("--time=0")
    done = _ask(entry["engine"], *words, entry["name"])
    return done.returncode == 0 or "no such container" in done.stderr.lower()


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
        image = spec["image"]
        name = f"pytest-rig-{token}-{key.rpartition('#')[2]}"
        self._entry = {"engine": image["engine"], "is_podman": image["is_podman"], "name": name}
        self._note = note
        self._killed_by_us = False
        env_file = os.path.join(spec["scratch"], f"{name}.env")
        line = run_line(spec, name, argv, {**env, MARK: f"{token}/{key}/"}, env_file)
        note("container", **self._entry)
        super().__init__(key, line, dict(os.environ), cwd, token, note, outbox)

    def members(self) -> list[procfs.Stat]:
        """Return its processes inside the container, without the engine's client and helpers."""
        our_namespace = os.readlink("/proc/self/ns/mnt")
        inside = []
        for member in super().members():
            with contextlib.suppress(OSError):
                # A rootless client has a mount namespace of its own too, but stays in the leader's session.
                if os.readlink(f"/proc/{member.pid}/ns/mnt") != our_namespace and member.session != self.leader:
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
            words = ["container", "inspect", "--format={{.State.OOMKilled}}", self._entry["name"]]
            oom = _ask(self._entry["engine"], *words).stdout.strip() == "true"
        if remove_container(self._entry):
            self._note("removed", name=self._entry["name"])
        self.survivors = kill_family({self.leader: self.start}, self._mark)
        if code > 128:  # the engine reports signal N as 128 + N, and we as -N
            code = 128 - code
        return {"code": code, "oom": oom}

    def describe(self) -> Json:
        """As for any child, with the `root` below which the host sees the container's files."""
        return {**super().describe(), "root": f"/proc/{self.measured_pid}/root"}
