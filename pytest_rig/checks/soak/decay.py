"""Decides from the probe's times whether a server slows down as it ages. Everything here is pure.

A machine can slow down or speed up by itself, so the aged server is compared with fresh boots of the same launch.

- If a fresh boot fits beside the aged server, they take turns. A decay is certain if most fresh boots are a quarter
  faster, and the aged server also ends a tenth slower than its own best.
- If not, the fresh boot is timed after the aged server has stopped. A decay is then certain only if the aged server has
  been a quarter slower than its own best for some minutes.

In any other case the machine could explain the difference. `run.py` then soaks another boot with as many requests, and
fails only if that one decays too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

Times = dict[str, float]
"""A number for each part of the probe: its prefill, its decode and the whole request."""

WHOLE = "whole request"
WINDOW = 9
"""How many timings in a row make one estimate of the probe's time."""

_DECAYED = 0.75
"""A time under this share of the aged server's shows a decay."""
_SUSPECT = 0.9
"""A time under this share of the aged server's deserves a closer look."""
_MAJORITY = 3
"""The fresh boots that must agree. One can be lucky, or be timed during a disturbance."""
_BOOKKEEPING = 0.02
"""Seconds that a full prompt cache may add to a whole request: the server searches and logs it each time."""
_LASTING = 300.0
"""Seconds. A disturbance that has lasted this long is unlikely to end just while a fresh boot loads."""


@dataclass(frozen=True)
class History:
    """The aged server's own times, in seconds."""

    start: Times
    readings: Sequence[Times]
    """One after each burst of traffic."""
    read_at: Sequence[float]
    """When each reading was taken, in seconds."""
    end: Times

    @property
    def best(self) -> Times:
        """The least time of each part, at the start or in any window of readings."""
        estimates = [self.start]
        for stop in range(WINDOW, len(self.readings) + 1):
            estimates.append(undisturbed(self.readings[stop - WINDOW : stop]))
        return {part: min(times[part] for times in estimates) for part in self.end}

    def has_slowed(self, part: str) -> bool:
        """Whether a part ends noticeably slower than its best."""
        return self.best[part] < _SUSPECT * self.end[part]

    def has_long_been_slow(self, part: str) -> bool:
        """Whether the last window of readings, over some minutes, was already much slower than the best."""
        if len(self.readings) < WINDOW or self.read_at[-1] - self.read_at[-WINDOW] < _LASTING:
            return False
        return self.best[part] < _DECAYED * undisturbed(self.readings[-WINDOW:])[part]


@dataclass(frozen=True)
class FreshBoots:
    """How fresh boots compared with the aged server."""

    ratios: Sequence[Times]
    """For each boot, its times over the aged server's."""
    side_by_side: bool
    """They took turns with the aged server, so the machine's drift cancelled. Otherwise one boot came after it."""

    def ratio(self, part: str) -> float:
        return median(boot[part] for boot in self.ratios)


@dataclass(frozen=True)
class Decay:
    """A part of the probe that takes a fresh boot much less time than the aged server."""

    part: str
    loss: float
    """The share of a fresh boot's speed that the aged server lacks."""
    is_certain: bool
    """False if the machine, or a boot that was slow from its start, would explain it too."""


def undisturbed(timings: Sequence[Times]) -> Times:
    """The lower quartile of each part. A disturbance only adds time, so the slower half is left out."""
    found = {}
    for part in timings[0]:
        in_order = sorted(times[part] for times in timings)
        found[part] = median(in_order[: len(in_order) // 2 + 1])
    return found


def ratios_of(fresh: Times, aged: Times) -> Times:
    return {part: fresh[part] / aged[part] for part in fresh}


def needs_another_boot(ratios: Sequence[Times]) -> bool:
    """Whether the fresh boots so far leave it open. One that is hardly faster settles it, and else a majority does."""
    if not ratios:
        return True
    for part in ratios[0]:
        if ratios[0][part] >= _SUSPECT:
            continue
        much_faster = sum(boot[part] < _DECAYED for boot in ratios)
        if max(much_faster, len(ratios) - much_faster) < _MAJORITY:
            return True
    return False


def find_decay(history: History, fresh: FreshBoots) -> Decay | None:
    """The decay of the probe that is best shown, or None if no part is a quarter slower than on fresh boots."""
    decays = []
    for part, seconds in history.end.items():
        loss = 1 - fresh.ratio(part)
        if fresh.ratio(part) >= _DECAYED or (part == WHOLE and loss * seconds < _BOOKKEEPING):
            continue
        if fresh.side_by_side:
            is_certain = history.has_slowed(part) and len(fresh.ratios) >= _MAJORITY
        else:
            is_certain = history.has_long_been_slow(part)
        decays.append(Decay(part, loss, is_certain))
    return max(decays, key=lambda decay: (decay.is_certain, decay.loss), default=None)


def describe(history: History, fresh: FreshBoots, part: str) -> str:
    """The figures of one part, as a sentence."""
    own = f"the probe's {part} took {history.best[part]:.3g} s at its best and {history.end[part]:.3g} s at the end"
    where = "beside" if fresh.side_by_side else "after"
    text = f"{own}; a fresh boot {where} it took {fresh.ratio(part):.2f} times as long"
    if len(fresh.ratios) > 1:
        text += f" (the median of {len(fresh.ratios)} boots)"
    return text
