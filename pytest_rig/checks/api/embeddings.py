"""Embeddings and reranking: a batch gives what its items give alone, and what the baseline gives."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.checks.api.answers import MODEL
from pytest_rig.checks.api.expect import Checker, require
from pytest_rig.checks.api.sending import expecting_an_answer, post, post_json
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.comparison import Comparison, compare
from pytest_rig.config.rig import BASELINE
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Result
from pytest_rig.llama.flags import Flags
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

Vectors = list[list[float]]
"""One for each text. A rank is a vector of one number."""

_ROUNDING = 0.1
"""How far a text's vector may move, as a share of how far different texts lie apart."""


@dataclass(frozen=True)
class Embedded:
    """What one server made of the texts."""

    alone: Vectors
    """From a request for each text. Empty if the server gave none that can be used."""
    result: Result
    """The faults that show without another server to compare with."""
    is_unpooled: bool = False
    """Whether the server gave a vector for each token, of which the last was kept."""


def reranks(flags: Flags) -> bool:
    """Whether a server with these flags gives ranks in place of embeddings."""
    return "--rerank" in flags or flags.value("--pooling") == "rank"


def embeddings(rig: Rig) -> Result:
    """Checks embeddings, or reranking where the launch is for that."""
    launch = rig.plan()
    flags = launch.server.settings
    ranks = reranks(flags)
    if not ranks and "--embedding" not in flags:
        raise NotApplicable("the launch serves neither embeddings nor reranking")

    if rig.has_variant(BASELINE):
        (result,) = compare(rig, Comparison(functools.partial(_collect, ranks=ranks), compare_embeddings))
        return result
    result = _collect(rig.serve(launch), rig.test.random("embeddings"), ranks=ranks).result
    result.launch = launch
    result.notes.append("the rig has no baseline to compare with")
    rig.test.add(result)
    return result


def _embed(server: Server, texts: Sequence[str]) -> Vectors:
    with expecting_an_answer(server):
        items = server.openai.embeddings.create(model=MODEL, input=list(texts)).data
        in_order = sorted(items, key=lambda item: item.index)
        return [list(map(float, item.embedding)) for item in in_order]


def _embed_unpooled(server: Server, texts: Sequence[str]) -> Vectors:
    """Each text's last vector, from a server that gives one for every token. It depends on the whole text."""
    with expecting_an_answer(server):
        items = server.call("/embeddings", {"input": list(texts)})
        in_order = sorted(items, key=lambda item: item["index"])
        return [list(map(float, item["embedding"][-1])) for item in in_order]


def _is_unpooled(server: Server) -> bool:
    """Whether the launch or its model has no pooling. llama.cpp then refuses OpenAI's endpoint, and says so."""
    exchange = post(server, "/v1/embeddings", {"input": "Go"})
    return exchange.status == 400 and b"Pooling type 'none'" in exchange.reply


def _rank(server: Server, texts: Sequence[str]) -> Vectors:
    items = post_json(server, "/v1/rerank", {"query": "Who mended the boats?", "documents": texts}, "results")
    with expecting_an_answer(server):
        in_order = sorted(items, key=lambda item: item["index"])
        return [[float(item["relevance_score"])] for item in in_order]


def _collect(server: Server, rng: random.Random, *, ranks: bool) -> Embedded:
    """Sends five texts one by one, and then as a batch, which must give the same."""
    compute = _rank if ranks else _embed
    texts = [_text(rng, sentences) for sentences in (1, 3, 2, 1, 2)]
    check = Checker(server, Result("Reranking" if ranks else "Embeddings"))

    alone: Vectors = []
    with check.part("one by one", cuts_short=True):
        if not ranks and _is_unpooled(server):
            compute = _embed_unpooled
        vectors = [vector for text in texts for vector in compute(server, [text])]
        _require_usable(vectors, len(texts))
        require(_spread(vectors) > 0, "all-alike", "different texts give the same result")
        alone = vectors
    if alone:
        with check.part("in a batch"):
            batch = compute(server, texts)
            _require_usable(batch, len(texts))
            require(len(batch[0]) == len(alone[0]), "length", "the vectors have another length than they have alone")
            moved = _relative_move(batch, alone)
            message = f"a text's result differs from its own alone, by {moved:.0%} of what different texts do"
            # Once it is as far off as another text, a result is simply wrong, and more says nothing.
            check.expect(moved <= _ROUNDING, "differs", message, size=min(moved, 1.0))
    return Embedded(alone, check.result, is_unpooled=compute is _embed_unpooled)


def _text(rng: random.Random, sentences: int) -> str:
    return " ".join(prose.sentence(rng) for _ in range(sentences))


def _require_usable(vectors: Vectors, count: int) -> None:
    """There must be `count` vectors of one length, with nothing but finite numbers."""
    require(len(vectors) == count, "count", f"{count} texts gave {len(vectors)} results")
    require(len(set(map(len, vectors))) == 1, "uneven-lengths", "the vectors differ in length")
    is_finite = all(math.isfinite(number) for vector in vectors for number in vector)
    require(is_finite, "not-finite", "a result holds something that is no finite number")


def _spread(vectors: Vectors) -> float:
    """The greatest distance between two of the vectors."""
    return max(math.dist(one, other) for one in vectors for other in vectors)


def _relative_move(found: Vectors, wanted: Vectors) -> float:
    """The farthest that a vector lies from its wanted one, as a share of the spread of the wanted ones."""
    return max(map(math.dist, found, wanted)) / _spread(wanted)


def compare_embeddings(baseline: Embedded, candidate: Embedded) -> Result:
    """The candidate's own faults, and a further one if its vectors are not the baseline's."""
    result = Result(candidate.result.title, findings=list(candidate.result.findings))
    result.baseline_findings = baseline.result.findings
    if not candidate.alone:
        return result
    if not baseline.alone:
        message = f"the baseline gave nothing to compare with: {baseline.result.findings[0].message}"
        result.find(None, message, key="embeddings/no-baseline")
    elif candidate.is_unpooled != baseline.is_unpooled:
        unpooled = "candidate" if candidate.is_unpooled else "baseline"
        message = f"only the {unpooled} gives a vector for each token, and not one for each text"
        result.find(Cause.PARITY_BROKEN, message, key="embeddings/pooling-changed")
    elif len(candidate.alone[0]) != len(baseline.alone[0]):
        message = f"a vector has {len(candidate.alone[0])} numbers, and the baseline's has {len(baseline.alone[0])}"
        result.find(Cause.PARITY_BROKEN, message, key="embeddings/length-changed")
    else:
        moved = _relative_move(candidate.alone, baseline.alone)
        if moved > _ROUNDING:
            message = f"a text's result differs from the baseline's, by {moved:.0%} of what different texts do"
            result.find(Cause.PARITY_BROKEN, message, key="embeddings/changed", size=moved)
    return result
