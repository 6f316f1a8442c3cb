"""Speculation makes drafts, accepts some, and changes no answer."""

from __future__ import annotations

from typing import Any

from pytest_rig.checks.api.batching import UNPENALISED, expect_only_rounding
from pytest_rig.checks.api.expect import expect, reporting
from pytest_rig.checks.common import prose
from pytest_rig.core.outcomes import Cause, NotApplicable
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.flags import Flags
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.server import Server

measures(drafted=Measure("tokens"), acceptance=Measure("share"))

_GENERATED = 64


def speculates(flags: Flags) -> bool:
    return flags.value("--spec-type") not in (None, "none") or "-md" in flags or "--spec-default" in flags


def _requests(server: Server) -> list[tuple[list[int], dict[str, Any]]]:
    """A text to copy, and for a model that copies nothing, a run of one word that a bias makes it say.

    A draft of that run is right at first, and wrong where the prompt's own runs end.
    """
    text, word = prose.prompt(server, server.test.random("speculation"), 96), server.tokenize(" no more")[-1]
    runs = (text[:40] + [word] * 8) * 4 + text[:40]
    return [(text * 2 + text[:32], UNPENALISED), (runs, UNPENALISED | {"logit_bias": [[word, 100]]})]


def speculation(rig: Rig) -> Result:
    """Each token is scored by the same launch without speculation."""
    launch = rig.plan()
    if launch.server.attached or not speculates(flags := launch.server.settings):
        raise NotApplicable("the launch does not speculate")
    server, result = rig.serve(launch), Result("Speculation", launch=launch)
    rig.test.add(result)
    requests = _requests(server)
    replies = [server.complete(prompt, _GENERATED, **options) for prompt, options in requests]
    drafted, accepted = (sum(reply.timings.get(key, 0) for reply in replies) for key in ("draft_n", "draft_n_accepted"))
    result.measure("drafted", drafted)
    if natural := replies[0].timings.get("draft_n"):
        result.measure("acceptance", replies[0].timings["draft_n_accepted"] / natural, of="copying")
    result.measure("acceptance", accepted / drafted if drafted else None)

    own = [flag.name for flag in flags if flag.name.startswith(("--spec-", "--draft"))]
    plain = rig.serve(
        rig.plan(unset=[*own, *(name for name in launch.server.env if "SPEC" in name or "DRAFT" in name)])
    )
    with reporting(plain, result):
        for (prompt, options), reply in zip(requests, replies, strict=True):
            expect_only_rounding(plain, result, prompt, reply, "under speculation", **options)
        expect(drafted, "the launch asks for speculation, and nothing was drafted", Cause.FEATURE_INACTIVE)
        expect(
            accepted, f"none of {drafted} drafted tokens was accepted, so nothing shows that one would be right", None
        )
    return result
