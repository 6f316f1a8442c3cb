"""Soak: under mixed traffic nothing grows, slows down or goes wrong."""

import pytest

from pytest_rig import soak

pytestmark = [
    pytest.mark.gate_soak,
    pytest.mark.requires("ownership"),
    pytest.mark.launch(cell_if_defined="quick", variants=["candidate"]),
]


@pytest.mark.rehearsed(repeat=True)
@pytest.mark.shares_boots
def test_nothing_grows_or_decays(rig, judge):
    """Memory, open files and threads stay level; a fixed probe keeps its answer and its speed; no request fails."""
    judge(soak(rig))
