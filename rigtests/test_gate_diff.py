"""Differences: the candidate answers every request as the baseline does, whether or not a check was written for it."""

import pytest

from pytest_rig import reply_differences, sampled_differences

pytestmark = [pytest.mark.gate_diff, pytest.mark.launch(cell_if_defined="quick", variants=["baseline", "candidate"])]


@pytest.mark.rehearsed
def test_every_route_and_field_is_answered_as_by_the_baseline(rig, judge):
    """On a generated model that rounding cannot move, with the launch's own flags and chat template."""
    judge(reply_differences(rig))


@pytest.mark.shares_boots
def test_the_real_model_is_served_as_by_the_baseline(rig, judge):
    """Its tokenizer, its template, and the fields and the work of forced replies."""
    judge(sampled_differences(rig))
