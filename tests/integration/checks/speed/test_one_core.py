"""Both sides of a speed comparison on the same core."""

import os

import pytest

from pytest_rig import InputError, RigFault, speed
from pytest_rig.checks.speed.one_core import wants_one_core
from pytest_rig.checks.speed.workload import Stopwatch
from pytest_rig.core.outcomes import Cause

SMALL = 'unset = "-ts"\nperf = { prefill = [32], generated = 16, repeats = 1, pairs = 2 }\n'
ALONE, WITH_A_WORKER = SMALL + "workers = []\n", SMALL + 'workers = [{ name = "w1" }]\n'
OURS = os.sched_getaffinity(0)


def cores_of(server):
    pids = [process.pid for process in server.deployment.processes.values()]
    return set().union(*(os.sched_getaffinity(int(each)) for pid in pids for each in os.listdir(f"/proc/{pid}/task")))


@pytest.mark.parametrize(
    ("rig", "changes", "is_held"),
    [
        (ALONE, {}, True),
        (ALONE, {"one_core": False}, False),
        (WITH_A_WORKER, {}, False),
        (WITH_A_WORKER, {"one_core": True}, True),
        (WITH_A_WORKER, {"one_core": True, "together": False}, True),
    ],
)
def test_the_sides_are_held_only_while_they_are_timed(bench, monkeypatch, rig, changes, is_held):
    b, time, seen = bench(rig), Stopwatch.time, {}

    def watched(watch, request):
        seen[watch.server.deployment.number] = cores_of(watch.server)
        time(watch, request)

    monkeypatch.setattr(Stopwatch, "time", watched)
    run = speed(b.rig, **changes)
    assert list(seen.values()) == [{max(OURS)} if is_held else OURS] * 4
    assert any("perf.one_core" in note for note in run.notes) == is_held
    assert cores_of(b.serve("baseline")) == OURS, "a boot that outlives the comparison has its cores back"


@pytest.mark.parametrize("args", ["-t 2", "-tb 2", "--threads-draft 2"])
def test_a_launch_with_more_threads_keeps_its_cores(bench, args):
    b = bench(ALONE + f'variants.candidate.args = "{args}"')
    assert not wants_one_core(b.rig.config.perf, [b.rig.plan("baseline"), b.rig.plan("candidate")])
    with pytest.raises(InputError, match=r"perf\.one_core: server must then run with -t 1"):
        speed(b.rig, one_core=True)


def test_a_death_while_held_keeps_its_cause(bench, monkeypatch):
    b, time = bench(ALONE), Stopwatch.time

    def dies(watch, request):
        os.kill(watch.server.pid, 11)
        time(watch, request)

    monkeypatch.setattr(Stopwatch, "time", dies)
    with pytest.raises(RigFault) as raised:
        speed(b.rig)
    assert raised.value.finding.cause is Cause.SERVER_DIED
