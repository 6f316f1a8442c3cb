"""Production outlives the unit that ran us. The cgroups are real and our own; systemd is a stand-in."""

import contextlib
import errno
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from needs import require
from support import REPOSITORY, ending, eventually

from pytest_rig.agent.linux import systemd
from pytest_rig.core.outcomes import Cause


def mount_of(version):
    """Where the hierarchy is mounted in which systemd would track processes."""
    for line in Path("/proc/mounts").read_text().splitlines():
        _, folder, kind, options = line.split()[:4]
        if (kind == "cgroup2") if version == 2 else ("name=systemd" in options.split(",")):
            return Path(folder)
    return None


def members(cgroup):
    return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]


def stop_unit(cgroup):
    """As systemd does in the end, whatever a process's session or parent."""

    def kill_all():
        pids = members(cgroup)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    eventually(kill_all)


def remove(cgroup):
    """A killed process leaves the list of members before it has ended, and the cgroup is busy until then."""

    def is_gone():
        try:
            cgroup.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        return not cgroup.exists()

    stop_unit(cgroup)
    eventually(is_gone)


@pytest.fixture
def unit(sandbox, monkeypatch):
    """Makes a unit's cgroup, and a systemd with these facts. Everything in the cgroups is killed afterwards."""
    require(os.geteuid() != 0 and "making cgroups needs root")
    (sandbox / "tools").mkdir()
    for name in ("busctl", "systemctl"):
        fake = shlex.join([sys.executable, "-I", "-S", str(REPOSITORY / "tests/fakes/systemd.py")])
        (sandbox / "tools" / name).write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
        (sandbox / "tools" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{sandbox}/tools:{os.environ['PATH']}")
    slices = []

    def make(name="runner.service", *pids, version=2, obliges=True, bus="--system", **facts):
        mount = mount_of(version)
        if mount is None or not os.access(mount, os.W_OK):
            pytest.skip(f"this machine has no cgroup v{version} to write to")
        if version == 2 and mount_of(1) and Path("/run/systemd/system").exists():
            pytest.skip("systemd tracks this machine's processes in cgroup v1")
        slices.append(mount / f"rigtest{os.urandom(4).hex()}.slice")
        cgroup = slices[-1] / name
        cgroup.mkdir(parents=True)
        for pid in pids:
            (cgroup / "cgroup.procs").write_text(str(pid))
        scopes = str(slices[-1]) if obliges else None
        monkeypatch.setenv("FAKE_SYSTEMD", json.dumps({"scopes": scopes, "bus": bus, **facts}))
        return cgroup

    yield make
    for top in slices:
        for folder, _, _ in os.walk(top, topdown=False):
            remove(Path(folder))


def run_in(cgroup, rig):
    """Move a run's agent and its guardian into the cgroup, as if they had been started there."""
    agent = rig.session.hosts.connect(None).facts["pid"]
    guardian = Path(f"/proc/{agent}/task/{agent}/children").read_text().strip()
    for pid in (agent, guardian):
        (cgroup / "cgroup.procs").write_text(str(pid))
    return rig


@pytest.mark.parametrize("version", [1, 2])
def test_restored_production_outlives_the_unit(unit, production, bench, version):
    runner = unit(version=version)
    rig = run_in(runner, bench(production.table()))
    rig.session.take()
    rig.session.release()
    stop_unit(runner)
    assert (production.steps, production.is_up()) == (["stop", "start"], True)


def test_a_unit_that_is_killed_in_mid_run_leaves_the_guardian_to_restore(unit, production, bench):
    runner = unit()
    run_in(runner, bench(production.table())).session.take()
    stop_unit(runner)
    eventually(production.is_up)
    assert production.steps == ["stop", "start"]


def test_where_it_cannot_leave_the_unit_production_is_not_stopped(unit, production, bench):
    rig = run_in(unit(obliges=False), bench(production.table()))
    finding = ending(rig.session.take)
    rig.session.release()
    assert finding.cause is Cause.RIG_UNFIT
    assert "would end with runner.service, which it cannot leave (busctl: Call failed" in finding.message
    assert (production.steps, production.is_up(), rig.session.lease.problems) == ([], True, [])


def test_a_production_that_is_in_the_unit_already_is_no_reason_to_refuse(unit, production, bench):
    rig = run_in(unit("runner.service", *production.pids, obliges=False), bench(production.table()))
    rig.session.take()
    rig.session.release()
    assert (production.steps, production.is_up()) == (["stop", "start"], True)
    assert "will end with runner.service" in rig.session.lease.notes[0]


@pytest.mark.parametrize(
    ("name", "facts", "outcome"),
    [
        ("runner.service", {"Linger": "b true"}, "moved"),
        ("runner.service", {"Linger": "b false"}, "does not linger"),
        ("runner.service", {"Linger": "b false", "KillMode": "process"}, "stays"),
        ("runner.service", {"Linger": "b false", "KillMode": "mixed"}, "does not linger"),
        ("user@4242.service/runner.service", {"Linger": "b false"}, "moved"),
        ("session-3.scope", {"KillUserProcesses": "b false"}, "stays"),
        ("session-3.scope", {"KillUserProcesses": "b true", "Linger": "b true"}, "moved"),
        ("session-3.scope", {"KillUserProcesses": "b true"}, "does not linger"),
        ("session-3.scope", {"KillUserProcesses": "b true", "KillExcludeUsers": 'as 1 "uid 4242"'}, "stays"),
    ],
)
def test_an_ordinary_user_goes_through_a_manager_that_lasts(unit, monkeypatch, name, facts, outcome):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        cgroup = unit(name, process.pid, bus="--user", **facts)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: 4242)
            problem = systemd.leave_unit(process.pid, "production")
        assert members(cgroup) == ([] if outcome == "moved" else [process.pid])
    assert problem is None if outcome in ("moved", "stays") else outcome in problem
