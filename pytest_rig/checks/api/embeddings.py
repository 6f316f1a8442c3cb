"""Embeddings and reranking: a batch gives what its items give alone, and what the baseline gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_rig.checks.api.answers import MODEL
from pytest_rig.checks.api.expect import answered, expect, expect_equal, post_json, reporting
from pytest_rig.checks.common import prose
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

Vectors = list[list[float]]
_ROUNDING = 0.1
"""As a share of how far different texts lie apart."""


def _embed(server: Server, texts: Sequence[str]) -> Vectors:
    with answered(server):
        data = server.openai.embeddings.create(model=MODEL, input=list(texts)).data
        return [item.embedding for item in sorted(data, key=lambda item: item.index)]


def _rank(server: Server, texts: Sequence[str]) -> Vectors:
    reply = post_json(server, "/v1/rerank", {"query": "Who mended the boats?", "documents": texts})
    with answered(server):
        return [[float(item["relevance_score"])] for item in sorted(reply["results"], key=lambda item: item["index"])]


def _expect_alike(found: Vectors, wanted: Vectors, otherwise: str, cause: Cause) -> None:
    spread = max(math.dist(one, other) for one in wanted for other in wanted)
    expect(spread > 0, "different texts give the same result, or one that is no number")
    expect_equal("the shape of the result", list(map(len, found)), list(map(len, wanted)))
    moved = max(map(math.dist, found, wanted)) / spread
    expect(moved <= _ROUNDING, f"{otherwise}, by {moved:.0%} of what different texts do", cause)


def embeddings(rig: Rig) -> Result:
    """Or reranking, where the launch is for that."""
    launch = rig.plan()
    flags = launch.server.settings
    ranks = "--rerank" in flags or flags.value("--pooling") == "rank"
    if not ranks and ("--embedding" not in flags or flags.value("--pooling") == "none"):
        raise NotApplicable("the launch serves neither pooled embeddings nor reranking")
    compute = _rank if ranks else _embed
    result, rng = Result("Reranking" if ranks else "Embeddings", launch=launch), rig.test.random("embeddings")
    rig.test.add(result)
    texts = [" ".join(prose.sentence(rng) for _ in range(count)) for count in (1, 3, 2, 1, 2)]
    server, alone = rig.serve(launch), None
    with reporting(server, result):
        alone = [vector for text in texts for vector in compute(server, [text])]
        _expect_alike(
            compute(server, texts), alone, "in a batch, a text's result differs from its own", Cause.API_BROKEN
        )
    if not rig.has_variant(BASELINE):
        result.notes.append("the rig has no baseline to compare with")
    elif alone:
        baseline = rig.serve(rig.plan(BASELINE))
        with reporting(baseline, result):
            theirs = [vector for text in texts for vector in compute(baseline, [text])]
            _expect_alike(alone, theirs, "a text's result differs from the baseline's", Cause.PARITY_BROKEN)
    return result
