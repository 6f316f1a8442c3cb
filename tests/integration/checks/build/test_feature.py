"""Log evidence of a feature."""

from pytest_rig import (
    feature_evidence,
)


def test_a_restricted_shape_is_reported_as_restricted(bench):
    b = bench(
        "variants.candidate.args = '-lm none'\nfeature = { evidence = 'load_mode = none', processes = ['server'] }"
    )
    result = feature_evidence(b.serve())
    b.judge(result)
    assert result.notes == ["restricted shape: the feature is not expected in w1, w2"]
