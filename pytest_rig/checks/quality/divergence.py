"""Perplexity, KL divergence and top tokens against a reference, through llama-perplexity over the rig's workers.

The reference's run writes its logits to a base file, and the candidate's run is scored against that file. `quality`
collects each side's `Scoring`. `compare_scores` judges those, and runs nothing.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from pytest_rig.checks.common.tools import untested_difference
from pytest_rig.checks.quality.reference_logits import BaseFile
from pytest_rig.checks.quality.scoring import flags_left_out, read_scores, run_perplexity, text_to_score
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, InputError, NotApplicable, RigFault, unfit
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import perplexity
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.perplexity import Scores
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.plan.requirements import NOT_OURS
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

measures(
    perplexity=Measure(),
    reference_perplexity=Measure(),
    perplexity_ratio=Measure("ratio"),
    kld=Measure("nats"),
    kld_p99=Measure("nats"),
    same_top=Measure("share"),
    scored_tokens=Measure("tokens"),
)

_FEWEST_TOKENS = 100
"""With fewer, llama-perplexity gives no statistics."""
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Scoring:
    """What `quality` collects from one side."""

    name: str
    """Of the launch, for messages."""
    scores: Scores
    left_out: Flags = field(default_factory=Flags)
    """The launch's flags that llama-perplexity does not take."""
    from_cache: bool = False
    """The scores and the base file are those of an earlier run."""


def quality(
    rig: Rig, reference: str | Launch = BASELINE, candidate: str | Launch = CANDIDATE, *, cell: str | None = None
) -> Result:
    """Compares how two sides predict a text. Each is a variant's name or a `rig.plan(...)`.

    The rig's `quality` table says which text, and how much of it.
    """
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    settings = rig.config.quality
    cell = cell or rig.cell or settings.cell
    old = rig.plan(reference, cell) if isinstance(reference, str) else reference
    new = rig.plan(candidate, cell) if isinstance(candidate, str) else candidate
    text = text_to_score(rig.config)
    if reason := _why_not_worth_its_time(rig, old, new, text):
        raise NotApplicable(reason)
    rig.session.take()
    if settings.optional and not (_has_the_tool(rig, old) and _has_the_tool(rig, new)):
        raise NotApplicable(f"a build has no {perplexity.PROGRAM[0]}")
    asked = Differences.between(old, new) if rig.config.measure_rounding else None
    if asked and asked.change_model and _vocabulary_size(rig, old) != _vocabulary_size(rig, new):
        raise NotApplicable("the two models have different vocabularies, so their KL divergence is not defined")

    outputs = Result("Output of llama-perplexity", launch=new)
    try:
        old_scoring, base = _score_reference(rig, old, text, outputs)
        new_scoring = _score_candidate(rig, new, text, base, outputs)
    except BaseException:
        rig.test.add(outputs)  # there is no other result to show what the tool said
        raise

    result = compare_scores(old_scoring, new_scoring, asked)
    result.launch = new
    result.texts = outputs.texts
    rig.test.add(result)
    return result


def _why_not_worth_its_time(rig: Rig, old: Launch, new: Launch, text: str) -> str | None:
    """Why the tool should not run within the test's allowance, or None if it should.

    It runs whatever it costs if the rig has its own `quality` table, or if a change of precision needs its figures.
    """
    allowance = rig.test.allowance
    settings = rig.config.quality
    if not allowance.is_limited or settings.model_fields_set - {"optional"}:
        return None
    asked = Differences.between(old, new)
    if asked.change_model or any(Flags().name_of(flag) in asked.changes for flag in ("-ctk", "-ctv")):
        return None
    boots = [boot.seconds for boot in rig.session.boots if not boot.launch.rig.is_stand_in]
    tokens = min(settings.context * settings.chunks, len(text) // _CHARACTERS_A_TOKEN)
    seconds = 2 * (min(boots, default=0.0) + allowance.seconds_for(tokens))
    if seconds <= allowance.seconds:
        return None
    return (
        f"llama-perplexity would load the model twice more and take about {seconds:.0f} s; "
        "the parity tests compare the predictions through the server"
    )


def compare_scores(reference: Scoring, candidate: Scoring, asked: Differences | None = None) -> Result:
    """The metrics of the candidate against the reference, with the default bars.

    `asked` is how the user has changed the candidate's launch, where its predictions are also compared through the
    server. That covers the flags that the tool does not take.
    """
    old, new = reference.scores, candidate.scores
    result = Result(f"Quality of {candidate.name} against {reference.name}")
    result.bars = {"kld": at_most(0.02), "same_top": at_least(0.9), "perplexity_ratio": at_most(1.05)}
    result.measure("perplexity", new.perplexity)
    result.measure("reference_perplexity", old.perplexity)
    result.measure("perplexity_ratio", new.perplexity / old.perplexity)
    result.measure("kld", new.kld)
    result.measure("kld_p99", new.kld_p99)
    result.measure("same_top", new.same_top)
    result.measure("scored_tokens", old.tokens)
    if reference.from_cache:
        result.notes.append(f"the base file of {reference.name} came from the cache")
    untested = untested_difference("llama-perplexity", reference.left_out, candidate.left_out)
    if untested and asked is None:
        result.findings.append(untested)
    elif untested:
        result.notes.append(untested.message)
    if asked and asked.change_predictions:
        result.changes.append(
            f"llama-perplexity: KL divergence {new.kld:.3f} nats, perplexity {result['perplexity_ratio']:.2f}x"
        )
        if new.perplexity < old.perplexity:  # it differs from the reference because it is better
            result.informative = {"kld", "same_top"}
    return result


def _vocabulary_size(rig: Rig, launch: Launch) -> list[str]:
    """The number of tokens of the launch's model, as its server has logged it."""
    log = rig.session.any_boot(launch, rig.test).logs[SERVER]
    return re.findall(r"\bn_vocab += (\d+)", log.text)[:1]


def _has_the_tool(rig: Rig, launch: Launch) -> bool:
    """Whether the launch's build comes with llama-perplexity."""
    return rig.session.hosts.programs.has(launch.server, perplexity.PROGRAM)


def _score_reference(rig: Rig, launch: Launch, text: str, outputs: Result) -> tuple[Scoring, BaseFile]:
    """The reference's scores and its base file: from the cache if they are there, else from a run of the tool."""
    settings = rig.config.quality
    left_out = flags_left_out(rig, launch)
    with rig.workers_only(launch) as deployment:
        base = BaseFile(deployment, [text, settings.context, settings.chunks])
        cached = base.scores()
        scores = cached or _write_base(rig, deployment, base, text, outputs)
    return Scoring(str(launch), scores, left_out, from_cache=cached is not None), base


def _write_base(rig: Rig, deployment: Deployment, base: BaseFile, text: str, outputs: Result) -> Scores:
    """Runs the tool so that it writes the base file, and returns its scores. A base that is of no use is removed."""
    launch = deployment.launch
    try:
        output = run_perplexity(rig, deployment, text, outputs, "--kl-divergence-base", base.draft)
        scores = read_scores(launch, output)
        if not math.isfinite(scores.perplexity):
            raise unfit(Cause.DEGENERATE_OUTPUT, f"the perplexity of {launch} is {scores.perplexity}", SERVER)
        if scores.tokens < _FEWEST_TOKENS:
            problem = f"{scores.tokens} tokens were scored, and a comparison needs {_FEWEST_TOKENS}"
            raise InputError(f"{rig.config.where('quality')}: {problem}; raise `chunks`, or give a longer `text`")
    except (RigFault, InputError):
        if not deployment.hosts.alarm.finding:  # after an alarm, the host may be unable to answer
            base.discard()
        raise
    base.keep(scores)
    return scores


def _score_candidate(rig: Rig, launch: Launch, text: str, base: BaseFile, outputs: Result) -> Scoring:
    """Runs the tool against the reference's base file. A base that it cannot read is removed from the cache."""
    left_out = flags_left_out(rig, launch)
    with rig.workers_only(launch) as deployment:
        output = run_perplexity(rig, deployment, text, outputs, "--kl-divergence", "--kl-divergence-base", base.path)
    if perplexity.rejects_base(output):
        base.discard()
        message = f"llama-perplexity could not read {base.path}, which is now removed; is that disk full?"
        raise unfit(Cause.NOT_MEASURED, message, SERVER, output.strip().splitlines()[-3:])
    return Scoring(str(launch), read_scores(launch, output), left_out)
