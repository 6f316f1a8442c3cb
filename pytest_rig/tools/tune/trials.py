"""Boots a changed launch and keeps what it showed, on disk, so that a search that goes on repeats none."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, InputError, RequestFailed, RigFault
from pytest_rig.hosts.log import Appender
from pytest_rig.judge.bars import rule
from pytest_rig.plan.launch import Launch, Request, fingerprint
from pytest_rig.report.files import json_lines
from pytest_rig.runtime.ceilings import memory_result
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.room import Scale
from pytest_rig.tools.tune.work import Mix, Rates, fill

FILL, TIME, ANSWERS = "fill", "time", "answers"
_NO_DATA = (
    *(Cause.HOST_LOST, Cause.FLOOR_UNMEASURABLE, Cause.RIG_BUSY, Cause.PORT_IN_USE),
    *(Cause.RIG_UNFIT, Cause.WRONG_BUILD, Cause.HARNESS_ERROR),
)
"""These say nothing about the flags, and end the search."""


@dataclass
class Trial:
    """Memory is in MiB, by device."""

    kind: str
    change: Change
    label: str = ""
    """Tells one sample of a launch from another."""
    boots: int = 0
    seconds: float = 0.0
    failure: str | None = None
    """Its cause."""
    message: str = ""
    logs: str = ""
    prefill_rate: float | None = None
    decode_rate: float | None = None
    takes: dict[str, float] = field(default_factory=dict)
    least_free: dict[str, float] = field(default_factory=dict)
    kv_mib: float = 0.0
    compute_mib: float = 0.0
    host_cache_mib: float = 0.0
    devices: int = 0
    trained: int = 0
    """The context that the model is trained for, as this launch stretches it."""
    build: str = ""


class Trials:
    def __init__(self, rig: Rig, request: Request, ledger: Path, headroom: float, budget: float = math.inf) -> None:
        self.rig, self._request, self._end = rig, request, time.monotonic() + budget
        self.today = rig.resolve(request)
        self.reference: Change | None = None
        """What others are timed against. Its failure ends the search, and is not kept: the next may go better."""
        self.scale = Scale(rig.session.hosts, self.today, headroom)
        for name in (name for name, room in self.scale.room.items() if room <= 0):
            free, floor = (show_size(each[name] * MIB) for each in (self.scale.idle, self.scale.floors))
            raise InputError(f"{name} has {free} free and a floor of {floor}: with --headroom, that leaves no room")
        self.all: list[Trial] = []
        for row in json_lines(ledger if ledger.exists() else None):
            with contextlib.suppress(TypeError, KeyError):  # another version's
                self.all.append(Trial(**{**row, "change": Change(*map(tuple, row["change"].values()))}))
        self.resumed = self.boots
        self._ledger = Appender(ledger)
        if self.all:
            rig.test.say(f"going on from {self.resumed} earlier boots; --fresh starts over")

    @property
    def boots(self) -> int:
        return sum(trial.boots for trial in self.all)

    @property
    def time_left(self) -> float:
        return self._end - time.monotonic()

    @property
    def fills(self) -> list[Trial]:
        return [trial for trial in self.all if trial.kind == FILL]

    def plan(self, change: Change) -> Launch:
        own = Request.of(args=change.args, worker_args=change.worker_args).overrides if change != Change() else ()
        return self.rig.resolve(dataclasses.replace(self._request, overrides=own))

    def spare(self, trial: Trial) -> dict[str, float]:
        """Beyond floor and headroom."""
        return {name: room - trial.takes[name] for name, room in self.scale.room.items() if name in trial.takes}

    def fits(self, trial: Trial) -> bool:
        return not trial.failure and all(spare >= 0 for spare in self.spare(trial).values())

    def outcome(self, trial: Trial) -> str:
        return trial.failure or ("ok" if self.fits(trial) else "no headroom")

    def fill(self, change: Change) -> Trial:
        return self.once(FILL, change, lambda trial: self._boot(trial, fill))

    def time(self, change: Change, mix: Mix, label: str) -> Trial:
        """Samples with the same label get the same prompts."""
        seed = zlib.crc32(label.encode())
        return self.once(TIME, change, lambda trial: self._boot(trial, lambda server: mix.time(server, seed)), label)

    def once(self, kind: str, change: Change, run: Callable[[Trial], None], label: str = "") -> Trial:
        for known in self.all:
            if (known.kind, known.change, known.label) == (kind, change, label):
                return known
        trial, say = Trial(kind, change, label), self.rig.test.say
        say(f"boot {self.boots + 1}: {change} ({label.partition(' for ')[0] or kind})")
        with self._as_data(trial):
            run(trial)
        self.all.append(trial)
        if not (trial.failure and change == self.reference):
            self._ledger.write("\n" + json.dumps(dataclasses.asdict(trial)))  # the last line may have been cut off
        figures = [f"{name} {mib:.0f} MiB" for name, mib in trial.takes.items()]
        rates = {"prefill": trial.prefill_rate, "decode": trial.decode_rate}
        figures += [f"{name} {rate:.1f} t/s" for name, rate in rates.items() if rate]
        say(f"  {self.outcome(trial)}: {trial.message or ', '.join(figures)}")
        return trial

    @contextlib.contextmanager
    def _as_data(self, trial: Trial) -> Iterator[None]:
        session, test = self.rig.session, self.rig.test
        start, earlier, finding = time.monotonic(), len(session.boots), None
        try:
            yield
            session.stop_live(test)
            finding = next(iter(test.faults), None)
        except RigFault as fault:
            finding, began = fault.finding, session.boots[earlier:]
            if finding.cause in _NO_DATA or (began and not began[-1].free_at_start):  # under its floor when idle
                raise
            session.expect_the_fault()
            session.stop_live()
        test.deployments.clear()
        test.results.clear()
        loaded = [each for each in session.boots[earlier:] if any(one.process == SERVER for one in each.commands)]
        trial.boots, trial.seconds = len(loaded), round(time.monotonic() - start, 1)
        trial.logs = str(loaded[-1].folder) if loaded else ""
        if finding:
            trial.failure, trial.message = finding.cause or "not-shown", session.hosts.secrets.hide(finding.message)
            self.scale.settle()

    def _boot(self, trial: Trial, work: Callable[[Server], Rates]) -> None:
        session, hosts = self.rig.session, self.rig.session.hosts
        window = hosts.telemetry.open()
        try:
            server = self.rig.serve(self.plan(trial.change), fresh=True)
            deployment = server.deployment
            self._note_build(trial, server)
            peaks = {name: process.usage()["peak"] for name, process in deployment.processes.items()}
            trial.prefill_rate, trial.decode_rate = work(server)
            holdings = self.scale.holdings(deployment, peaks)
        finally:
            hosts.telemetry.close(window)
        reading = server.log.reading
        if trial.kind == FILL and reading.lost_pipeline:
            raise RigFault.of(Cause.OUT_OF_MEMORY, "the server had to give up pipeline parallelism", SERVER)
        if over := rule(memory_result(hosts, window, self.rig.test), {}, {})[1]:
            raise RigFault(*over)
        trial.host_cache_mib = reading.host_cache_mib or 0.0
        trial.least_free = {name: min(free for _, free in window.traces[name].points) for name in self.scale.floors}
        at_the_end = {name: each["free"] / MIB for name, each in hosts.telemetry.latest.items()}
        session.stop_live(self.rig.test)
        before = {name: free / MIB for name, free in deployment.free_at_start.items()}
        trial.takes = self.scale.taken(before, trial.least_free, at_the_end, holdings)

    def _note_build(self, trial: Trial, server: Server) -> None:
        deployment, buffers = server.deployment, server.placement.values()
        code = {name: identity.code for name, identity in deployment.identities.items()}
        trial.build = fingerprint([code, deployment.inputs[:1]])
        if any(each.build not in ("", trial.build) for each in self.all):
            raise InputError("the build or the model has changed since the earlier boots; give --fresh to start over")
        trial.kv_mib, trial.compute_mib = sum(b.kv_mib for b in buffers), sum(b.compute_mib for b in buffers)
        trial.devices = len(server.log.reading.devices)
        with contextlib.suppress(RequestFailed, LookupError, TypeError):
            trial.trained = int(server.call("/v1/models")["data"][0]["meta"]["n_ctx_train"])
