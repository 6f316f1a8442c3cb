"""Boots a changed launch and keeps what it showed. A launch that fails is a result, and does not end the search."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, Finding, InputError, NotApplicable, RequestFailed, RigFault, unfit
from pytest_rig.judge.bars import rule
from pytest_rig.plan.launch import Launch, Request
from pytest_rig.runtime.ceilings import memory_result
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.ledger import (
    ANSWERS,
    FILL,
    TIME,
    Ledger,
    Trial,
    are_unchanged,
    files_fingerprint,
    is_build_identifiable,
    loaded_files,
)
from pytest_rig.tools.tune.room import MemoryMeter
from pytest_rig.tools.tune.work import Mix, Rates, fill

_ENDS_THE_SEARCH = (
    Cause.HOST_LOST,
    Cause.FLOOR_UNMEASURABLE,
    Cause.RIG_BUSY,
    Cause.PORT_IN_USE,
    Cause.RIG_UNFIT,
    Cause.WRONG_BUILD,
    Cause.HARNESS_ERROR,
)
"""These causes say nothing about the flags."""
_ALWAYS_THE_SAME = (Cause.BAD_ARGUMENT, Cause.BAD_MODEL, Cause.UNSUPPORTED, Cause.CONTEXT_OVERFLOW)
"""No disturbance ends a boot with one of these, so a repeat would tell nothing."""


class Trials:
    """Runs the trials of one search, each only once, and goes on from those that the ledger still has."""

    def __init__(self, rig: Rig, request: Request, ledger: Path, headroom: float, budget: float = math.inf) -> None:
        """`headroom` is in MiB, and `budget` in seconds."""
        self.rig = rig
        self._request = request
        self._end = time.monotonic() + budget
        self.today = rig.resolve(request)
        self.reference: Change | None = None
        """What others are timed against. Its failure ends the search, and is not kept: the next may go better."""
        self.memory = MemoryMeter(rig.session.hosts, self.today, headroom)
        for device, room in self.memory.room.items():
            if room <= 0:
                free = show_size(self.memory.idle[device] * MIB)
                floor = show_size(self.memory.floors[device] * MIB)
                problem = f"{device} has {free} free and a floor of {floor}"
                raise InputError(f"{problem}: with --headroom, that leaves no room")

        self._fingerprints: dict[Change, str] = {}
        """Of each launch's files, as this search first met them."""
        self._ledger = Ledger(ledger)
        self.all = self._resume()
        """In their order, those that were repeated too."""
        self.resumed = self.boots

    def _resume(self) -> list[Trial]:
        """The ledger's trials that still stand: those whose every file is unchanged."""
        # A check of the answers also rests on the rig's bars and text, and on llama-perplexity. It is made anew.
        earlier = [trial for trial in self._ledger.read() if trial.kind != ANSWERS]
        say = self.rig.test.say
        if earlier and not is_build_identifiable(self.rig.session, self.today):
            say("starting over: a wrapper script hides whether the build is still that of the earlier boots")
            return []
        kept = [trial for trial in earlier if self._still_stands(trial)]
        if len(kept) < len(earlier):
            say(f"{len(earlier) - len(kept)} earlier trial(s) no longer count: the build or a model has changed")
        if kept:
            say(f"going on from {sum(trial.boots for trial in kept)} earlier boots; --fresh starts over")
        return kept

    def _still_stands(self, trial: Trial) -> bool:
        try:
            files = self._fingerprint(trial.change)
        except (InputError, NotApplicable):  # its launch is no longer possible
            return False
        return trial.files == files and are_unchanged(self.rig.session, trial.loaded)

    def _fingerprint(self, change: Change) -> str:
        """The fingerprint of a launch's files. Raises if that has changed during this search."""
        now = files_fingerprint(self.rig.session, self.plan(change))
        if self._fingerprints.setdefault(change, now) != now:
            problem = f"the build, the model or another file of {change} has changed during the search"
            raise unfit(Cause.WRONG_BUILD, problem, fix="run the same command again")
        return now

    def require_unchanged_files(self) -> None:
        """Raises if a file that the trials rest on has changed. For the end of the search, before its answer."""
        for change in list(self._fingerprints):
            self._fingerprint(change)
        findings = self.rig.session.provenance.look_again()
        if findings:
            raise RigFault(*findings)

    @property
    def boots(self) -> int:
        return sum(trial.boots for trial in self.all)

    @property
    def time_left(self) -> float:
        return self._end - time.monotonic()

    @property
    def current(self) -> list[Trial]:
        """All the trials but those that a repeat has replaced."""
        repeated = {trial.key for trial in self.all if trial.is_repeat}
        return [trial for trial in self.all if trial.is_repeat or trial.key not in repeated]

    @property
    def fills(self) -> list[Trial]:
        return [trial for trial in self.current if trial.kind == FILL]

    def plan(self, change: Change) -> Launch:
        """Today's launch with a change on top."""
        if change == Change():
            return self.today
        overrides = Request.of(args=change.args, worker_args=change.worker_args).overrides
        return self.rig.resolve(dataclasses.replace(self._request, overrides=overrides))

    def spare(self, trial: Trial) -> dict[str, float]:
        """The MiB that a trial left on each device, beyond floor and headroom."""
        return {name: room - trial.takes[name] for name, room in self.memory.room.items() if name in trial.takes}

    def fits(self, trial: Trial) -> bool:
        """Whether it succeeded, and kept the headroom on every device."""
        return not trial.failure and all(spare >= 0 for spare in self.spare(trial).values())

    def outcome(self, trial: Trial) -> str:
        if trial.failure:
            return trial.failure
        return "ok" if self.fits(trial) else "no headroom"

    def may_be_a_disturbance(self, trial: Trial) -> bool:
        """Whether it did not fit, for a reason that another program could have caused, and is not yet confirmed."""
        return not self.fits(trial) and not trial.is_repeat and trial.failure not in _ALWAYS_THE_SAME

    def fill(self, change: Change, *, repeat: bool = False) -> Trial:
        """Boots a launch and fills every slot."""
        return self.once(FILL, change, lambda trial: self._boot(trial, fill), repeat=repeat)

    def time(self, change: Change, mix: Mix, label: str, *, repeat: bool = False) -> Trial:
        """Boots a launch and times the mix on it. Samples with the same label get the same prompts."""
        seed = zlib.crc32(label.encode())

        def run(trial: Trial) -> None:
            self._boot(trial, lambda server: mix.time(server, seed))

        return self.once(TIME, change, run, label, repeat=repeat)

    def once(
        self, kind: str, change: Change, run: Callable[[Trial], None], label: str = "", *, repeat: bool = False
    ) -> Trial:
        """Returns the trial if it is known, and else has `run` fill it in. `repeat` asks for a second one."""
        trial = Trial(kind, change, label, is_repeat=repeat)
        for known in self.current:
            if known.key == trial.key and (known.is_repeat or not repeat):
                return known

        self._fingerprint(Change())
        trial.files = self._fingerprint(change)
        work = label.partition(" for ")[0] or kind
        if repeat:
            work += ", again to confirm"
        self.rig.test.say(f"boot {self.boots + 1}: {change} ({work})")
        with self._recording(trial):
            run(trial)
        self._fingerprint(change)  # a file that changed under the trial may be why it failed
        self.all.append(trial)
        if not (trial.failure and change == self.reference):
            self._ledger.add(trial)
        self.rig.test.say(f"  {self.outcome(trial)}: {trial.message or _figures(trial)}")
        return trial

    @contextlib.contextmanager
    def _recording(self, trial: Trial) -> Iterator[None]:
        """Notes in the trial the block's boots, its time and the fault that ended it. Stops what it has booted."""
        session = self.rig.session
        test = self.rig.test
        start = time.monotonic()
        earlier_boots = len(session.boots)
        finding: Finding | None
        try:
            yield
            session.stop_live(test)
            finding = test.faults[0] if test.faults else None
        except RigFault as fault:
            finding = fault.finding
            began = session.boots[earlier_boots:]
            was_under_floor_when_idle = bool(began) and not began[-1].free_at_start
            if finding.cause in _ENDS_THE_SEARCH or was_under_floor_when_idle:
                raise
            session.expect_the_fault()
            session.stop_live()
        test.deployments.clear()
        test.results.clear()

        trial.seconds = round(time.monotonic() - start, 1)
        for deployment in session.boots[earlier_boots:]:
            if any(command.process == SERVER for command in deployment.commands):
                trial.boots += 1
                trial.logs = str(deployment.folder)
                trial.loaded += loaded_files(deployment)
        if finding:
            trial.failure = finding.cause or "not-shown"
            trial.message = session.hosts.secrets.hide(finding.message)
            self.memory.settle()

    def _boot(self, trial: Trial, work: Callable[[Server], Rates]) -> None:
        """Boots the trial's launch, gives it the work, and notes its rates and the memory that it took."""
        session = self.rig.session
        hosts = session.hosts
        window = hosts.telemetry.open()
        try:
            server = self.rig.serve(self.plan(trial.change), fresh=True)
            deployment = server.deployment
            _note_sizes(trial, server)
            peaks_at_boot = {name: process.usage()["peak"] for name, process in deployment.processes.items()}
            trial.prefill_rate, trial.decode_rate = work(server)
            host_use = self.memory.use_of_hosts(deployment, peaks_at_boot)
        finally:
            hosts.telemetry.close(window)

        log = server.log.reading
        if trial.kind == FILL and log.lost_pipeline:
            raise RigFault.of(Cause.OUT_OF_MEMORY, "the server had to give up pipeline parallelism", SERVER)
        _, over_ceilings = rule(memory_result(hosts, window, self.rig.test), {}, {})
        if over_ceilings:
            raise RigFault(*over_ceilings)

        trial.host_cache_mib = log.host_cache_mib or 0.0
        for device in self.memory.floors:
            trial.least_free[device] = min(free for _, free in window.traces[device].points)
        free_at_end = {device: reading["free"] / MIB for device, reading in hosts.telemetry.latest.items()}
        session.stop_live(self.rig.test)
        free_before = {device: free / MIB for device, free in deployment.free_at_start.items()}
        trial.takes = self.memory.taken(free_before, trial.least_free, free_at_end, host_use)


def _note_sizes(trial: Trial, server: Server) -> None:
    """Notes what a server that has booted says of its buffers, its devices and its model."""
    trial.kv_mib = sum(buffers.kv_mib for buffers in server.placement.values())
    trial.compute_mib = sum(buffers.compute_mib for buffers in server.placement.values())
    trial.devices = len(server.log.reading.devices)
    with contextlib.suppress(RequestFailed, LookupError, TypeError):  # not every build tells
        trial.trained = int(server.call("/v1/models")["data"][0]["meta"]["n_ctx_train"])


def _figures(trial: Trial) -> str:
    figures = [f"{device} {mib:.0f} MiB" for device, mib in trial.takes.items()]
    if trial.prefill_rate:
        figures.append(f"prefill {trial.prefill_rate:.1f} t/s")
    if trial.decode_rate:
        figures.append(f"decode {trial.decode_rate:.1f} t/s")
    return ", ".join(figures)
