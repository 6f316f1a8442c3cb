"""Cell F: how speed follows one parameter, or depth."""

import pytest

from pytest_rig import sweep


@pytest.mark.cell_f
@pytest.mark.launch(cell="f")
def test_the_sweep_is_recorded(rig, judge):
    """Its speeds gate nothing; each point must still be a true cold prefill."""
    judge(sweep(rig))
