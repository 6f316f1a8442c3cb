"""Keeps production from ending with the systemd unit that runs us, such as a CI runner's or a timer's.

When a unit stops, systemd kills every process in its cgroup, whatever its session or parent. A process can leave
only by being moved to another cgroup. We ask systemd for that, as a new scope: it owns the tree of cgroups, and under
cgroup v2 the kernel lets no ordinary user move a process out of a system unit. Root asks the system's manager.
Anybody else asks their own, which has the system's manager make the move where it may not.

Where no scope can be had, the run is refused before production stops, except in three cases:

- The unit has `KillMode=process` or `none`, and so kills neither production nor the guardian.
- `start` only hands production over to a manager, such as `systemctl` or a detached `docker`.
- Production is in the agent's cgroup already, as when both are in one container.

In the last two the guardian ends with the unit, and `pytest-rig recover` must then restore production.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess

from ..threads import wait_until
from ..wire import Refusal
from . import host, procfs

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_USER_MANAGER = re.compile(r"user@\d+\.service")
_LOGIN_SESSION = re.compile(r"session-\w+\.scope")
_PATIENCE = 10
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"
"""The kernel gives its first namespace this fixed number."""

_HANDS_OVER = re.compile(
    r"""
    (sudo (\ -\w+)* \ )? (\S*/)?
    ( (systemctl | service | supervisorctl | kubectl | cd | sleep) \ .*
    | docker (-compose | \ compose | \ container)? (\ .*)? \ (start | restart | unpause) (\ .*)?
    | docker (-compose | \ compose | \ container)? (\ .*)? \ (run | up) (\ .*)? \ (-d | --detach | --wait) (\ .*)?
    )
    """,
    re.VERBOSE,
)
"""A command that leaves no process behind: at most, it has a daemon start one. Podman has no daemon."""


def cgroup_path(membership: str) -> str:
    """Return the cgroup by which systemd tracks a process, given the text of its /proc/PID/cgroup.

    That is the one in the hierarchy named "systemd" under cgroup v1, and the only one under v2. A hybrid has both.
    """
    paths = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        paths[controllers] = path
    v1_path = paths.get("name=systemd", "/")
    return v1_path if v1_path != "/" else paths.get("", "/")


def unit_of(path: str) -> str | None:
    """Return the service that a cgroup belongs to, or else its login session. None if it belongs to neither."""
    names = path.split("/")
    for name in reversed(names):
        if name.endswith(".service") and not _USER_MANAGER.fullmatch(name):
            return name
    for name in names:
        if _LOGIN_SESSION.fullmatch(name):
            return name
    return None


def only_hands_over(command: str) -> bool:
    """Tell whether a shell command is known to do no more than ask a service manager to start something."""
    if re.search(r"`|\$\(", command):
        return False
    without_redirections = re.sub(r"\d?>&\d", "", command)
    for part in re.split(r"[;&|\n]+", without_redirections):
        words = " ".join(part.split())
        if words and not _HANDS_OVER.fullmatch(words):
            return False
    return True


def prepare_restore(guardian: int, start: str, port: int) -> None:
    """Move the guardian out of our unit, and so prove that production's `start` can be moved out too.

    Raises Refusal if it cannot be, and the production that now listens on `port` would come back bound to our unit.
    """
    problem = leave_unit(guardian, "guardian")
    if problem is None or only_hands_over(start) or _listens_in_our_cgroup(port):
        return
    raise Refusal(
        "rig-unfit",
        f"production was left running: once restored, it would end with {problem}. Make `start` a plain `systemctl` "
        f"or `docker` command, or as an ordinary user run `loginctl enable-linger {os.geteuid()}`",
    )


def leave_unit(pid: int, purpose: str) -> str | None:
    """Move a process of ours to a scope of its own, if it is in a service or in a login session that will be killed.

    Returns None if the process will now outlive its unit. Otherwise returns the unit's name and what went wrong.
    """
    path = _cgroup_of(pid)
    unit = unit_of(path)
    if unit is None:
        return None
    if _LOGIN_SESSION.fullmatch(unit) and not _logout_kills():
        return None
    try:
        _move_to_new_scope(pid, purpose, path)
    except OSError as error:
        if _spares_leftovers(unit, path):
            return None
        return f"{unit}, which it cannot leave ({error})"
    return None


def _cgroup_of(pid: int) -> str:
    return cgroup_path(os.fsdecode(procfs.read(f"/proc/{pid}/cgroup")))


def _move_to_new_scope(pid: int, purpose: str, path: str) -> None:
    """Have systemd move a process from the cgroup `path` to a new scope. Raises OSError unless it has arrived."""
    is_root = os.geteuid() == 0
    if os.readlink("/proc/self/ns/pid") != _HOSTS_PID_NAMESPACE and procfs.read("/proc/1/comm") != b"systemd\n":
        raise OSError("we are in a container, so systemd would take our pid for another process's")
    # A user's manager ends with their last login, unless it lingers. If it runs us, it at least outlives our unit.
    if not is_root and not _USER_MANAGER.search(path) and not _user_lingers():
        raise OSError("this user's own systemd does not linger")
    scope = f"pytest-rig-{purpose}-{os.urandom(4).hex()}.scope"
    # The arguments: a name, what to do about conflicts, one property (an array of one pid), and no further units.
    arguments = ["ssa(sv)a(sa(sv))", scope, "fail", "1", "PIDs", "au", "1", str(pid), "0"]
    _ask("busctl", "--system" if is_root else "--user", "call", *_MANAGER, "StartTransientUnit", *arguments)
    # The call only queues a job, and that may still fail.
    if not wait_until(lambda: _cgroup_of(pid).endswith(f"/{scope}"), _PATIENCE):
        raise OSError(f"systemd did not move it to {scope}")


def _ask(*argv: str) -> str:
    """Run one of systemd's tools and return its output. Raises OSError if it is missing, fails or hangs."""
    env = dict(os.environ)
    env.setdefault("XDG_RUNTIME_DIR", f"/run/user/{os.geteuid()}")  # it holds the user's bus; a system unit lacks it
    try:
        done = subprocess.run(argv, env=env, input="", capture_output=True, errors="replace", timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise OSError(f"{argv[0]} did not answer") from None
    if done.returncode:
        raise OSError(f"{argv[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


def _logind_property(name: str, below: str = "", interface: str = "Manager") -> list[str]:
    """Return the words in which busctl gives a property of logind, after its type. Empty if logind does not say."""
    place = [f"/org/freedesktop/login1{below}", f"org.freedesktop.login1.{interface}"]
    try:
        answer = _ask("busctl", "--system", "get-property", "org.freedesktop.login1", *place, name)
    except OSError:
        return []
    return shlex.split(answer)[1:]


def _user_lingers() -> bool:
    return _logind_property("Linger", f"/user/_{os.geteuid()}", "User") == ["true"]


def _logout_kills() -> bool:
    """Tell whether logind kills what is left of this user's session at logout: see logind.conf(5)."""
    name = host.user()
    excluded = _logind_property("KillExcludeUsers")[1:]  # a list begins with its length
    if name in (excluded or ["root"]):
        return False
    only = _logind_property("KillOnlyUsers")[1:]
    if only:
        return name in only
    return _logind_property("KillUserProcesses") == ["true"]


def _spares_leftovers(unit: str, path: str) -> bool:
    """Tell whether stopping the unit kills at most its main process, as is so for sshd's: see systemd.kill(5)."""
    manager = "--user" if _USER_MANAGER.search(path) else "--system"
    try:
        answer = _ask("systemctl", manager, "show", "--property=KillMode", "--", unit)
    except OSError:
        return False
    return answer in ("KillMode=process", "KillMode=none")


def _listens_in_our_cgroup(port: int) -> bool:
    """Tell whether production is in our cgroup already, as in a container, so that a restore leaves it as it was."""
    listeners = {found.inode for found in procfs.sockets_on(port) if found.listening}
    ours = _cgroup_of(os.getpid())
    return any(_cgroup_of(pid) == ours and listeners.intersection(procfs.sockets_of(pid)) for pid in procfs.pids())
