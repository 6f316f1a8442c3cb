"""The largest context that survives being filled, approached from below; and the placement that allows the most.

A `shape` is a change without its `-c`. A `misfit` is a fill that failed, or that did not keep the headroom.

The first boot is small. What each boot took corrects the forecast, and each next boot goes most of the way to the
corrected limit, until little is left to gain. A crash or a breach is a result, below which the search halves its way.
The room is what was free when the search began, so a program that takes memory later can only lower the answer.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from pytest_rig.core.outcomes import Cause, DeadlineReached, InputError
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.forecast import Forecast
from pytest_rig.tools.tune.layout import Layout, Split
from pytest_rig.tools.tune.ledger import Trial
from pytest_rig.tools.tune.trials import Trials

_FIRST_CONTEXT = 8192
"""The most for the first boot."""
_FIRST_CONTEXT_UNPREDICTED = 1024
_USEFUL_CONTEXT = 1024
"""A model that fits only with less than this does not fit."""
_AIM = 0.995
"""The share of the forecast limit that a boot aims at."""
_WORTH_A_BOOT = 1.015
"""Another boot must promise this many times the context that is proven."""
_MOST_FILLS = 24
_MOST_FILLS_IF_NONE_FITS = 4
_TOO_LARGE = (Cause.OUT_OF_MEMORY, Cause.FLOOR_BREACHED)


class Capacity:
    """The search for the most context. `search` runs it, and `best` is its result so far."""

    def __init__(self, trials: Trials, *, places: bool, up_to: int | None = None, needed: int | None = None) -> None:
        """With `places` it chooses the split too. `needed` is a context for which layers may go to the CPU."""
        self._trials = trials
        self.places = places
        self.layout = Layout(trials)
        if places and not self.layout.devices:
            raise InputError("the launch has no GPU and no worker, so there is nothing to split; use --for=context")
        self.forecast = Forecast(trials, self.layout)
        self._todays_split = self.layout.split_of(Change())
        self.needed = math.ceil(needed / self.layout.grain) * self.layout.grain if needed else None
        self._up_to = self.needed or up_to

    @property
    def cap(self) -> int:
        """The largest context of interest."""
        return self._round_down(min(self.layout.longest, self._up_to or math.inf))

    @property
    def best(self) -> Trial | None:
        """The fill that fits and ranks highest."""
        fitting = [trial for trial in self._trials.fills if self._trials.fits(trial)]
        return max(fitting, key=self._rank_of, default=None)

    def search(self) -> None:
        """Fills ever larger contexts, until no more can be gained and what sets the limit has been confirmed."""
        trials = self._trials
        while len(trials.fills) < (_MOST_FILLS if self.best else _MOST_FILLS_IF_NONE_FITS):
            shape = self._place() if self.places else self.layout.pinned
            context = self._next_context(shape)
            if context:
                self._require_known_devices(trials.fill(shape.at(self._within_budget(context))))
                continue
            doubtful = self._fill_to_confirm()
            if doubtful is None:
                return
            trials.fill(doubtful.change, repeat=True)

    def _require_known_devices(self, trial: Trial) -> None:
        known = len(self.layout.devices)
        if self.places and trial.devices and trial.devices != known:
            raise InputError(f"the server splits over {trial.devices} devices, and the rig has {known}")

    def _fill_to_confirm(self) -> Trial | None:
        """A fill that keeps the answer low, and that another program may have disturbed. None if there is none.

        It is asked only when the search has come as close from below as it can, so the forecast is at its best.
        """
        best = self.best
        shapes = dict.fromkeys(trial.change.at(None) for trial in self._trials.fills)
        doubtful = []
        for shape in shapes:
            misfit = self.first_misfit(shape)
            if misfit is None or not self._trials.may_be_a_disturbance(misfit):
                continue
            if (best is None or self._rank_of(misfit) > self._rank_of(best)) and self._is_safe_to_repeat(misfit):
                doubtful.append(misfit)
        if doubtful:
            return max(doubtful, key=self._rank_of)

        # A fill that fits can be disturbed too. It then seems to have taken the room that another program took.
        if best and not best.is_repeat and best.change.context < self.cap and self.forecast.is_surprising(best):
            return best if self._is_safe_to_repeat(best) else None
        return None

    def _is_safe_to_repeat(self, trial: Trial) -> bool:
        """Whether the forecast has a fill keep the whole headroom, in the memory that is free right now.

        A breach of a floor is not repeated on a prediction alone: a boot must have been measured.
        """
        if trial.failure == Cause.FLOOR_BREACHED and not self.forecast.measured:
            return False
        limits = self.forecast.limits(trial.change.at(None), self._trials.memory.room_now())
        return min(limits.values()) >= trial.change.context

    def _within_budget(self, context: int) -> int:
        """This context, or a smaller one if the budget might end in mid-fill. Raises if no useful one is left."""
        longest = max(self.forecast.measured, key=lambda trial: trial.change.context, default=None)
        if not longest or not longest.prefill_rate:
            return context
        filled = longest.change.context
        seconds_left = max(0.0, self._trials.time_left - longest.seconds / 2)
        # At worst a fill's time grows with the square of its length.
        affordable = filled * math.sqrt(seconds_left * longest.prefill_rate / filled)
        if affordable < min(context, 1.25 * filled + self.layout.grain):
            raise DeadlineReached
        return self._round_down(min(context, affordable))

    def _round_down(self, context: float) -> int:
        """To a context that llama.cpp takes as it is."""
        return max(self.layout.shortest, int(context // self.layout.grain) * self.layout.grain)

    def _rank(self, shape: Change, context: float) -> tuple[float, int, float]:
        """Higher is better: first enough context, then the least on the CPU, and then the most context."""
        spill = self.layout.spill_of(self.layout.split_of(shape))
        return min(context, self._enough), -spill, context

    def _rank_of(self, trial: Trial) -> tuple[float, int, float]:
        return self._rank(trial.change, trial.change.context)

    @property
    def _enough(self) -> int:
        """The context for which layers may go to the CPU. A launch that already leaves some there keeps its own."""
        if self.needed:
            return min(self.cap, self.needed)
        wanted = _USEFUL_CONTEXT
        if self.layout.spill_of(self._todays_split):
            wanted = max(wanted, self.layout.flags.number("-c") or 0)
        return min(self.cap, self._round_down(wanted))

    def first_misfit(self, shape: Change) -> Trial | None:
        """The misfit of this shape that has the least context."""
        of_this_shape = [trial for trial in self._trials.fills if trial.change.at(None) == shape]
        misfits = [trial for trial in of_this_shape if not self._trials.fits(trial)]
        return min(misfits, key=lambda trial: trial.change.context, default=None)

    def _next_context(self, shape: Change) -> int | None:
        """The context to fill next with this shape, or None if none would be better than the best."""
        best = self.best
        misfit = self.first_misfit(shape)
        proven = best.change.context if best else 0
        too_much = misfit.change.context if misfit else math.inf
        limit = min(self.forecast.limits(shape).values()) * _AIM
        if limit >= too_much:  # the forecast did not see the misfit coming, so only halving is left
            limit = (proven + too_much) / 2 if 0 < proven < too_much else too_much / 4
        target = self._round_down(min(limit, self.cap))
        if target >= too_much:
            return None
        if best:
            any_gain_counts = target == self.cap or proven < self._enough or shape != best.change.at(None)
            to_beat = proven if any_gain_counts else proven * _WORTH_A_BOOT
            if self._rank(shape, target) <= self._rank(best.change, to_beat):
                return None
        return self._step_towards(target, limit)

    def _step_towards(self, target: int, limit: float) -> int:
        """How far one boot may go. The farther the limit lies beyond what was measured, the less it is trusted."""
        forecast = self.forecast
        if not forecast.measured:
            most = _FIRST_CONTEXT if forecast.has_tool else _FIRST_CONTEXT_UNPREDICTED
            return self._round_down(min(target, limit / 4, most))
        measured = max(trial.change.context for trial in forecast.measured)
        if not forecast.knows_the_slope:
            trust = 0.75
        elif limit > 1.5 * measured:
            trust = 0.95
        else:
            trust = 1.0
        step = self._round_down(min(target, measured + trust * (limit - measured)))
        return step if step > measured else target

    def _place(self) -> Change:
        """The balanced split that holds enough context, and leaves the least to the CPU."""
        spills = self.layout.spills
        spill = 0
        if not self._holds_enough(0):
            spill = bisect.bisect_left(spills, True, hi=len(spills) - 1, key=self._holds_enough)
        return self.layout.change_for(self._balanced(spill))

    def _holds_enough(self, spill: int) -> bool:
        """Whether the balanced split with this much on the CPU should hold enough context, and has not failed to."""
        split = self._balanced(spill)
        misfit = self.first_misfit(self.layout.change_for(split))
        if misfit and misfit.failure in _TOO_LARGE and misfit.change.context <= self._enough:
            return False
        return self._sorted_limits(split)[0] * _AIM >= self._enough

    def _sorted_limits(self, split: Split) -> list[float]:
        """The limits of the devices that hold layers, the least first. Of two such lists, the greater is better."""
        limits = self.forecast.limits(self.layout.change_for(split))
        return sorted(limits.get(device, math.inf) for device in set(self.layout.devices))

    def _balanced(self, spill: int) -> Split:
        """Deals the layers out by room, and moves them off the tightest device for as long as that helps."""
        devices = self.layout.devices
        if len(set(devices)) > 1:
            shares = [self._trials.memory.room.get(device, 0) / devices.count(device) for device in devices]
        else:  # all share one memory, so any split has the same room
            shares = list(self._todays_split.counts)
        split = self.layout.spread(spill, shares)
        while True:
            for moved in self._moves(split):
                if self._sorted_limits(moved) > self._sorted_limits(split):
                    split = moved
                    break
            else:
                return split

    def _moves(self, split: Split) -> Iterator[Split]:
        """The splits that move layers from the tightest device to another, the roomiest first."""
        devices = self.layout.devices
        limits = self.forecast.limits(self.layout.change_for(split))
        tightest_first = sorted(range(len(devices)), key=lambda place: limits.get(devices[place], math.inf))
        tightest = devices[tightest_first[0]]
        sources = [place for place in tightest_first if devices[place] == tightest]
        targets = [place for place in reversed(tightest_first) if devices[place] != tightest]
        steps = (4, 1) if self.layout.layers > 16 else (1,)
        for layers in steps:
            for source in sources:
                if split.counts[source] > layers:
                    for target in targets:
                        yield split.moved(source, target, layers)

    def corners(self, start: Split) -> list[Split]:
        """The splits that hold the needed context, and give one device all that it can take.

        A layer adds its device's time to every token, so the fastest split lies at such an end.
        """
        places = list(range(len(start.counts)))
        found = []
        for target in places:
            found.append(self._gather(start, target, sources=places))
            found.append(self._gather(start, target, sources=places[::-1]))
        return list(dict.fromkeys(found))

    def _gather(self, split: Split, target: int, sources: list[int]) -> Split:
        """Moves layers to the target from each source in turn, while there is room and the source keeps one."""
        for source in sources:
            while source != target and split.counts[source] > 1:
                moved = split.moved(source, target)
                if not self.has_room(self.layout.change_for(moved)):
                    break
                split = moved
        return split

    def has_room(self, shape: Change) -> bool:
        """Whether a shape should hold the largest context of interest, and has had no misfit."""
        return not self.first_misfit(shape) and min(self.forecast.limits(shape).values()) >= self.cap
