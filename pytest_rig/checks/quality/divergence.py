"""Perplexity, KL divergence and top tokens against a reference, through llama-perplexity over the rig's workers."""

from __future__ import annotations

import math
from pathlib import Path

from pytest_rig.checks.common.tools import run_tool, untested_difference
from pytest_rig.checks.quality.reference_logits import BaseFile
from pytest_rig.config.bars import at_least, at_most
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER, RigConfig
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import Cause, Finding, InputError, NotApplicable, RigFault, unfit
from pytest_rig.core.text import read_text
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama import perplexity
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.perplexity import Scores
from pytest_rig.plan.commands import model_flags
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

_TEXT = "quality.txt"
_TRIES = 4
_FEWEST_TOKENS = 100
"""With fewer, llama-perplexity gives no statistics."""


def quality(
    rig: Rig, reference: str | Launch = BASELINE, candidate: str | Launch = CANDIDATE, *, cell: str | None = None
) -> Result:
    """Each side is a variant's name or a `rig.plan(...)`. The text and its extent are the rig's `quality` table's."""
    if rig.config.server.attached:
        raise NotApplicable(NOT_OURS)
    cell = cell or rig.cell or rig.config.quality.cell
    old, new = (rig.plan(side, cell) if isinstance(side, str) else side for side in (reference, candidate))
    text, settings = _text(rig.config), rig.config.quality
    result = Result(f"Quality of {new} against {old}", launch=new)
    result.bars = {"kld": at_most(0.02), "same_top": at_least(0.9), "perplexity_ratio": at_most(1.05)}
    rig.session.take()
    if settings.optional and not all(
        rig.session.hosts.programs.launcher(x.server).find(perplexity.PROGRAM) for x in (old, new)
    ):
        raise NotApplicable(f"a build has no {perplexity.PROGRAM[0]}")
    rig.test.add(result)
    left_out = [_words(rig, launch, dict.fromkeys(_names(launch), ""))[1] for launch in (old, new)]

    with rig.workers_only(old) as deployment:
        base = BaseFile(deployment, [text, settings.context, settings.chunks])
        if theirs := base.scores():
            result.notes.append(f"the base file of {old} came from the cache")
        else:
            theirs = _make_base(rig, deployment, base, text, result)
    with rig.workers_only(new) as deployment:
        output = _run(rig, deployment, text, result, "--kl-divergence", "--kl-divergence-base", base.path)
    if perplexity.rejects_base(output):
        base.discard()
        message = f"llama-perplexity could not read {base.path}, which is now removed; is that disk full?"
        raise unfit(Cause.NOT_MEASURED, message, SERVER, output.strip().splitlines()[-3:])
    ours = _scores(new, output)

    result.measure("perplexity", ours.perplexity)
    result.measure("reference_perplexity", theirs.perplexity)
    result.measure("perplexity_ratio", ours.perplexity / theirs.perplexity)
    for name in ("kld", "kld_p99", "same_top"):
        result.measure(name, getattr(ours, name))
    result.measure("scored_tokens", theirs.tokens)
    if untested := untested_difference("llama-perplexity", *left_out):
        result.findings.append(untested)
    return result


def perplexity_of(rig: Rig, launch: Launch, result: Result) -> float:
    """On the same text, with no base. The tool's output is attached to `result`."""
    text = _text(rig.config)
    with rig.workers_only(launch) as deployment:
        return _scores(launch, _run(rig, deployment, text, result)).perplexity


def _text(rig: RigConfig) -> str:
    if rig.quality.text is None:
        return Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
    try:
        return read_text(Path(expand_path(rig, "quality.text", rig.quality.text)))
    except InputError as error:
        raise InputError(f"{rig.where('quality.text')}: {error}") from None


def _names(launch: Launch) -> list[str]:
    return [worker.name for worker in launch.workers]


def _words(rig: Rig, launch: Launch, endpoints: dict[str, str]) -> tuple[list[str], Flags]:
    abilities = rig.session.hosts.programs.abilities(launch.server, perplexity.PROGRAM)
    return perplexity.translate(model_flags(launch, endpoints), abilities, rig.config.quality.context)


def _run(rig: Rig, deployment: Deployment, text: str, result: Result, *more: str) -> str:
    launch = deployment.launch
    path = deployment.hosts.links[launch.server.host].upload(_TEXT, text.encode())
    words = _words(rig, launch, deployment.endpoints)[0]
    words += ["-f", path, "--chunks", str(rig.config.quality.chunks), *more]
    rig.test.say(f"perplexity of {launch}")
    for _ in range(_TRIES):
        output = run_tool(deployment, perplexity.PROGRAM, words).text
        if not perplexity.is_cut_short(output):
            break
    result.texts[f"llama-perplexity ({launch}, {deployment.folder.name})"] = output
    return output


def _scores(launch: Launch, output: str) -> Scores:
    if shortage := perplexity.shortage_in(output):
        problem = "the text has {} tokens, and this `context` needs {}".format(*shortage)
        raise InputError(f"{launch.rig.where('quality')}: {problem}; give a longer `text`, or lower `context`")
    if (scores := perplexity.scores_in(output)) is None:
        lines = tuple(line for line in output.splitlines() if " E " in line or "failed" in line)[-3:]
        raise launch.fault(Finding(Cause.NOT_MEASURED, "llama-perplexity ended without a result", SERVER, lines))
    return scores


def _make_base(rig: Rig, deployment: Deployment, base: BaseFile, text: str, result: Result) -> Scores:
    launch = deployment.launch
    try:
        scores = _scores(launch, _run(rig, deployment, text, result, "--kl-divergence-base", base.draft))
        if not math.isfinite(scores.perplexity):
            raise unfit(Cause.DEGENERATE_OUTPUT, f"the perplexity of {launch} is {scores.perplexity}", SERVER)
        if scores.tokens < _FEWEST_TOKENS:
            problem = f"{scores.tokens} tokens were scored, and a comparison needs {_FEWEST_TOKENS}"
            raise InputError(f"{rig.config.where('quality')}: {problem}; raise `chunks`, or give a longer `text`")
    except (RigFault, InputError):
        if not deployment.hosts.alarm.finding:
            base.discard()
        raise
    base.keep(scores)
    return scores
