"""Launch modes: no launch crashes, and none runs as something other than it says."""

import pytest

from pytest_rig import launch_mode

pytestmark = [pytest.mark.gate_modes, pytest.mark.launch(variants=["candidate"], fresh=True)]


@pytest.mark.each("mode", lambda rig: list(rig.modes))
def test_boots_or_is_refused_as_expected(rig, judge, mode):
    """It has the effective configuration and the warnings that the rig's table gives, or is refused for its reason."""
    judge(launch_mode(rig, mode))
