"""How much context a placement has room for: llama-fit-params' prediction, corrected by what the boots took.

A `shape` is a change without its `-c`.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import RigFault
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.predict import predict
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.layout import Layout
from pytest_rig.tools.tune.ledger import Trial
from pytest_rig.tools.tune.trials import Trials

_FAR_APART = 0.2
"""Two contexts that differ by less than this share show more noise than slope."""
_LEAST_SLOPE = 1 / MIB
_SURPRISE = 1.1
"""A boot is surprising if the limit would be this many times higher without it."""


class Line(NamedTuple):
    """The MiB that a launch takes of one device, as a function of its context."""

    fixed: float = 0.0
    per_token: float = 0.0


class Forecast:
    def __init__(self, trials: Trials, layout: Layout) -> None:
        self._trials = trials
        self._layout = layout
        self._predicted: dict[Change, dict[str, Line]] = {}
        self._workers: Deployment | None = None
        self.has_tool = trials.rig.config.predict
        """Whether llama-fit-params predicts. It turns false when the tool first fails."""

    @property
    def measured(self) -> list[Trial]:
        """The fills whose memory is known."""
        return [trial for trial in self._trials.fills if trial.takes]

    @property
    def knows_the_slope(self) -> bool:
        """Whether two boots were far enough apart to show what a token takes."""
        return bool(self.measured and _far_from(self.measured[-1], self.measured))

    def limits(self, shape: Change, room: Mapping[str, float] | None = None) -> dict[str, float]:
        """The most tokens that each device has room for. One that cannot hold its weights has less than none."""
        return self._limits(shape, room or self._trials.memory.room, self.measured)

    def is_surprising(self, trial: Trial) -> bool:
        """Whether a fill took much more than the other boots point to. Another program may have had part in that."""
        others = [each for each in self.measured if each is not trial]
        if not others or not _far_from(others[-1], others):
            return False
        shape = trial.change.at(None)
        without_it = min(self._limits(shape, self._trials.memory.room, others).values())
        return without_it > _SURPRISE * min(self.limits(shape).values())

    def _limits(self, shape: Change, room: Mapping[str, float], measured: Sequence[Trial]) -> dict[str, float]:
        limits = {}
        for device, mib in room.items():
            line = self._corrected_line(shape, device, measured)
            limits[device] = (mib - line.fixed) / max(line.per_token, _LEAST_SLOPE)
        return limits

    def _corrected_line(self, shape: Change, device: str, measured: Sequence[Trial]) -> Line:
        """The predicted line, moved by the prediction's error at the latest boot, and tilted by how that error grows.

        The latest boot of the same shape is taken, if there is one. The tilt comes from boots of any shape.
        """
        fixed, per_token = self._prediction(shape).get(device, Line())
        if not measured:
            return Line(fixed, per_token)
        same_shape = [trial for trial in measured if trial.change.at(None) == shape]
        latest = (same_shape or measured)[-1]
        context = latest.change.context
        error = self._error(latest, device)
        slopes = []
        for other in _far_from(latest, measured):
            slopes.append((error - self._error(other, device)) / (context - other.change.context))
        # An earlier boot that another program disturbed makes the line too flat, so the steepest slope counts.
        # With none, the safe guess is that all of the error grows with the context.
        error_per_token = max(slopes, default=max(0.0, error) / context)
        # It takes a third boot to believe that a token needs less than was predicted.
        # Even then, a token never needs less than nothing.
        error_per_token = max(error_per_token, -per_token if len(measured) > 2 else 0.0)
        return Line(fixed + error - error_per_token * context, per_token + error_per_token)

    def _error(self, trial: Trial, device: str) -> float:
        """The MiB that a trial took beyond the prediction."""
        fixed, per_token = self._prediction(trial.change.at(None)).get(device, Line())
        return trial.takes[device] - fixed - per_token * trial.change.context

    def _prediction(self, shape: Change) -> dict[str, Line]:
        """Each device's line before any correction: the tool's, or else an estimate."""
        if self.has_tool and shape not in self._predicted:
            lines = self._ask_tool(shape)
            if lines:
                self._predicted[shape] = lines
            else:
                self.has_tool = False
        return self._predicted[shape] if self.has_tool else self._estimate(shape)

    def _ask_tool(self, shape: Change) -> dict[str, Line] | None:
        """Each device's line through the tool's predictions for a small and a large context. None if it fails."""
        grain = self._layout.grain
        small = 8 * grain
        large = small + (65536 // grain + 1) * grain
        at_small = self._predict_bytes(shape.at(small))
        if at_small is None:
            return None
        at_large = self._predict_bytes(shape.at(large))
        if at_large is None:
            return None
        lines = {}
        for device in at_large:
            per_token = (at_large[device] - at_small[device]) / (large - small)
            lines[device] = Line((at_small[device] - per_token * small) / MIB, per_token / MIB)
        return lines

    def _predict_bytes(self, change: Change) -> Mapping[str, float] | None:
        """What llama-fit-params expects a launch to take of each device, or None if it cannot tell."""
        rig = self._trials.rig
        if self._workers is None or self._workers.stopped:  # the tool needs them; the next boot ends them
            rig.test.say("asking llama-fit-params")
            self._workers = rig.session.start_workers(self._trials.today, rig.test, fresh=True, loads_model=False)
        try:
            prediction = predict(rig.session.hosts, self._trials.plan(change), self._workers.endpoints)
        except RigFault:
            prediction = None
        if prediction is None:
            rig.session.expect_the_fault()
            rig.session.hosts.alarm.check()
            return None
        return prediction.certain + prediction.compute

    def _estimate(self, shape: Change) -> dict[str, Line]:
        """Each device's line from the model's size and the first boot's cache, as if all layers were alike."""
        layout = self._layout
        counts = layout.split_of(shape).counts
        weights_a_layer = layout.weights / MIB / (layout.layers + 1)
        cache_a_layer = 0.0
        if self.measured:
            first = self.measured[0]
            cache_a_layer = first.kv_mib / first.change.context / layout.layers

        layers = collections.Counter[str]()
        for device, count in zip(layout.devices, counts, strict=True):
            layers[device] += count
        layers_with_cache = layers.copy()
        if sum(counts):
            layers_with_cache[layout.devices[-1]] -= 1  # the output layer has none
        layers_with_cache[layout.host] += layout.layers - layers_with_cache.total()

        lines = {}
        for device, count in layers_with_cache.items():
            lines[device] = Line(layers[device] * weights_a_layer, count * cache_a_layer)
        return lines


def _far_from(trial: Trial, trials: Sequence[Trial]) -> list[Trial]:
    """The trials whose context is far enough from this one's to show a slope."""
    context = trial.change.context
    return [other for other in trials if abs(other.change.context - context) >= _FAR_APART * context]
