"""Cell B: two slots work at once at a long context."""

import pytest

from pytest_rig import multiturn


@pytest.mark.cell_b
@pytest.mark.launch(cell="b")
def test_two_slots_decode_at_once(llama_server, judge):
    """The decode rate is recorded against the cell's reference."""
    judge(multiturn(llama_server, conversations=2, turns=llama_server.sizes.loops))
