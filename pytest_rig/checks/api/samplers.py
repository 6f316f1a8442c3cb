"""Sampling does what it is told, judged by the probabilities that the server itself returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNT, NO_THINKING, ask
from pytest_rig.checks.api.expect import api_check, expect, expect_equal, post_json, reporting
from pytest_rig.core.outcomes import NotApplicable, RequestFailed
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Server

_FREE: Json = {"temperature": 4, "top_k": 40, "top_p": 1, "min_p": 0, "logprobs": True, "top_logprobs": 20}
"""So hot that the choice is nearly even among the tokens that a limit leaves."""
_FREE |= {"samplers": ["top_k", "top_p", "min_p", "temperature"], "mirostat": 0, "max_tokens": 12, **NO_THINKING}
_UNPENALISED = {"presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}
_GIVEN: Json = {"temperature": 0.625, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "typical_p": 0.875, "repeat_last_n": 9}
_GIVEN |= {"repeat_penalty": 1.25, "presence_penalty": 0.25, "frequency_penalty": 0.375, "dry_multiplier": 0.5}
_STEPS = 24
_ROUNDING = 1e-3


def _likelier(step: Json) -> list[float]:
    """The probabilities of the tokens that the model preferred to the chosen one."""
    return [math.exp(each["logprob"]) for each in step["top_logprobs"] if each["logprob"] > step["logprob"] + _ROUNDING]


def _steps(server: Server, **limit: Any) -> Iterator[Json]:
    """Those that have their probabilities, which a drafted token does not."""
    rng, count = server.test.random("sampling"), 0
    for _ in range(_STEPS):
        answer = ask(server, **_FREE | limit, seed=rng.randrange(2**31))
        steps = [step for step in answer.steps if step["top_logprobs"]]
        yield from steps
        if (count := count + len(steps)) >= _STEPS:
            return
    expect(count, "logprobs were asked for, and none came")


@api_check
def sampling(server: Server, result: Result) -> None:
    """A seed repeats, and top-k, top-p, min-p, a bias and penalties bind. Without a limit, choices must go past it."""
    with reporting(server, result):
        first, other, again = (ask(server, **_FREE, seed=seed).said for seed in (1, 2, 1))
        expect_equal("with the same seed, the text", again, first)
        expect(first != other, "at a temperature of 4, two seeds give the same text")
    free = list(_steps(server))
    share = round(median(sum(math.exp(each["logprob"]) for each in step["top_logprobs"]) for step in free) / 2, 4)
    limits: dict[str, tuple[float, Callable[[Json], bool]]] = {
        "top_k": (2, lambda step: len(_likelier(step)) >= 2),
        "top_p": (share, lambda step: sum(_likelier(step)) > share + _ROUNDING),
        "min_p": (0.5, lambda step: math.exp(step["logprob"]) < 0.49 * max(_likelier(step), default=0)),
    }
    for name, (value, is_past) in limits.items():
        with reporting(server, result):
            expect(any(map(is_past, free)), f"even without {name}, no choice went past it", None)
            for step in _steps(server, **{name: value}):
                chosen = f"{step['token']!r} was chosen at a probability of {math.exp(step['logprob']):.3g}"
                expect(not is_past(step), f"{name} = {value} does not bind: {chosen}")
    for check in (_logit_bias, _penalties):
        with reporting(server, result):
            check(server)


def _logit_bias(server: Server) -> None:
    options: Json = {"logprobs": True, "top_logprobs": 5, "max_tokens": 1, "samplers": ["temperature"], **NO_THINKING}
    steps = ask(server, **options).steps
    expect(steps and "id" in steps[0], "the logprobs have no token ids", None)
    best = steps[0]["id"]
    (word,) = [token for token in server.tokenize(" the end of it") if token != best][-1:]
    for what, bias in (("-100", {str(best): -100}), ("100", {str(word): 100})):
        chosen = [step["id"] for step in ask(server, logit_bias=bias, **options).steps]
        expect(chosen == [word] if what == "100" else best not in chosen, f"a logit bias of {what} does not bind")


def _penalties(server: Server) -> None:
    """A bias makes the model say one word over and over, and a greater penalty must stop that."""
    options: Json = {"max_tokens": 4, "samplers": ["penalties", "temperature"], "repeat_last_n": 64, **NO_THINKING}
    options |= {"logit_bias": {str(server.tokenize(" the end of it")[-1]): 100}, **_UNPENALISED}
    free = ask(server, **options).said
    for name in ("presence_penalty", "frequency_penalty"):
        penalised: Json = options | {name: 1000}
        expect(ask(server, **penalised).said != free, f"a {name} of 1000 changes nothing")


@api_check
def sampling_settings(server: Server, result: Result) -> None:
    """A chat is sampled with the settings that /completion gets: the request's own, and else the launch's."""
    server.require_text()

    def used(path: str, body: Json) -> Json:
        post_json(server, path, body | {"id_slot": 0, "max_tokens": 1, "cache_prompt": False})
        try:
            slot = server.call("/slots")[0]
        except RequestFailed:
            raise NotApplicable("the launch does not serve /slots") from None
        return {name: value for name, value in slot.get("params", slot).items() if name in _GIVEN}

    for whose, given in (("the launch's", {}), ("the request's", _GIVEN)):
        if not (native := used("/completion", {"prompt": "Go", **given})):
            raise NotApplicable("the build does not show a slot's settings")
        for name, value in used("/v1/chat/completions", {"messages": COUNT, **given}).items():
            expect_equal(f"with {whose} settings, a chat's {name}", value, native[name])
