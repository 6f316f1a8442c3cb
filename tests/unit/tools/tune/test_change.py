"""The values of --try."""

import pytest

from pytest_rig.core.outcomes import InputError
from pytest_rig.tools.tune.change import alternatives, combinations


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-ub 256|512", ["-ub 256", "-ub 512"]),
        ("-ub=256 | 512", ["-ub 256", "-ub 512"]),
        ("-fa on -ctk q8_0|q4_0|-fa off", ["-fa on -ctk q8_0", "-fa on -ctk q4_0", "-fa off"]),
        ("-ts 1,1|2,1", ["-ts 1,1", "-ts 2,1"]),
        ("--no-repack|", ["--no-repack", ""]),
        (r"-ot 'blk\.(1|2)=CPU'", [r"-ot blk\.(1|2)=CPU"]),
    ],
)
def test_values_as_they_are_typed(text, expected):
    assert [" ".join(each.args) for each in alternatives(text)] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-ub 256,512", "between the values"),
        ("-ub 256 512", "between the values"),
        ("256|512", "follows no flag"),
        ("--no-repack|on", "follows no flag"),
        ("|", "no flag"),
        ("-ub '1", "never closed"),
    ],
)
def test_values_that_could_be_misread(text, message):
    with pytest.raises(InputError, match=message):
        alternatives(text)


def test_too_many_launches_are_refused_at_once():
    with pytest.raises(InputError, match="1000000000 launches"):
        combinations([alternatives("-t 0|1|2|3|4|5|6|7|8|9")] * 9)
