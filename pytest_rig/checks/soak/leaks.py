"""Decides from a soak's readings which resources grow with the requests. Everything here is pure.

A process's memory is what is anonymous, shared or swapped. Mapped files do not count, and memory that is never written
to is not seen. The server's prompt cache is taken off by what its log says that it holds, up to `--cache-ram`. A GPU's
memory is read by card, so the processes that share one are named together.

A `Trend` that grows is a leak, and one that is harmless passes. Any other is undecided.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.stats.growth import WARM_UP, Growth, growth

measures(
    growth=Measure(cause=Cause.MEMORY_GROWTH),
    growth_low=Measure(),
    growth_high=Measure(),
    growth_an_hour=Measure(),
    hours_to_floor=Measure("h"),
)

COUNTED = ("files", "threads")
"""The kinds of resource that are counts. The others are memory, in MiB."""
COUNTS_ALLOWED = 10
"""The files or threads that a process may gain in a thousand requests."""
_FAR_OFF = 100_000
"""Requests. Growth that is not shown passes if it could reach the floor no sooner than this."""
_FEWEST = 120
"""The requests that it takes to tell a leak from a warm-up."""


@dataclass(frozen=True)
class Resource:
    """Something that a process could leak."""

    kind: str
    """memory, files, threads, or a GPU's name."""
    process: str
    """For a GPU, all the processes on it: "server or worker1"."""
    device: str = ""
    """The one whose floor guards it."""

    @property
    def unit(self) -> str:
        return "" if self.kind in COUNTED else "MiB"

    @property
    def holds_prompt_cache(self) -> bool:
        return self.kind == "memory" and self.process == SERVER

    def __str__(self) -> str:
        return f"{self.process} {self.kind}"


@dataclass
class Usage:
    """What a soak has read. Every list has one entry for each reading."""

    allowed_mib: float
    """The memory that a process may gain in a thousand requests."""
    requests: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    values: dict[Resource, list[float]] = field(default_factory=dict)
    """The server's memory is without the peak of its prompt cache."""
    cache_mib: list[float] = field(default_factory=list)
    """The prompt cache in host memory."""
    cache_freed_mib: list[float] = field(default_factory=list)
    """How far that cache is below its peak."""
    unlogged_cache_mib: float | None = None
    """The limit of a prompt cache whose size the log does not show. None if there is no such cache."""
    room_mib: dict[str, float] = field(default_factory=dict)
    """What each device has free above its floor, at the last reading."""
    shared_cards: set[str] = field(default_factory=set)
    """The cards that another process used too."""
    not_counted: set[str] = field(default_factory=set)
    """The resources that their host cannot count."""


@dataclass(frozen=True)
class Trend:
    """How one resource moves, in its own unit for a thousand requests."""

    growth: Growth
    allowed: float
    room_mib: float | None
    """What its device has free above the floor."""
    other_explanation: str | None
    """What could grow there apart from a leak."""

    @property
    def is_rising(self) -> bool:
        """The rate is above what is allowed, and its whole interval is well above zero."""
        return self.growth.rate > self.allowed and self.growth.low > self.allowed / 4

    @property
    def grows(self) -> bool:
        """It is shown to leak."""
        return self.is_rising and not self.growth.levels_off and not self.other_explanation

    @property
    def is_flat(self) -> bool:
        """It is shown not to leak."""
        return self.growth.rate <= self.allowed and self.growth.high < 2 * self.allowed

    @property
    def is_harmless(self) -> bool:
        """It is flat; or no rise is shown, and even the steepest possible one would not reach the floor soon."""
        floor_is_far = self.room_mib is not None and self.growth.high * _FAR_OFF / 1000 < self.room_mib
        return self.is_flat or (floor_is_far and not self.is_rising)


def trends_of(usage: Usage) -> dict[Resource, Trend]:
    """Each resource's trend. Empty while there are too few readings for any of them."""
    if not usage.requests or usage.requests[-1] < _FEWEST:
        return {}
    trends = {}
    for resource in usage.values:
        fit = _fit(usage, resource)
        if fit is None:
            return {}
        allowed = COUNTS_ALLOWED if resource.kind in COUNTED else usage.allowed_mib
        room = usage.room_mib.get(resource.device)
        trends[resource] = Trend(fit, allowed, room, _other_explanation(usage, resource))
    return trends


def _fit(usage: Usage, resource: Resource) -> Growth | None:
    """A resource's growth in a thousand requests, or None if there are too few readings.

    When the prompt cache shrinks, the allocator keeps its small entries and returns its large ones. So the server's
    memory is fitted both without the cache's peak and without its present size, and the steadier fit counts.
    """
    values = usage.values[resource]
    views = [values]
    if resource.holds_prompt_cache:
        views.append([value + freed for value, freed in zip(values, usage.cache_freed_mib, strict=True)])
    fits = []
    for view in views:
        fit = growth(usage.requests, [1000 * value for value in view])
        if fit is not None:
            fits.append(fit)
    return min(fits, key=lambda fit: fit.high - fit.low, default=None)


def _other_explanation(usage: Usage, resource: Resource) -> str | None:
    """Why a rise of this resource need be no leak, or None if nothing else could explain it."""
    if resource.kind in usage.shared_cards:
        return "another process used the card"
    if resource.holds_prompt_cache and usage.unlogged_cache_mib is not None:
        values = usage.values[resource]
        if max(values) - values[0] <= 1.25 * usage.unlogged_cache_mib:
            return "the log does not show how full the cache in host memory is"
    return None


def judge_growth(result: Result, usage: Usage, advice: str) -> None:
    """Adds each resource's metrics to the result, a missed bar for each leak, and a doubt for each that is undecided.

    `advice` says what would make the soak longer.
    """
    trends = trends_of(usage)
    if not trends:
        count = usage.requests[-1] if usage.requests else 0
        result.find(None, f"{count} requests are too few to tell a leak from a warm-up; {advice}", key="soak-too-short")
        return
    pace = _thousands_an_hour(usage)
    rows = [_judge_trend(result, resource, trend, pace, advice) for resource, trend in trends.items()]
    result.tables["growth in a thousand requests"] = rows
    if usage.not_counted:
        result.notes.append(f"not measured, as the host does not count them: {', '.join(sorted(usage.not_counted))}")
    if usage.cache_mib[-1] > usage.cache_mib[0]:
        result.notes.append(f"the cache in host memory grew to {usage.cache_mib[-1]:.0f} MiB, which is no leak")


def _thousands_an_hour(usage: Usage) -> float:
    """The pace of the requests after the warm-up."""
    warm = next(index for index, count in enumerate(usage.requests) if count >= WARM_UP * usage.requests[-1])
    thousands = (usage.requests[-1] - usage.requests[warm]) / 1000
    hours = (usage.seconds[-1] - usage.seconds[warm]) / 3600
    return thousands / hours


def _judge_trend(result: Result, resource: Resource, trend: Trend, pace: float, advice: str) -> dict[str, object]:
    """Judges one resource, and returns its row of the table. `pace` is in thousands of requests an hour."""
    fit = trend.growth
    unit = f"{resource.unit} a thousand requests".strip()
    result.measure("growth", fit.rate, unit, of=resource)
    result.measure("growth_low", fit.low, unit, of=resource)
    result.measure("growth_high", fit.high, unit, of=resource)
    result.measure("growth_an_hour", fit.rate * pace, resource.unit, of=resource)

    amount = f"{fit.rate:.3g} ({fit.low:.3g} to {fit.high:.3g}) {unit}"
    hourly = f"{fit.rate * pace:.3g} ({fit.low * pace:.3g} to {fit.high * pace:.3g}) {resource.unit}".strip()
    figures = f"{resource} grows by {amount}, or {hourly} an hour at this pace"
    hours_to_floor = None
    if trend.room_mib is not None and fit.low > 0:
        hours_to_floor = max(0.0, trend.room_mib) / (fit.rate * pace)
        result.measure("hours_to_floor", hours_to_floor, of=resource)
        figures += f"; the floor is {hours_to_floor:.3g} h away"

    metric = f"growth[{resource}]"
    if trend.grows:
        verdict = "grows"
        process = resource.process.split()[0]
        # A bar, not a finding, so that a bar of the rig's own on this metric can replace it.
        result.bars[metric] = at_most(trend.allowed)
        result.on_miss[metric] = Finding(Cause.MEMORY_GROWTH, figures, process)
    elif trend.is_harmless:
        verdict = "level"
        if not trend.is_flat:
            far_off = f"a small leak is not ruled out, but the floor is {_FAR_OFF:,} requests away"
            result.notes.append(f"{figures}; {far_off}")
    else:
        verdict = "undecided"
        why = trend.other_explanation or f"the run was too short to tell a leak from a pool that fills; {advice}"
        result.find(None, f"{figures}, but {why}", key=f"undecided-{metric}", size=max(0.0, fit.high))
    return {
        "of": str(resource),
        "unit": resource.unit,
        "rate": fit.rate,
        "low": fit.low,
        "high": fit.high,
        "an hour": fit.rate * pace,
        "hours to the floor": hours_to_floor,
        "verdict": verdict,
    }
