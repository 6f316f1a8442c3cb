"""Speculation makes drafts, accepts some, and changes no answer."""

from __future__ import annotations

from typing import Any

from pytest_rig.checks.api.batching import UNPENALISED, score_answer
from pytest_rig.checks.api.expect import Checker, require, require_of_model
from pytest_rig.checks.common import prose
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(drafted=Measure("tokens"), acceptance=Measure("share"))

_GENERATED = 64
_SHORTEST_ANSWER = 32
"""A draft from the prompt needs about half as many tokens to match."""


def speculates(flags: Flags) -> bool:
    """Whether the flags ask for speculative decoding of any kind."""
    return flags.value("--spec-type") not in (None, "none") or "-md" in flags or "--spec-default" in flags


def _requests(server: Server) -> list[tuple[list[int], dict[str, Any]]]:
    """Two prompts with their options, whose continuations are easy to draft.

    The first is a text to copy. The second is for a model that copies nothing: a bias makes it say one word over and
    over, so a draft from the prompt is right at first, and wrong where the prompt's own runs of that word end.
    """
    text = prose.prompt(server, server.test.random("speculation"), 96)
    word = server.tokenize(" no more")[-1]
    to_copy = text * 2 + text[:32]
    with_runs = (text[:40] + [word] * 8) * 4 + text[:40]
    return [(to_copy, UNPENALISED), (with_runs, UNPENALISED | {"logit_bias": [[word, 100]]})]


def _without_speculation(rig: Rig, launch: Launch) -> Launch:
    flags = [flag.name for flag in launch.server.settings if flag.name.startswith(("--spec-", "--draft"))]
    variables = [name for name in launch.server.env if "SPEC" in name or "DRAFT" in name]
    return rig.plan(unset=[*flags, *variables])


def speculation(rig: Rig) -> Result:
    """Drafts are made and accepted, and the same launch without speculation agrees with each token."""
    launch = rig.plan()
    if launch.server.attached or not speculates(launch.server.settings):
        raise NotApplicable("the launch does not speculate")
    server = rig.serve(launch)
    result = Result("Speculation", launch=launch)
    rig.test.add(result)

    requests = _requests(server)
    generated = max(_SHORTEST_ANSWER, server.allowance.generated_tokens(_GENERATED, 0.2))
    replies = [server.complete(prompt, generated, **options) for prompt, options in requests]
    drafted = sum(reply.timings.get("draft_n", 0) for reply in replies)
    accepted = sum(reply.timings.get("draft_n_accepted", 0) for reply in replies)
    result.measure("drafted", drafted)
    copying = replies[0].timings
    if copying.get("draft_n"):
        result.measure("acceptance", copying["draft_n_accepted"] / copying["draft_n"], of="copying")
    if drafted:
        result.measure("acceptance", accepted / drafted)

    plain = rig.serve(_without_speculation(rig, launch))
    check = Checker(plain, result)
    with check.whole_check():
        with check.part():
            message = "the launch asks for speculation, and nothing was drafted"
            require(drafted, "nothing-drafted", message, Cause.FEATURE_INACTIVE)
            message = f"none of {drafted} drafted tokens was accepted, so nothing shows that one would be right"
            require_of_model(accepted, "nothing-accepted", message)
        for (prompt, options), reply in zip(requests, replies, strict=True):
            with check.part("under speculation"):
                score_answer(plain, check, prompt, reply, **options)
    return result
