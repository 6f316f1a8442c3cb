"""Quality: the candidate predicts a text as the baseline does."""

import pytest

from pytest_rig import at_least, at_most, quality

pytestmark = [pytest.mark.gate_quality, pytest.mark.launch(variants=["baseline", "candidate"], fresh=True)]


@pytest.mark.each("variant", lambda rig: rig.quality.candidates)
def test_predicts_like_the_baseline(rig, judge, variant):
    """KL divergence, top tokens and perplexity stay within their bars."""
    result = quality(rig, "baseline", variant)
    judge(result, kld=at_most(0.02), same_top=at_least("90%"), perplexity_ratio=at_most(1.05))
