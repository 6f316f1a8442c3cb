"""Divides a release's downtime among its checks, by how fast the launch boots and runs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pytest_rig.runtime.allowance import Allowance

DEFAULT_DOWNTIME = 15 * 60.0
LIVE_TEST_WEIGHT = 6.0
"""The claim of a test that runs on the candidate's live server. See `RepeatedComparison.weight`."""

# A weight is about a check's seconds on a rig of these rates.
_SLOW_PREFILL = 600.0
_SLOW_DECODE = 25.0
_LEAST_SHARE = 0.1
"""With less than this share of the tokens that the weights stand for, the checks would show too little."""
_PLANNED = 0.94
"""The share of the time that is handed out. The rest is for what takes longer than it was measured to."""
_SAMPLE = 1500
"""A sample takes at most as long as so many generated tokens, which is ten times what a slow rig has time for."""
_LEAST_SAMPLE = 3.0
"""Seconds."""


@dataclass(frozen=True)
class Pace:
    """How fast a launch is, by its first boot."""

    boot_seconds: float
    """Until it is ready and warm."""
    prefill_rate: float
    decode_rate: float


@dataclass(frozen=True)
class Work:
    """What a release has still to do once the first boot is ready."""

    boots: int
    weight: float
    """The sum of all checks' weights, each counted once for every boot that it uses."""
    spare_weight: float = 0.0
    """That of the check for which one more boot is kept in hand, if there is time for that."""

    def least_seconds(self, pace: Pace) -> float:
        """The shortest time in which it can be done to any purpose."""
        slowness = (_SLOW_PREFILL / pace.prefill_rate + _SLOW_DECODE / pace.decode_rate) / 2
        return (self.boots * pace.boot_seconds + self.weight * _LEAST_SHARE * slowness) / _PLANNED

    def allowance(self, weight: float, pace: Pace, seconds: float) -> Allowance:
        """What a check of that weight may spend on one boot, if all the work must be done in `seconds`."""
        with_spare = Work(self.boots + 1, self.weight + self.spare_weight)
        if self.spare_weight and with_spare.least_seconds(pace) <= seconds:
            return with_spare.allowance(weight, pace, seconds)
        for_requests = max(0.0, seconds * _PLANNED - self.boots * pace.boot_seconds)
        return Allowance(for_requests * weight / self.weight, pace.prefill_rate, pace.decode_rate)


def for_a_sample(allowance: Allowance) -> Allowance:
    """What a test may spend that has already run in full on the stand-in. A quick rig need not use up its share."""
    full_size = max(_LEAST_SAMPLE, allowance.seconds_for(generated=_SAMPLE))
    return dataclasses.replace(allowance, seconds=min(allowance.seconds, full_size))


def restore_seconds(pace: Pace) -> float:
    """How long production is expected to take to come back: it loads the same model."""
    return 1.1 * pace.boot_seconds + 5
