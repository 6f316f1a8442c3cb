"""Seeded markers."""

import random

from pytest_rig.checks.common.prose import MarkerSource


def test_markers_never_repeat_within_a_run():
    issued = set()
    castings = [MarkerSource(random.Random(1), issued) for _ in range(2)]
    markers = [casting.word() for casting in castings for _ in range(200)]
    assert len({marker.value for marker in markers}) == 400
    assert len({marker.subject for marker in markers[:200]}) == 200
