"""Run a command, such as a build, under a rig's floor for this machine's memory.

Production keeps running. If free memory falls below the floor, the command is killed with all that it started.
Unless CMAKE_BUILD_PARALLEL_LEVEL is set, it is set to as many jobs as fit above the floor.

The floor is the rig's host_floor, or the floor of a process here that uses host memory if that is higher. A job is
taken to need 2 GiB. The status is 1 if memory is below the floor, at the start or later.
"""

from __future__ import annotations

import argparse
import os
import sys

from pytest_rig.cli.rig_options import add_rig_options, hosts_of, rigs_of
from pytest_rig.config.units import GIB
from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.devices import Device
from pytest_rig.hosts.processes import Process
from pytest_rig.plan.commands import Command

_MEMORY_PER_JOB = 2 * GIB
"""What we allow for one compiler. The floor still holds if one takes more."""
_THIS_MACHINE = Device(host=None)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="the command and its arguments, after --")


def run(args: argparse.Namespace) -> int:
    """Return the command's exit status. Raises RigFault if the floor was breached, before or during the command."""
    rigs = rigs_of(args)
    if len(rigs) != 1:
        raise InputError("--rig must name one rig, whose floor is to guard the command")
    with hosts_of(rigs[0]) as hosts:
        agent = hosts.connect(None).agent
        floor = _host_memory_floor(hosts)
        agent.watch([{"name": _THIS_MACHINE.name, "gpu": None, "unified": False, "unified_gpus": []}])
        free = agent.arm({_THIS_MACHINE.name: floor})[_THIS_MACHINE.name]

        env = dict(os.environ)
        if not env.get("CMAKE_BUILD_PARALLEL_LEVEL"):
            env["CMAKE_BUILD_PARALLEL_LEVEL"] = str(jobs_that_fit(free - floor, len(os.sched_getaffinity(0))))
        process = hosts.processes.start(Command("command", None, args.command, env), cwd=os.getcwd())
        _show_output_until_exit(process)
        hosts.alarm.check()
    assert process.exit_code is not None
    if process.exit_code < 0:
        return 128 - process.exit_code  # a signal, as a shell reports it
    return process.exit_code


def jobs_that_fit(spare_bytes: int, cores: int) -> int:
    """Return how many compilers to run at once: at least one, and at most one a core."""
    return max(1, min(cores, spare_bytes // _MEMORY_PER_JOB))


def _host_memory_floor(hosts: Hosts) -> int:
    """Return `host_floor`, or the higher `floor` of a process here that has no card with memory of its own."""
    rig = hosts.rig
    floors = [rig.host_floor]
    for process in rig.owned_on(None):
        if _THIS_MACHINE in hosts.devices.of(process):
            floors.append(rig.floor if process.floor is None else process.floor)
    return max(floors)


def _show_output_until_exit(process: Process) -> None:
    """Copy the process's output to ours, until it has exited or its agent is lost."""
    has_ended = False
    while not has_ended:
        has_ended = process.exited.wait(0.2) or process.link.lost is not None
        sys.stdout.write(process.take_output())
        sys.stdout.flush()
