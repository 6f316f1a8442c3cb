"""Moves production from one build to another on all its hosts, or leaves it on the old one on all of them.

Each agent undoes its own part unless it is told to keep it. The host that runs production's commands is told first.
Until then a kill takes every host back. After it production runs the new build and is left alone, so the worst that a
kill leaves is another host's link that has gone back, which `settle` moves forward again.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from pydantic import ValidationError

from pytest_rig.agent.switching import SECONDS_FOR_A_START
from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.link import Link
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.lease import Lease
from pytest_rig.runtime.preflight import connect, raise_problems
from pytest_rig.tools.upgrade.checking import ask_production, check_production, require_tested_files, running_as
from pytest_rig.tools.upgrade.sides import link_on, production_launch
from pytest_rig.tools.upgrade.trust import Build, Switch, host_key

Say = Callable[[str], None]

_SECONDS_TO_UNDO = SECONDS_FOR_A_START + 2
"""For an agent to move its link back, once it has given us up."""
_LEAST_PATIENCE = 30
"""Seconds for which a production that was started may be deaf, however quickly it booted in the test."""


class Outcome(StrEnum):
    SWITCHED = "switched"
    LINK_MOVED = "link moved"
    """Production was not started by us: it was down, or the rig has no `stop` and `start`."""
    WENT_BACK = "went back"


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    problem: str = ""
    """Why it went back."""
    alarm: str = ""
    """What is still wrong with the rig."""
    seconds: float = 0.0
    """From production's stop until it was healthy on the new build; 0 if it never was."""


@dataclass(frozen=True)
class LinkState:
    """One host's link, and the switches that are written down beside it."""

    path: str
    target: str | None
    can_be_moved: bool
    trusted: Switch | None
    undone: Switch | None


def link_states(hosts: Hosts) -> dict[str | None, LinkState]:
    """The state of the link on each host that runs a process of the rig. Empty for a rig that has no link."""
    states = {}
    for host, connection in hosts.links.items():
        link = link_on(hosts.rig, host)
        if link and hosts.rig.owned_on(host):
            path = connection.path(link)
            found = connection.agent.describe_link(path)
            switches = [_switch_in(found[name], path, name) for name in ("trusted", "undone")]
            states[host] = LinkState(path, found["target"], found["can_be_moved"], *switches)
    return states


def _switch_in(content: Json | None, link: str, name: str) -> Switch | None:
    try:
        return None if content is None else Switch.model_validate(content)
    except ValidationError:
        raise InputError(f"the hidden file *.{name}.json beside {link} is damaged; remove it") from None


def can_restart(rig: RigConfig) -> bool:
    return bool(rig.production and rig.production.stop)


@contextlib.contextmanager
def holding(hosts: Hosts, wait: float, say: Say, *, forget: bool = False) -> Iterator[Lease]:
    """Lock the rig, and finish whatever an earlier run or switch left. The lease's notes say what that was."""
    raise_problems(connect(hosts))
    if hosts.rig.upgrade.link:
        for connection in hosts.links.values():
            connection.agent.finish_abandoned()
    lease = Lease(hosts, say)
    lease.lock(wait, forget=forget)
    try:
        settle(lease)
        yield lease
    finally:
        lease.release()


def settle(lease: Lease) -> None:
    """Bring every host, and production's processes, to one build after a switch that was cut short."""
    hosts = lease.hosts
    states = link_states(hosts)
    undone = [state.undone for state in states.values() if state.undone]
    if not undone:
        return
    switch = max(undone, key=lambda each: each.at)
    was_kept = any(state.trusted and state.trusted.id == switch.id for state in states.values())
    if was_kept:
        for host, state in states.items():
            if state.undone and state.target == switch.old.targets.get(host_key(host)):
                agent = hosts.links[host].agent
                agent.prepare_switch(state.path, switch.new.targets[host_key(host)], switch.model_dump(), 0)
                agent.move_link()
                agent.keep_switch()
    right, wrong = (switch.new, switch.old) if was_kept else (switch.old, switch.new)
    if can_restart(hosts.rig) and _partly_runs(hosts, wrong, right):
        lease.clear({})
        lease.restore()
    for host, state in states.items():
        hosts.links[host].agent.forget_undone_switch(state.path)
    lease.notes.append(f"a switch from {switch.old.name} to {switch.new.name} did not end; all is on {right.name}")


def _partly_runs(hosts: Hosts, wrong: Build, right: Build) -> bool:
    """Whether one of production's processes runs the program of the wrong build."""
    for process in production_launch(hosts.rig).owned:
        paths = wrong.files.get(process.name, {}).keys() - right.files.get(process.name, {}).keys()
        if any(program["exe"] in paths for program in running_as(hosts, process)):
            return True
    return False


class Switching:
    """One switch, on a rig that is locked."""

    def __init__(self, lease: Lease, switch: Switch, say: Say) -> None:
        hosts = lease.hosts
        self._lease = lease
        self._hosts = hosts
        self._rig = hosts.rig
        self._switch = switch
        self._say = say
        self._launch: Launch = production_launch(hosts.rig)
        self._states = link_states(hosts)
        first = self._rig.production.host if self._rig.production else self._rig.server.host
        self._first = hosts.links[first]
        self._others = [link for link in hosts.links.values() if link is not self._first]
        self._starting_until = 0.0
        """Until then, a `start` that we have lost sight of may still be bringing up the other hosts' processes."""

    def run(self) -> Ending:
        """Raises RigFault if the switch cannot begin; production has then not been touched."""
        require_tested_files(self._hosts, self._launch, self._switch.new)
        restarts = self._must_restart()
        self._prepare()
        seconds = 0.0
        try:
            began = time.monotonic()
            if restarts:
                self._stop()
            for link in (self._first, *self._others):
                link.agent.move_link()
            if restarts:
                self._start()
                seconds = time.monotonic() - began
                check_production(self._hosts, self._launch, self._switch.new)
            self._first.agent.keep_switch()
        except RigFault as fault:
            problem = " ".join([fault.finding.message, *fault.finding.lines[-3:]])
            return Ending(Outcome.WENT_BACK, self._hosts.secrets.hide(problem), self._go_back(restarts), seconds)
        except KeyboardInterrupt:
            self._go_back(restarts)
            raise
        outcome = Outcome.SWITCHED if restarts else Outcome.LINK_MOVED
        return Ending(outcome, alarm=self._keep_on_the_others(), seconds=seconds)

    def _must_restart(self) -> bool:
        """A switch leaves down a production that is down. A rollback starts it, as that may be why it is wanted."""
        if not can_restart(self._rig):
            return False
        if self._switch.is_rollback:
            return True
        is_up, _ = self._first.agent.production_health(spec=self._lease.production_spec())
        if not is_up:
            return False
        try:
            ask_production(self._hosts, self._launch)
        except RigFault as fault:
            problem = f"production fails the request with which a switch is checked: {fault.finding.message}"
            fix = "if it needs a key, give that as `production.api_key`"
            raise RigFault.of(Cause.PRODUCTION_UNHEALTHY, f"{problem}; {fix}") from None
        return True

    def _prepare(self) -> None:
        for link in (self._first, *self._others):
            state = self._states.get(link.host)
            target = self._switch.new.targets.get(host_key(link.host), "")
            others = self._rig.timeouts.link + _SECONDS_TO_UNDO if self._others else 0
            link.agent.prepare_switch(state.path if state else None, target, self._switch.model_dump(), others)

    def _stop(self) -> None:
        """Stop production, and wait until its processes have given back their ports and their memory."""
        running = [(process, running_as(self._hosts, process)) for process in self._launch.owned]
        self._say(f"stopping production, to move it to {self._switch.new.name}")
        self._first.agent.stop_production(spec=self._lease.production_spec())
        for process, programs in running:
            if not self._hosts.links[process.host].agent.wait_for_exit(programs, self._rig.timeouts.drain):
                message = f"production's {process.name} still runs after `stop`, and would stay on its build"
                raise RigFault.of(Cause.RIG_UNFIT, f"{message}; `stop` and `start` must cover it")

    def _start(self) -> None:
        build = self._switch.new
        self._say(f"starting production on {build.name}")
        self._starting_until = time.monotonic() + SECONDS_FOR_A_START
        self._first.agent.start_on_trial(patience=max(_LEAST_PATIENCE, 2 * build.boot_seconds))
        self._starting_until = 0.0

    def _keep_on_the_others(self) -> str:
        """Returns what is left to do, if a host was lost at this last step."""
        alarm = ""
        for link in self._others:
            try:
                link.agent.keep_switch()
            except RigFault as fault:
                alarm = f"the link on {link.name} may have gone back ({fault.finding.message})"
        return alarm

    def _go_back(self, restarts: bool) -> str:
        """Undo the switch, the other hosts first, and start production. Returns what is still wrong."""
        old = self._switch.old
        self._say(f"going back to {old.name}")
        if self._others:
            time.sleep(max(0, self._starting_until - time.monotonic()))
        unreached = [link.name for link in self._others if not _undo(link, is_alone=True)]
        if not _undo(self._first, is_alone=not unreached):
            unreached.append(self._first.name)
        try:
            self._first.agent.restore_production()
            if restarts and not self._switch.is_rollback:  # before a rollback, production may have been faulty
                check_production(self._hosts, self._launch, old)
            if not unreached:
                for host, state in self._states.items():
                    self._hosts.links[host].agent.forget_undone_switch(state.path)
        except RigFault as fault:
            return f"production is not known to be back on {old.name}: {fault.finding.message}"
        return f"{', '.join(unreached)} must go back unasked, as the connection was lost" if unreached else ""


def _undo(link: Link, *, is_alone: bool) -> bool:
    """Have a host undo its part, and tell whether it has said so."""
    try:
        link.agent.undo_switch(is_alone=is_alone)
    except RigFault:
        return False
    return True
