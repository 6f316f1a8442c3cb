"""Gate R: the model is really split over the workers, with the feature at work in it."""

import pytest

from pytest_rig import composition, feature_evidence, parity, tensor_overrides

pytestmark = [pytest.mark.gate_r, pytest.mark.requires("ownership")]


@pytest.mark.smoke
def test_every_worker_holds_its_share(llama_server, judge):
    """Weights on every worker and GPU, KV where there are layers, and a completion through all of them."""
    judge(composition(llama_server))


@pytest.mark.requires("feature")
def test_the_feature_is_active_where_it_should_be(llama_server, judge):
    judge(feature_evidence(llama_server))


@pytest.mark.requires("feature")
@pytest.mark.launch(variant="control")
def test_the_feature_is_off_in_the_control(llama_server, judge):
    """Otherwise its log line would prove nothing."""
    judge(feature_evidence(llama_server, expected=False))


@pytest.mark.requires(flag="-ot", build_flag="-lv")
@pytest.mark.launch(cell_if_defined="overrides", variants=["candidate"])
def test_every_override_moves_tensors(rig, judge):
    """That takes a boot with `-lv 5`, which a release saves if the weights lie as the baseline's do."""
    judge(tensor_overrides(rig))


@pytest.mark.requires("workers", setting="same_without_rpc")
@pytest.mark.launch(cell_if_defined="quick", variants=["candidate"])
def test_the_split_does_not_change_the_output(rig, judge):
    judge(parity(rig, rig.plan(workers=[], unset="-ts -ot -dev"), "candidate"))
