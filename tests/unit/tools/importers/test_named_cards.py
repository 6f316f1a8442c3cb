"""The cards that a launch's variables and flags name."""

import pytest

from pytest_rig.llama.flags import Flags
from pytest_rig.tools.importers.cards import Cards, from_variables, of_worker


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hiding_nvidias_cards_leaves_those_that_hip_is_given(hidden):
    assert from_variables({"CUDA_VISIBLE_DEVICES": hidden, "HIP_VISIBLE_DEVICES": "1"}, print) == Cards(["ROCm1"])
    assert from_variables({"CUDA_VISIBLE_DEVICES": hidden}, print) == Cards()


@pytest.mark.parametrize(
    ("devices", "cards"), [("CUDA1/CUDA0", Cards(["CUDA1", "CUDA0"])), ("CUDA1,CPU", None), ("CUDA0,Vulkan1", None)]
)
def test_a_worker_loses_none_of_the_devices_that_it_offers(devices, cards):
    assert of_worker(Flags.parse(["-d", devices], worker=True)) == cards
