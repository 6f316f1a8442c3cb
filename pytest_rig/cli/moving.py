"""What `upgrade` and `rollback` share."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import signal
from collections.abc import Callable

from pytest_rig.cli.rig_options import hosts_of, rigs_of
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.report.digest import printable
from pytest_rig.tools.upgrade import log
from pytest_rig.tools.upgrade.switching import Ending, Outcome, Switching, holding, link_states
from pytest_rig.tools.upgrade.trust import Switch

_LEAST_WAIT = 5
"""Seconds for the agents of the run that has just ended to let go of the rig."""


def say(text: str) -> None:
    """Print a line of progress. A closed terminal or a full disk must not end a switch half way."""
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)


def one_rig(args: argparse.Namespace) -> RigConfig:
    rigs = rigs_of(args)
    if len(rigs) > 1:
        raise InputError("give one rig at a time, as each has a production of its own")
    return rigs[0]


def interrupt_on_termination() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that we clean up. One that is ignored, as under nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def note(rig: RigConfig, entry: log.Entry) -> None:
    """Add to the list of upgrades. Failing at that is no reason to hide what happened to production."""
    try:
        log.append(rig.file.parent, entry)
    except OSError as error:
        say(f"this is missing from `pytest-rig history`, as {log.LOG} cannot be written: {error.strerror}")


def move_production(rig: RigConfig, choose: Callable[[Hosts], Switch], wait: float) -> tuple[Switch, Ending]:
    """Lock the rig, and make the switch that `choose` then returns. Raises RigFault if that could not begin."""
    with hosts_of(rig) as hosts:
        with holding(hosts, max(wait, _LEAST_WAIT), say) as lease:
            for line in lease.notes:
                say(line)
            switch = choose(hosts)
            ending = Switching(lease, switch, say).run()
            has_lost_a_host = any(link.lost for link in hosts.links.values())
        if lease.problems and not ending.alarm:
            ending = dataclasses.replace(ending, alarm=lease.problems[0].message)
    if has_lost_a_host:
        ending = _ending_after_recovery(rig, switch, ending)
    return switch, ending


def _ending_after_recovery(rig: RigConfig, switch: Switch, ending: Ending) -> Ending:
    """Connect anew, and see how the switch really ended. A lost agent may have kept its part, or undone it."""
    say("a connection was lost; waiting for the rig to settle")
    try:
        with hosts_of(rig) as hosts, holding(hosts, rig.timeouts.clean_up, say):
            trusted = link_states(hosts)[rig.server.host].trusted
    except RigFault as fault:
        return dataclasses.replace(ending, alarm=f"the rig may not be wholly on one build: {fault.finding.message}")
    if trusted is None or trusted.id != switch.id:
        return Ending(Outcome.WENT_BACK, problem=ending.problem or "a connection was lost")
    outcome = Outcome.SWITCHED if ending.seconds else Outcome.LINK_MOVED
    return Ending(outcome, seconds=ending.seconds)
