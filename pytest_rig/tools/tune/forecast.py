"""How much context a placement has room for: llama-fit-params' prediction, corrected by what the boots took."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import RigFault
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.predict import predict
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.layout import Layout
from pytest_rig.tools.tune.trials import Trial, Trials

Lines = dict[str, tuple[float, float]]
"""By device: the MiB with no context, and those of each token."""

_APART = 0.2
"""Two contexts that are closer than this show more noise than slope."""
_LEAST_SLOPE = 1 / MIB


class Forecast:
    """A `shape` is a change without its `-c`."""

    def __init__(self, trials: Trials, layout: Layout) -> None:
        self._trials, self._layout = trials, layout
        self._predicted: dict[Change, Lines] = {}
        self._workers: Deployment | None = None
        self.has_tool = trials.rig.config.predict

    @property
    def measured(self) -> list[Trial]:
        return [trial for trial in self._trials.fills if trial.takes]

    @property
    def knows_the_slope(self) -> bool:
        return bool(self.measured and _far_from(self.measured[-1], self.measured))

    def limits(self, shape: Change) -> dict[str, float]:
        """In tokens, by device. One that cannot hold its weights has less than none."""
        lines, limits = self._lines(shape), {}
        own = [trial for trial in self.measured if trial.change.at(None) == shape]
        for name, room in self._trials.scale.room.items():
            fixed, slope = lines.get(name, (0.0, 0.0))
            for anchor in (own or self.measured)[-1:]:
                error, context = self._error(anchor, name), anchor.change.context
                if other := _far_from(anchor, self.measured):
                    more = (error - self._error(other, name)) / (context - other.change.context)
                else:  # the safe guess: all of it grows with the context
                    more = max(0.0, error) / context
                more = max(more, -slope)
                fixed, slope = fixed + error - more * context, slope + more
            limits[name] = (room - fixed) / max(slope, _LEAST_SLOPE)
        return limits

    def _error(self, trial: Trial, device: str) -> float:
        fixed, slope = self._lines(trial.change.at(None)).get(device, (0.0, 0.0))
        return trial.takes[device] - fixed - slope * trial.change.context

    def _lines(self, shape: Change) -> Lines:
        if self.has_tool and shape not in self._predicted:
            if lines := self._ask(shape):
                self._predicted[shape] = lines
            else:
                self.has_tool = False
        return self._predicted[shape] if self.has_tool else self._evenly(shape)

    def _ask(self, shape: Change) -> Lines | None:
        rig, grain = self._trials.rig, self._layout.grain
        if self._workers is None or self._workers.stopped:  # the tool needs them; the next boot ends them
            rig.test.say("asking llama-fit-params")
            self._workers = rig.session.start_workers(self._trials.today, rig.test, fresh=True, loads_model=False)
        contexts, needs = (8 * grain, 8 * grain + 65536 // grain * grain + grain), []
        for context in contexts:
            try:
                found = predict(rig.session.hosts, self._trials.plan(shape.at(context)), self._workers.endpoints)
            except RigFault:
                found = None
            if found is None:
                rig.session.expect_the_fault()
                rig.session.hosts.alarm.check()
                return None
            needs.append(found.certain + found.compute)
        slopes = {name: (needs[1][name] - needs[0][name]) / (contexts[1] - contexts[0]) for name in needs[1]}
        return {name: ((needs[0][name] - each * contexts[0]) / MIB, each / MIB) for name, each in slopes.items()}

    def _evenly(self, shape: Change) -> Lines:
        """With no tool: the file's size and the first boot's cache, as if all layers were alike."""
        layout, counts = self._layout, self._layout.split_of(shape).counts
        per_token = next((trial.kv_mib / trial.change.context for trial in self.measured), 0.0) / layout.layers
        weights, cached = collections.Counter[str](), collections.Counter[str]()
        for name, count in zip(layout.devices, counts, strict=True):
            weights[name] += count
        cached.update(weights)
        cached.subtract(layout.devices[-1:] if sum(counts) else [])
        cached[layout.host] += layout.layers - cached.total()
        each = layout.weights / MIB / (layout.layers + 1)
        return {name: (weights[name] * each, cached[name] * per_token) for name in cached}


def _far_from(anchor: Trial, trials: Sequence[Trial]) -> Trial | None:
    context = anchor.change.context
    other = max(trials, key=lambda trial: abs(trial.change.context - context))
    return other if abs(other.change.context - context) >= _APART * context else None
