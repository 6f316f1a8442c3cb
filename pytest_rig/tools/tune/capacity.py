"""The largest context that survives being filled, approached from below; and the placement that allows the most."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from pytest_rig.core.outcomes import Cause, DeadlineReached, InputError
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.forecast import Forecast
from pytest_rig.tools.tune.layout import Layout, Split
from pytest_rig.tools.tune.trials import Trial, Trials

_FIRST, _BLIND = 8192, 1024
"""The most context of the first boot: with a prediction, and with none."""
_USEFUL = 1024
"""A model that fits only with less than this does not fit."""
_AIM, _WORTH_A_BOOT = 0.995, 1.015
_MOST_BOOTS, _MOST_IN_VAIN = 24, 4
_TOO_LARGE = (Cause.OUT_OF_MEMORY, Cause.FLOOR_BREACHED)


class Capacity:
    def __init__(self, trials: Trials, *, places: bool, up_to: int | None = None, needed: int | None = None) -> None:
        """`places`: it chooses the split too. `needed` is a context for which layers may go to the CPU."""
        self._trials, self._places, self._up_to = trials, places, needed or up_to
        self.layout = layout = Layout(trials)
        if places and not layout.devices:
            raise InputError("the launch has no GPU and no worker, so there is nothing to split; use --for=context")
        self.forecast = Forecast(trials, layout)
        self._today = layout.split_of(Change())
        self.needed = needed and math.ceil(needed / layout.grain) * layout.grain
        if needed:
            self._up_to = self.needed

    @property
    def cap(self) -> int:
        return self._whole(min(self.layout.longest, self._up_to or math.inf))

    @property
    def best(self) -> Trial | None:
        good = filter(self._trials.fits, self._trials.fills)
        return max(good, key=lambda trial: self._rank(trial.change, trial.change.context), default=None)

    def search(self) -> None:
        trials = self._trials
        while len(trials.fills) < (_MOST_BOOTS if self.best else _MOST_IN_VAIN):
            shape = self._place() if self._places else self.layout.pinned
            if not (context := self._next(shape)):
                return
            seen = trials.fill(shape.at(self._in_time(context))).devices
            if self._places and seen and seen != len(self.layout.devices):
                raise InputError(f"the server splits over {seen} devices, and the rig has {len(self.layout.devices)}")

    def _in_time(self, context: int) -> int:
        """Less, if the budget might end in mid-fill. At worst a fill's time grows with the square of its length."""
        longest = max(self.forecast.measured, key=lambda trial: trial.change.context, default=None)
        if not longest or not longest.prefill_rate:
            return context
        reach, left = longest.change.context, max(0.0, self._trials.time_left - longest.seconds / 2)
        allowed = reach * math.sqrt(left * longest.prefill_rate / reach)
        if allowed < min(context, 1.25 * reach + self.layout.grain):
            raise DeadlineReached
        return self._whole(min(context, allowed))

    def _whole(self, context: float) -> int:
        return max(self.layout.shortest, int(context // self.layout.grain) * self.layout.grain)

    def _rank(self, change: Change, context: float) -> tuple[float, int, float]:
        """Enough context, then the least on the CPU, then the most context."""
        return min(context, self._enough), -self.layout.spill_of(self.layout.split_of(change)), context

    @property
    def _enough(self) -> int:
        """A launch that already leaves something to the CPU keeps its context."""
        keeps = self.layout.spill_of(self._today) and self.layout.flags.number("-c")
        return min(self.cap, self.needed or self._whole(max(keeps or 0, _USEFUL)))

    def first_misfit(self, shape: Change) -> Trial | None:
        own = (trial for trial in self._trials.fills if trial.change.at(None) == shape and not self._trials.fits(trial))
        return min(own, key=lambda trial: trial.change.context, default=None)

    def _next(self, shape: Change) -> int | None:
        forecast, best, misfit = self.forecast, self.best, self.first_misfit(shape)
        limit = min(forecast.limits(shape).values()) * _AIM
        reach = max((trial.change.context for trial in forecast.measured), default=0)
        proven, too_much = best.change.context if best else 0, misfit.change.context if misfit else math.inf
        if misfit and limit >= too_much:  # the forecast did not see it coming, so only halving is left
            limit = (proven + too_much) / 2 if 0 < proven < too_much else too_much / 4
        target = self._whole(min(limit, self.cap))
        if target >= too_much:
            return None
        if best:
            is_other = target == self.cap or proven < self._enough or shape != best.change.at(None)
            gain = 1 if is_other else _WORTH_A_BOOT
            if self._rank(shape, target) <= self._rank(best.change, proven * gain):
                return None
        if not reach:
            return self._whole(min(target, limit / 4, _FIRST if forecast.has_tool else _BLIND))
        trust = 0.75 if not forecast.knows_the_slope else 0.95 if limit > 1.5 * reach else 1.0
        step = self._whole(min(target, reach + trust * (limit - reach)))
        return step if step > reach else target

    def _place(self) -> Change:
        """The balanced split that leaves the least to the CPU."""

        def holds(spill: int) -> bool:
            shape = self.layout.change_for(split := self._balanced(spill))
            misfit = self.first_misfit(shape)
            failed = misfit and misfit.failure in _TOO_LARGE and misfit.change.context <= self._enough
            return not failed and self._limits(split)[0] * _AIM >= self._enough

        spills = self.layout.spills
        spill = 0 if holds(0) else bisect.bisect_left(spills, True, hi=len(spills) - 1, key=holds)
        return self.layout.change_for(self._balanced(spill))

    def _limits(self, split: Split) -> list[float]:
        """Of the devices that hold layers, the least first."""
        limits = self.forecast.limits(self.layout.change_for(split))
        return sorted(limits.get(name, math.inf) for name in set(self.layout.devices))

    def _balanced(self, spill: int) -> Split:
        """Moves layers off the device that binds for as long as that helps."""
        devices, room = self.layout.devices, self._trials.scale.room
        shares = [room.get(name, 0) / devices.count(name) for name in devices]
        split = self.layout.spread(spill, shares if len(set(devices)) > 1 else self._today.counts)
        while better := next((each for each in self._moves(split) if self._limits(each) > self._limits(split)), None):
            split = better
        return split

    def _moves(self, split: Split) -> Iterator[Split]:
        devices, limits = self.layout.devices, self.forecast.limits(self.layout.change_for(split))
        order = sorted(range(len(devices)), key=lambda n: limits.get(devices[n], math.inf))
        for layers in (4, 1) if self.layout.layers > 16 else (1,):
            for source in (n for n in order if devices[n] == devices[order[0]] and split.counts[n] > layers):
                yield from (split.moved(source, n, layers) for n in reversed(order) if devices[n] != devices[source])

    def corners(self, start: Split) -> list[Split]:
        """The splits that hold the needed context, and give one device all that it can take.

        A layer adds its device's time to every token, so the fastest split lies at such an end.
        """
        places, found = range(len(start.counts)), []
        for target in places:
            for sources in dict.fromkeys((tuple(places), tuple(reversed(places)))):
                split = start
                for source in (n for n in sources if n != target):
                    while split.counts[source] > 1 and self.has_room(
                        self.layout.change_for(split.moved(source, target))
                    ):
                        split = split.moved(source, target)
                found.append(split)
        return list(dict.fromkeys(found))

    def has_room(self, shape: Change) -> bool:
        return not self.first_misfit(shape) and min(self.forecast.limits(shape).values()) >= self.cap
