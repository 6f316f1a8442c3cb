"""Sizes, durations and limits as people write them."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_rig.config.units import GIB, MIB, parse_duration, parse_limit, parse_size, show_size

SPACES = st.sampled_from(["", " ", "  ", "\u00a0", "\u202f"])


@pytest.mark.parametrize("text", ["1.5GiB", "1536 MiB", "1,5 GiB", " 1.50 gib ", "1572864KiB", "1610612736 B"])
def test_one_size_in_many_spellings(text):
    assert parse_size(text) == 3 * GIB // 2


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (parse_size, 0, 0),
        (parse_size, "2 GB", 2 * 10**9),
        (parse_size, "0,125 GiB", 128 * MIB),
        (parse_duration, "90s", 90),
        (parse_duration, "1,5 min", 90),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "250 ms", 0.25),
        (parse_limit, -3, -3),
        (parse_limit, "80 %", 0.8),
        (parse_limit, "2 GiB", 2048),
        (parse_limit, "1,6", 1.6),
    ],
)
def test_values(parse, value, expected):
    assert parse(value) == expected


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_size, 1536, 'has no unit; write "1536 MiB" or "1536 GiB"'),
        (parse_size, "2G", "unknown unit 'G'"),
        (parse_size, "1,536 MiB", "can be read two ways; write 1536 or 1.536"),
        (parse_size, "-1 GiB", "is not a size"),
        (parse_size, "1 536 MiB", "is not a size"),
        (parse_size, True, "is not a size"),
        (parse_duration, 90, 'has no unit; write "90s" or "90min"'),
        (parse_duration, "3 weeks", "unknown unit 'weeks'"),
        (parse_duration, "1 h 30", "is not a duration"),
        (parse_duration, "1:30", "is not a duration"),
        (parse_limit, math.nan, "is not a limit"),
        (parse_limit, math.inf, "is not a limit"),
        (parse_limit, True, "is not a limit"),
        (parse_limit, "10 tps", "is not a limit"),
    ],
)
def test_what_is_unclear_is_refused_with_a_fix(parse, value, message):
    with pytest.raises(ValueError, match=message):
        parse(value)


@given(st.integers(0, 10**6), st.sampled_from(["0", "25", "5", "75"]), st.sampled_from(".,"), SPACES)
def test_a_size_means_the_same_however_it_is_typed(whole, fraction, mark, space):
    assert parse_size(f"{whole}{mark}{fraction}{space}GiB") == whole * GIB + int(fraction.ljust(2, "0")) * GIB // 100


@given(st.integers(0, 99), st.integers(0, 999), st.integers(0, 999), SPACES)
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds, space):
    text = space.join(map(str, [hours, "h", minutes, "min", seconds, "s"]))
    assert parse_duration(text) == hours * 3600 + minutes * 60 + seconds


@given(st.integers(0, 2**44))
def test_a_size_that_is_shown_can_be_read_back(size):
    assert parse_size(show_size(size)) == pytest.approx(size, rel=0.005, abs=MIB / 2)


@pytest.mark.parametrize("parse", [parse_size, parse_duration, parse_limit])
@given(text=st.text("0123456789.,-+e %sGiBmh\u0663\u017f", max_size=10) | st.text())
def test_any_text_gives_a_finite_amount_or_a_value_error(parse, text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse(text) < math.inf
