"""Whether the probe's times show a decay, on made-up times."""

import pytest

from pytest_rig.checks.soak.decay import WHOLE, FreshBoots, History, find_decay, needs_another_boot, undisturbed
from pytest_rig.checks.soak.run import _BURST


def times(factor=1, *, prefill=1, decode=1):
    """Of a probe that is nearly all waiting, as behind a slow link."""
    parts = {"prefill": 0.02 * prefill * factor, "decode": 0.03 * decode * factor}
    return {WHOLE: 0.95 * factor + sum(parts.values())} | parts


def history_of(slowness, at_first=1, seconds=60):
    """`slowness` goes by the share of the requests that is done. Readings thin out as in a soak."""
    shares = [(1 + _BURST) ** -to_come for to_come in reversed(range(240))]
    readings = [times(slowness(share)) for share in shares]
    return History(times(at_first), readings, [share * seconds for share in shares], readings[-1])


def fresh_boots(history, fresh=None, *, side_by_side=True):
    ratios = {part: seconds / history.end[part] for part, seconds in (fresh or times()).items()}
    return FreshBoots([ratios] * (3 if side_by_side else 1), side_by_side)


@pytest.mark.parametrize(
    ("at_first", "slowness", "is_found"),
    [
        (1, lambda share: 1 + share / 2, True),
        (1, lambda share: 2 if share > 0.85 else 1, True),
        (1, lambda share: 2 if share > 0.97 else 1, True),
        (2, lambda share: 2 if share < 0.01 or share > 0.5 else 1, True),
        (1, lambda share: 2 if 0.5 < share < 0.8 else 1, False),
        (2, lambda share: 1, False),
        (1, lambda share: 1.2, False),
    ],
    ids=["steadily", "late", "at the very end", "after a slow start", "a slow hour", "a slow start", "a small one"],
)
def test_a_decay_is_found_however_long_the_soak(at_first, slowness, is_found):
    history = history_of(slowness, at_first)
    decay = find_decay(history, fresh_boots(history))
    assert (decay and decay.is_certain) == (True if is_found else None)


@pytest.mark.parametrize("side_by_side", [True, False])
@pytest.mark.parametrize("part", ["prefill", "decode"])
def test_a_decay_of_one_part_is_found_and_named(part, side_by_side):
    history = History(times(), [], [], times(**{part: 2}))
    decay = find_decay(history, fresh_boots(history, side_by_side=side_by_side))
    assert (decay.part, decay.loss) == (part, 0.5)


def test_a_server_that_never_slowed_is_only_suspected_when_fresh_boots_are_faster():
    history = history_of(lambda share: 1)
    assert not find_decay(history, fresh_boots(history, times(0.5))).is_certain


@pytest.mark.parametrize(("seconds", "is_certain"), [(60, False), (8 * 3600, True)])
def test_one_boot_afterwards_decides_only_a_slowness_that_has_lasted(seconds, is_certain):
    history = history_of(lambda share: 1 + share, seconds=seconds)
    assert find_decay(history, fresh_boots(history, side_by_side=False)).is_certain == is_certain


def test_a_few_milliseconds_around_the_computing_are_no_decay():
    start = {WHOLE: 0.008, "prefill": 0.003, "decode": 0.004}
    history = History(start, [], [], start | {WHOLE: 0.022})
    assert find_decay(history, fresh_boots(history, start)) is None


@pytest.mark.parametrize(
    ("ratios", "goes_on"),
    [
        ([], True),
        ([0.95], False),
        ([0.8], True),
        ([0.5, 0.5], True),
        ([0.5, 0.5, 0.5], False),
        ([0.5, 1, 1], True),
        ([0.5, 1, 1, 1], False),
        ([0.5, 1, 0.5, 1], True),
    ],
)
def test_three_fresh_boots_must_agree(ratios, goes_on):
    assert needs_another_boot([{"decode": ratio, "prefill": 1} for ratio in ratios]) == goes_on


def test_a_disturbance_of_half_the_timings_does_not_count():
    assert undisturbed([times(1), times(3)] * 9) == times(1)
