"""Embeddings of a launch that gives a vector for each token."""

import pytest
from faults import altered_model

from pytest_rig import embeddings

ALONE = 'workers = []\nunset = "-ts"\nargs = "--embeddings"\n'


@pytest.mark.parametrize(
    ("candidate", "keys"),
    [
        ('args = "--pooling none"', []),
        ('model = "ALTERED"', ["embeddings/changed"]),
        ('args = "--pooling last"', ["embeddings/pooling-changed"]),
    ],
)
def test_they_are_compared_with_the_baselines(bench, sandbox, candidate, keys):
    altered = altered_model(sandbox / "m.gguf", "tiny", "blk.1.attn_v.weight", 2)
    rig = bench(f"{ALONE}variants.candidate.{candidate.replace('ALTERED', str(altered))}").rig
    assert [finding.key for finding in embeddings(rig).findings] == keys
