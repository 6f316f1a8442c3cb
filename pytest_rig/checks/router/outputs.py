"""Whether every model of a router gives the same outputs on the candidate as on the baseline.

`collect_outputs` loads one model at a time and samples it. `compare_outputs` judges the samples, and sees no server.

A model that generates is judged as the one under test is in `parity/rounding.py`: by forced tokens, against the
baseline's own rounding.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import ntpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common import prose
from pytest_rig.checks.parity.forcing import CannotForce, Step, force, force_in_pieces
from pytest_rig.checks.parity.rounding import TIMES_ROUNDING, Distance
from pytest_rig.checks.router.models import Router
from pytest_rig.config.bars import at_most
from pytest_rig.config.rig import SERVER
from pytest_rig.config.units import show_size
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.judge.results import Measure, Result, measures

measures(
    model_distance=Measure("nats", Cause.PARITY_BROKEN),
    model_rounding=Measure("nats"),
    embedding_distance=Measure("share", Cause.PARITY_BROKEN),
)

_PROMPT_TOKENS = 96
_FORCED_TOKENS = 48

# On a CPU the baseline's two ways can agree exactly while another build's kernels do not. The other models get no boot
# with nudged flags to show that, so the limit has a minimum.
_LEAST_LIMIT = 0.2
"""Nats. Two real builds were 0.06 apart on SmolLM2."""
_LEAST_LIMIT_WITH_A_COARSE_CACHE = 0.5
"""Nats. With a q4_0 cache, which amplifies rounding, the same builds were 0.17 apart."""
_FINE_CACHE_TYPES = {"f32", "f16", "bf16", "q8_0"}
_MOST_LIMIT = 1.0
"""Nats. If rounding alone calls for a wider limit, even unrelated weights might pass it."""
_EMBEDDING_LIMIT = 0.1
"""As a share of how far the results for different texts lie apart."""


@dataclass
class Sample:
    """What one model gave on one boot. A model has either logprobs or vectors, unless there is a `problem`."""

    tokens: list[int] = field(default_factory=list)
    """The text that was scored, in the model's own tokens."""
    cold: list[Step] = field(default_factory=list)
    """Its forced end, after the rest was prefilled in one batch. Empty if the server gives no probabilities."""
    warm: list[Step] = field(default_factory=list)
    """The same, after the rest went into the cache in pieces."""
    has_coarse_cache: bool = False
    """Its KV cache is quantised to fewer than eight bits."""
    vectors: list[list[float]] = field(default_factory=list)
    """For each sentence, its embedding, or its rank score alone."""
    wrong_file: Finding | None = None
    problem: Finding | None = None
    """Why there is no sample: a fault if the model failed, and a finding with no cause if it was not tried."""


def collect_outputs(router: Router, sentences: Sequence[str]) -> dict[str, Sample]:
    """Samples each model that the router lists, with no other model loaded. Returns the samples by name."""
    samples = {}
    served_first = sorted(router.models, key=lambda name: name != router.served)  # it is loaded already
    for name in served_first:
        router.unload_all(but=name)
        if reason := _why_not_to_load(router, name):
            samples[name] = Sample(problem=Finding(None, reason))
            continue
        try:
            router.load(name)
            samples[name] = _sample(router, name, sentences)
        except RigFault as fault:
            if router.server.deployment.fault:
                raise  # the router has been stopped, so no other model can be tried
            samples[name] = Sample(problem=fault.finding)
    return samples


def _why_not_to_load(router: Router, name: str) -> str | None:
    """Why loading this model might harm the rig or cannot work, or None if it may be loaded."""
    model = router.models[name]
    if name == router.served:
        return None
    if foreign := router.foreign_workers(name):
        return f"it uses workers that are not the rig's: {', '.join(sorted(foreign))}"
    if model.size is None:
        # With --offline a child takes a repository's model from llama.cpp's cache, and never downloads it.
        if "--hf-repo" in model.flags and "--offline" in model.flags:
            return None
        return f"its file {model.path} is missing" if model.path else "it would have to be downloaded"
    if not model.workers:  # the memory of an attached worker is unknown
        hosts = router.server.deployment.hosts
        hosts.sample()
        room = sum(max(0, reading["free"] - reading["floor"]) for reading in hosts.telemetry.latest.values())
        if model.size > room:
            return f"its file has {show_size(model.size)}, and only {show_size(room)} are free above the floors"
    return None


def _sample(router: Router, name: str, sentences: Sequence[str]) -> Sample:
    """Has one loaded model predict a text, or embed or rank the sentences, whichever it is for."""
    model = router.models[name]
    server = router.server
    server.test.say(f"sampling {name}")
    sample = Sample(wrong_file=wrong_file(name, model.path, router.file_of(name)))
    if model.ranks:
        reply = server.call("/rerank", {"model": name, "query": "Who mended the boats?", "documents": sentences})
        in_order = sorted(reply["results"], key=lambda item: item["index"])
        sample.vectors = [_numbers([item["relevance_score"]]) for item in in_order]
    elif not model.generates:
        for sentence in sentences:
            (item,) = server.call("/embeddings", {"model": name, "content": sentence})
            sample.vectors.append(_numbers(item["embedding"][-1]))  # without pooling, each token has a vector
    else:
        sample.has_coarse_cache = not router.cache_types(name) <= _FINE_CACHE_TYPES
        tokenized = server.call("/tokenize", {"model": name, "content": prose.real_text(), "add_special": True})
        sample.tokens = tokenized["tokens"][: _PROMPT_TOKENS + _FORCED_TOKENS]
        prompt, forced = sample.tokens[:_PROMPT_TOKENS], sample.tokens[_PROMPT_TOKENS:]
        with contextlib.suppress(CannotForce):
            cold = force(server, prompt, forced, model=name, id_slot=0, cache_prompt=False)
            sample.cold, sample.warm = cold, force_in_pieces(server, prompt, forced, model=name)
    return sample


def _numbers(values: Sequence[float | None]) -> list[float]:
    """The values of a JSON list, in which the server writes NaN as null."""
    return [math.nan if value is None else value for value in values]


def wrong_file(name: str, expected_path: str, reported_path: str) -> Finding | None:
    """A finding if a model's child reports a file of another name than the router lists for it; else None."""
    reported = ntpath.basename(reported_path)  # ntpath splits at both kinds of slash
    if not expected_path or reported == ntpath.basename(expected_path):
        return None
    message = f"a request for model {name} was answered from {reported}"
    return Finding(Cause.API_BROKEN, message, SERVER, key=f"answered-from-another-file[{name}]")


def compare_outputs(
    baseline: Mapping[str, Sample], candidate: Mapping[str, Sample], *, tolerance: float = 0.0
) -> Result:
    """Judges every model of either side: each gets a metric with a bar, or a finding that names it.

    `tolerance` is a mean difference in nats that is allowed in any case, for a launch that was changed on purpose.
    """
    result = Result("Every model against the baseline")
    for name in {**candidate, **baseline}:
        old = baseline.get(name)
        new = candidate.get(name)
        if new is None:
            message = f"the baseline serves model {name}, and the candidate does not list it"
            result.find(Cause.CONFIG_DRIFT, message, key=f"model-not-listed[{name}]")
        elif old is None:
            _not_shown(result, name, "the baseline does not serve it")
        elif old.problem:
            _not_shown(result, name, old.problem.message, old.problem.lines)
        elif new.problem:
            result.findings.append(finding_of_model(name, new.problem))
        elif old.vectors:
            _compare_vectors(result, name, old.vectors, new.vectors)
        else:
            _compare_logprobs(result, name, old, new, tolerance)
    return result


def finding_of_model(name: str, problem: Finding) -> Finding:
    """The `problem` of a sample as a finding that names the model."""
    if problem.cause is None:
        message = f"model {name} is not shown: {problem.message}"
        return dataclasses.replace(problem, message=message, key=f"model-not-shown[{name}]")
    message = problem.message if f"model {name}" in problem.message else f"model {name}: {problem.message}"
    return dataclasses.replace(problem, message=message, key=f"model[{name}]:{problem.key}")


def _not_shown(result: Result, name: str, reason: str, lines: tuple[str, ...] = ()) -> None:
    """Adds the inconclusive finding for a model that could not be compared."""
    result.findings.append(finding_of_model(name, Finding(None, reason, lines=lines)))


def _compare_logprobs(result: Result, name: str, old: Sample, new: Sample, tolerance: float) -> None:
    """Adds how far a generating model's logprobs differ from the baseline's, with a bar that allows for rounding."""
    if new.tokens != old.tokens:
        message = f"model {name} splits a text into other tokens than on the baseline"
        result.find(Cause.PARITY_BROKEN, message, key=f"other-tokens[{name}]")
        return
    if not _are_numbers(old):
        _not_shown(result, name, "the baseline does not report the probability of a forced token")
        return
    if not _are_numbers(new):
        message = f"model {name} gives forced tokens no probability, or one that is not a number"
        result.find(Cause.PARITY_BROKEN, message, key=f"malformed-logprobs[{name}]")
        return
    rounding = Distance.between(old.cold, old.warm).mean
    distance = max(Distance.between(old.cold, new.cold).mean, Distance.between(old.warm, new.warm).mean)
    result.measure("model_rounding", rounding, of=name)
    result.measure("model_distance", distance, of=name)

    least_limit = _LEAST_LIMIT_WITH_A_COARSE_CACHE if old.has_coarse_cache else _LEAST_LIMIT
    limit = max(least_limit, TIMES_ROUNDING * rounding)
    if limit > _MOST_LIMIT:
        _not_shown(result, name, f"on the baseline, rounding alone moves its logprobs by {rounding:.2f} nats")
    metric = f"model_distance[{name}]"
    result.bars[metric] = at_most(round(max(limit, tolerance), 3))
    message = f"model {name} predicts a text differently than on the baseline; are its weights and flags the same?"
    result.on_miss[metric] = Finding(Cause.PARITY_BROKEN, message, SERVER)


def _are_numbers(sample: Sample) -> bool:
    return bool(sample.cold) and not any(math.isnan(step.logprob) for step in sample.cold + sample.warm)


def _compare_vectors(result: Result, name: str, old: list[list[float]], new: list[list[float]]) -> None:
    """Adds how far an embedding or ranking model's results moved, as a share of how far different texts lie apart."""
    spread = max(math.dist(one, other) for one in old for other in old)
    if not _are_finite(old) or spread == 0:
        _not_shown(result, name, "on the baseline, its results do not tell different texts apart")
    elif list(map(len, new)) != list(map(len, old)) or not _are_finite(new):
        message = f"model {name} gives results of another size than on the baseline, or ones that are not numbers"
        result.find(Cause.PARITY_BROKEN, message, key=f"malformed-vectors[{name}]")
    else:
        result.measure("embedding_distance", max(map(math.dist, old, new)) / spread, of=name)
        metric = f"embedding_distance[{name}]"
        result.bars[metric] = at_most(_EMBEDDING_LIMIT)
        message = f"model {name} gives other results than on the baseline; are its weights and flags the same?"
        result.on_miss[metric] = Finding(Cause.PARITY_BROKEN, message, SERVER)


def _are_finite(vectors: list[list[float]]) -> bool:
    return all(math.isfinite(value) for vector in vectors for value in vector)
