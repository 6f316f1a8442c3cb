"""Gate T: each pair of KV types runs in the mode that the rig expects."""

import pytest

from pytest_rig import attention_modes

pytestmark = [pytest.mark.gate_t, pytest.mark.requires("ownership"), pytest.mark.launch(cell_if_defined="quick")]


@pytest.mark.each("pair", lambda rig: rig.kv_types, reason="the rig sets no kv_types")
def test_kv_types_run_in_the_expected_mode(rig, judge, pair):
    """DIRECT, F16 fallback, unsupported or unknown, in each process that holds KV."""
    judge(attention_modes(rig, pair))
