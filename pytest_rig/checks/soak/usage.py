"""What a launch's processes hold between bursts of traffic, and whether that grows."""

from __future__ import annotations

import collections
import time
from dataclasses import dataclass

from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.hosts.devices import Device
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.runtime.server import Server
from pytest_rig.stats.growth import WARM_UP, Growth, growth

measures(
    growth=Measure(cause=Cause.MEMORY_GROWTH),
    growth_low=Measure(),
    growth_high=Measure(),
    growth_an_hour=Measure(),
    hours_to_floor=Measure("h"),
)

_ROUTER = f"{SERVER} router"
_COUNTS = ("files", "threads")
_COUNTS_ALLOWED = 10
"""In a thousand requests."""
_FAR_OFF = 100_000
"""Requests. Growth that is not shown, and could reach the floor no sooner, passes."""
_FEWEST = 120


@dataclass(frozen=True)
class Holding:
    kind: str
    """memory, files, threads, or a GPU's name."""
    process: str
    device: str = ""

    @property
    def unit(self) -> str:
        return "" if self.kind in _COUNTS else "MiB"

    def __str__(self) -> str:
        return f"{self.process} {self.kind}"


def _is_shown(fit: Growth, allowed: float) -> bool:
    return fit.rate > allowed and fit.low > allowed / 4


@dataclass(frozen=True)
class Standing:
    """In the holding's unit for a thousand requests."""

    growth: Growth
    allowed: float
    room: float | None
    """MiB above the floor."""
    grows: bool

    @property
    def is_flat(self) -> bool:
        return self.growth.high < 2 * self.allowed and self.growth.rate <= self.allowed

    @property
    def is_harmless(self) -> bool:
        is_far = self.room is not None and self.growth.high * _FAR_OFF / 1000 < self.room
        return self.is_flat or (is_far and not _is_shown(self.growth, self.allowed))


class Holdings:
    def __init__(self, server: Server) -> None:
        self._server, self._hosts, self._start = server, server.deployment.hosts, time.monotonic()
        self.requests: list[int] = []
        self._seconds: list[float] = []
        self._values: dict[Holding, list[float]] = collections.defaultdict(list)
        self._shared: set[str] = set()
        self._unknown: set[str] = set()
        self._cache: list[float] = []
        self._freed: list[float] = []
        """How far the cache is below its peak."""

    def read(self, requests: int) -> dict[str, float]:
        """Call it while nothing is asked and the slots are empty. The cache in host memory is not held against it."""
        server, hosts, now = self._server, self._hosts, {}
        hosts.sample()
        server.log.catch_up()
        self._cache.append(cache := server.log.reading.host_cache_mib or 0.0)
        self._freed.append((peak := server.log.reading.host_cache_peak_mib) - cache)
        plans = {plan.name: plan for plan in server.launch.owned}
        for name, plan in (plans | ({_ROUTER: plans[SERVER]} if server.launch.router else {})).items():
            held = server.deployment.processes[plan.name].usage(of_router=name == _ROUTER)
            now[Holding("memory", name, Device(plan.host).name)] = held["private"] / MIB - peak * (name == SERVER)
            now |= {Holding(kind, name): held[kind] for kind in _COUNTS if kind in held}
            self._unknown |= {str(Holding(kind, name)) for kind in _COUNTS if kind not in held}
        for card in (name for name in hosts.devices.floors(server.launch) if name not in {each.device for each in now}):
            reading = hosts.telemetry.latest[card]
            users = [p.name for p in server.launch.owned if card in (each.name for each in hosts.devices.of(p.config))]
            now[Holding(card, " or ".join(users), card)] = (reading["total"] - reading["free"]) / MIB
            self._shared |= {card} if reading.get("foreign") else set()
        self.requests.append(requests)
        self._seconds.append(time.monotonic() - self._start)
        for holding, value in now.items():
            self._values[holding].append(value)
        return {str(holding): round(value, 2) for holding, value in now.items()} | {"host cache": round(cache, 2)}

    def standings(self) -> dict[Holding, Standing]:
        """Empty while the run is too short."""
        found, server = {}, self._server
        if not self.requests or self.requests[-1] < _FEWEST:
            return {}
        for holding in self._values:
            if (fit := self._fit(holding)) is None:
                return {}
            allowed = server.launch.rig.soak.growth * 1000 / MIB if holding.unit else _COUNTS_ALLOWED
            reading = self._hosts.telemetry.latest.get(holding.device)
            room = (reading["free"] - reading["floor"]) / MIB if reading else None
            grows = _is_shown(fit, allowed) and not fit.levels_off and not self._excuse(holding)
            found[holding] = Standing(fit, allowed, room, grows)
        return found

    def _fit(self, holding: Holding) -> Growth | None:
        """The allocator keeps a cache's small entries once freed, but not large ones. The steadier view counts."""
        views = [self._values[holding]]
        if (holding.kind, holding.process) == ("memory", SERVER):
            views.append([value + freed for value, freed in zip(views[0], self._freed, strict=True)])
        fits = (growth(self.requests, [1000 * value for value in view]) for view in views)
        return min(filter(None, fits), key=lambda fit: fit.high - fit.low, default=None)

    def _excuse(self, holding: Holding) -> str | None:
        """What else could grow there."""
        server, values = self._server, self._values[holding]
        if holding.kind in self._shared:
            return "another process used the card"
        if (holding.kind, holding.process) == ("memory", SERVER) and server.log.reading.host_cache_mib is None:
            limit = server.flags.number("--cache-ram")
            if server.abilities.knows("--cache-ram") and limit != 0:
                is_past = max(values) - values[0] > 1.25 * (limit or 8192) > 0
                return None if is_past else "the log does not show how full the cache in host memory is"
        return None

    def judge(self, result: Result) -> None:
        standings = self.standings()
        if not standings:
            count = self.requests[-1] if self.requests else 0
            result.find(None, f"{count} requests are too few to tell a leak from a warm-up; soak for longer")
            return
        warm = next(place for place, count in enumerate(self.requests) if count >= WARM_UP * self.requests[-1])
        pace = 3.6 * (self.requests[-1] - self.requests[warm]) / (self._seconds[-1] - self._seconds[warm])
        rows = [self._judge_one(result, holding, standing, pace) for holding, standing in standings.items()]
        result.tables["growth in a thousand requests"] = rows
        if self._unknown:
            result.notes.append(f"not measured, as the host does not count them: {', '.join(sorted(self._unknown))}")
        if self._cache[-1] > self._cache[0]:
            result.notes.append(f"the cache in host memory grew to {self._cache[-1]:.0f} MiB, which is no leak")

    def _judge_one(self, result: Result, holding: Holding, standing: Standing, pace: float) -> dict[str, object]:
        """`pace` is in thousands of requests an hour."""
        fit, unit = standing.growth, f"{holding.unit} a thousand requests".strip()
        for name, value in (("growth", fit.rate), ("growth_low", fit.low), ("growth_high", fit.high)):
            result.measure(name, value, unit, of=holding)
        result.measure("growth_an_hour", fit.rate * pace, holding.unit, of=holding)
        amount = f"{fit.rate:.3g} ({fit.low:.3g} to {fit.high:.3g}) {unit}"
        hourly = f"{fit.rate * pace:.3g} ({fit.low * pace:.3g} to {fit.high * pace:.3g}) {holding.unit}".strip()
        said, hours = f"{holding} grows by {amount}, or {hourly} an hour at this pace", None
        if standing.room is not None and fit.low > 0:
            result.measure("hours_to_floor", hours := max(0.0, standing.room) / (fit.rate * pace), of=holding)
            said += f"; the floor is {hours:.3g} h away"
        if standing.grows:
            result.bars[f"growth[{holding}]"] = at_most(standing.allowed)
            result.on_miss[f"growth[{holding}]"] = Finding(Cause.MEMORY_GROWTH, said, holding.process.split()[0])
        elif not standing.is_harmless:
            why = (
                self._excuse(holding) or "the run was too short to tell a leak from a pool that fills; soak for longer"
            )
            result.find(None, f"{said}, but {why}")
        elif not standing.is_flat:
            result.notes.append(f"{said}; a small leak is not ruled out, but the floor is {_FAR_OFF:,} requests away")
        verdict = "grows" if standing.grows else "level" if standing.is_harmless else "undecided"
        figures = {"rate": fit.rate, "low": fit.low, "high": fit.high, "an hour": fit.rate * pace}
        return {"of": str(holding), "unit": holding.unit, **figures, "hours to the floor": hours, "verdict": verdict}
