"""Runs llama-perplexity on the rig's text, in the server's place, and reads its scores."""

from __future__ import annotations

from pathlib import Path

from pytest_rig.checks.common.prose import real_text
from pytest_rig.checks.common.tools import run_tool
from pytest_rig.config.rig import SERVER, RigConfig
from pytest_rig.config.variables import expand_path
from pytest_rig.core.outcomes import Cause, Finding, InputError
from pytest_rig.core.text import read_text
from pytest_rig.judge.results import Result
from pytest_rig.llama import perplexity
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.perplexity import Scores
from pytest_rig.plan.commands import model_flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.rig import Rig

_TRIES = 4
"""The tool can lose its last lines, with the results, when it exits. It is then run again."""


def perplexity_of(rig: Rig, launch: Launch, result: Result) -> float:
    """The launch's perplexity on the rig's text. The tool's output is attached to `result`."""
    text = text_to_score(rig.config)
    with rig.workers_only(launch) as deployment:
        output = run_perplexity(rig, deployment, text, result)
        return read_scores(launch, output).perplexity


def text_to_score(rig: RigConfig) -> str:
    """The contents of the rig's `quality.text` file, or else the text that comes with this package."""
    if rig.quality.text is None:
        return real_text()
    try:
        return read_text(Path(expand_path(rig, "quality.text", rig.quality.text)))
    except InputError as error:
        raise InputError(f"{rig.where('quality.text')}: {error}") from None


def flags_left_out(rig: Rig, launch: Launch) -> Flags:
    """Those of the launch's flags that its llama-perplexity does not take."""
    # No worker is running yet, and the endpoints do not matter here.
    endpoints = {worker.name: "" for worker in launch.workers}
    _, left_out = _translate_flags(rig, launch, endpoints)
    return left_out


def _translate_flags(rig: Rig, launch: Launch, endpoints: dict[str, str]) -> tuple[list[str], Flags]:
    """The arguments for llama-perplexity that stand for the launch's flags, and the flags that it does not take."""
    abilities = rig.session.hosts.programs.abilities(launch.server, perplexity.PROGRAM)
    return perplexity.translate(model_flags(launch, endpoints), abilities, rig.config.quality.context)


def run_perplexity(rig: Rig, deployment: Deployment, text: str, result: Result, *more_arguments: str) -> str:
    """Runs llama-perplexity on `text` over the deployment's workers. Attaches its output to `result` and returns it."""
    launch = deployment.launch
    text_path = deployment.hosts.links[launch.server.host].upload("quality.txt", text.encode())
    arguments, _ = _translate_flags(rig, launch, deployment.endpoints)
    arguments += ["-f", text_path, "--chunks", str(rig.config.quality.chunks), *more_arguments]
    rig.test.say(f"perplexity of {launch}")
    for _try in range(_TRIES):
        output = run_tool(deployment, perplexity.PROGRAM, arguments).text
        if not perplexity.is_cut_short(output):
            break
    result.texts[f"llama-perplexity ({launch}, {deployment.folder.name})"] = output
    return output


def read_scores(launch: Launch, output: str) -> Scores:
    """The scores in llama-perplexity's output. Raises if there are none, as the tool exits with 0 even then."""
    if shortage := perplexity.shortage_in(output):
        has, needs = shortage
        problem = f"the text has {has} tokens, and this `context` needs {needs}"
        raise InputError(f"{launch.rig.where('quality')}: {problem}; give a longer `text`, or lower `context`")
    scores = perplexity.scores_in(output)
    if scores is None:
        errors = [line for line in output.splitlines() if " E " in line or "failed" in line]
        message = "llama-perplexity ended without a result"
        raise launch.fault(Finding(Cause.NOT_MEASURED, message, SERVER, tuple(errors[-3:])))
    return scores
