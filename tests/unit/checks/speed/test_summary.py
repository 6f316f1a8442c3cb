"""The conclusions of a speed comparison, from plain samples and ratios."""

import pytest

from pytest_rig import Cause
from pytest_rig.checks.speed.samples import THROTTLED, Sample, Side, SpeedCase
from pytest_rig.checks.speed.summary import SpeedResult, conclude, track_name
from pytest_rig.stats.ratio import Ratio, Speed

DECODE, TTFT = SpeedCase("decode", 64), SpeedCase("ttft", 512)
EQUAL = Ratio(Speed.EQUIVALENT, 3, 1.0, 0.98, 1.02, settled=True)
OPEN = Ratio(Speed.INCONCLUSIVE, 3, 1.0, 0.8, 1.2, more_boots=20)
UNMEASURED = Ratio(Speed.INCONCLUSIVE, 1, 1.0, reason="too few pairs")


def slower(ratio):
    return Ratio(Speed.SLOWER, 3, ratio, ratio - 0.01, ratio + 0.01, settled=True)


def findings(decode, ttft, baseline_flags=()):
    def side(name, flags=()):
        return Side(name, [Sample(boot, {DECODE: [100], TTFT: [1]}, flags=set(flags)) for boot in range(3)])

    sides, result = [side("baseline", baseline_flags), side("candidate")], SpeedResult("speed")
    ratios = {track_name(sides[1], DECODE): decode, track_name(sides[1], TTFT): ttft}
    conclude(result, sides, [DECODE, TTFT], ratios, 0.05, "perf.budget")
    return result.findings


def test_equal_sides_pass():
    assert findings(EQUAL, EQUAL) == []


def test_a_loss_has_its_metric_as_key_and_the_lost_share_as_size():
    assert [(each.cause, each.key, each.size, each.cut_short) for each in findings(slower(0.75), slower(2))] == [
        (Cause.SLOWER, "speed[decode 64]", 0.25, False),
        (Cause.SLOWER, "speed[ttft 512]", 0.5, False),
    ]


def test_a_loss_that_left_another_metric_open_has_cut_the_check_short():
    assert [each.cut_short for each in findings(slower(0.75), OPEN)] == [True]


@pytest.mark.parametrize(
    ("decode", "flags", "advice"),
    [
        (EQUAL, (), "about 20 more boots would decide them (raise perf.budget)"),
        (UNMEASURED, (), "they need more boots (raise perf.budget)"),
        (EQUAL, [THROTTLED], "more boots alone would not decide them, for the reasons below"),
    ],
)
def test_more_boots_are_advised_only_where_they_would_decide(decode, flags, advice):
    (finding,) = findings(decode, OPEN, flags)
    assert (finding.cause, finding.key, finding.message.endswith(advice)) == (None, "speed-undecided", True)
