"""The findings that every scenario can have grow with how bad the fault is, so a mild one excuses no severe one."""

from types import SimpleNamespace

import pytest

from pytest_rig import Reply, Result
from pytest_rig.checks.common.prefill import require_cold
from pytest_rig.checks.common.scenario import _collapse_rate, check_collapse, check_degeneration, check_truncation
from pytest_rig.config.rig import RigConfig
from pytest_rig.runtime.allowance import Allowance


def reply(text="A fine day.", rate=50, cached=0, **more):
    timings = {"predicted_n": 32, "predicted_per_second": rate, "cache_n": cached, "prompt_n": 100 - cached}
    return Reply(text, timings=timings, prompt_length=100, **more)


def findings(check, replies):
    result = Result("test")
    check(result, replies)
    return result.findings


@pytest.mark.parametrize(
    ("check", "bad"),
    [
        (check_degeneration, reply(" the" * 40)),
        (check_truncation, reply(truncated=True)),
        (lambda result, replies: check_collapse(result, replies, 2), reply(rate=1)),
        (lambda result, replies: require_cold(result, *replies), reply(cached=99)),
    ],
)
def test_twenty_bad_replies_of_twenty_are_twenty_times_as_bad_as_one(check, bad):
    assert findings(check, [reply()] * 20) == []
    (mild,) = findings(check, [bad] + [reply()] * 19)
    (severe,) = findings(check, [bad] * 20)
    assert mild.key == severe.key is not None
    assert severe.size == pytest.approx(20 * mild.size)


def test_a_loop_and_broken_text_are_different_faults():
    loop, junk = findings(check_degeneration, [reply(" the" * 40), reply("\ufffd" * 8)])
    assert loop.key != junk.key


@pytest.mark.parametrize(
    ("rates", "given", "wanted"),
    [((), {}, 2), ((600, 100), {}, 2), ((600, 2), {}, 0.1), ((20, 100), {}, 0.1), ((20, 2), {"collapse": 2}, 2)],
)
def test_by_default_a_rig_that_is_always_slow_has_not_collapsed(rates, given, wanted):
    launch = SimpleNamespace(rig=RigConfig.model_construct(**given), cell=None)
    assert _collapse_rate(SimpleNamespace(launch=launch, allowance=Allowance(60, *rates))) == pytest.approx(wanted)
