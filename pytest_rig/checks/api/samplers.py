"""Sampling does what it is told, judged by the probabilities that the server itself returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import median
from typing import Any

from pytest_rig.agent.wire import Json
from pytest_rig.checks.api.answers import COUNTING_CHAT, NO_THINKING, ask
from pytest_rig.checks.api.expect import Checker, api_check, require, require_of_model
from pytest_rig.checks.api.sending import CHAT_PATH, post_json
from pytest_rig.core.outcomes import Cause, NotApplicable, RequestFailed
from pytest_rig.runtime.server import Server

_HOT: Json = {
    "temperature": 4,
    "top_k": 40,
    "top_p": 1,
    "min_p": 0,
    "mirostat": 0,
    "samplers": ["top_k", "top_p", "min_p", "temperature"],
    "logprobs": True,
    "top_logprobs": 20,
    "max_tokens": 12,
    **NO_THINKING,
}
"""So hot that the choice is nearly even among the tokens that a limit leaves."""
_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}
_UNUSUAL_SETTINGS: Json = {
    "temperature": 0.625,
    "top_k": 7,
    "top_p": 0.75,
    "min_p": 0.125,
    "typical_p": 0.875,
    "repeat_last_n": 9,
    "repeat_penalty": 1.25,
    "presence_penalty": 0.25,
    "frequency_penalty": 0.375,
    "dry_multiplier": 0.5,
}
"""None of them is a default, and each is exact as a float."""
_STEPS = 24
_ROUNDING = 1e-3


def _likelier_than_chosen(step: Json) -> list[float]:
    """The probabilities of the tokens that the model preferred to the chosen one."""
    threshold = step["logprob"] + _ROUNDING
    return [math.exp(each["logprob"]) for each in step["top_logprobs"] if each["logprob"] > threshold]


def _is_past_top_k(step: Json, top_k: float) -> bool:
    return len(_likelier_than_chosen(step)) >= top_k


def _is_past_top_p(step: Json, top_p: float) -> bool:
    return sum(_likelier_than_chosen(step)) > top_p + _ROUNDING


def _is_past_min_p(step: Json, min_p: float) -> bool:
    best = max(_likelier_than_chosen(step), default=0)
    return bool(math.exp(step["logprob"]) < 0.98 * min_p * best)  # 2% is left for rounding


_IS_PAST: dict[str, Callable[[Json, float], bool]] = {
    "top_k": _is_past_top_k,
    "top_p": _is_past_top_p,
    "min_p": _is_past_min_p,
}
"""For each limit: whether a step chose a token that the limit, at a given value, forbids."""


def _sample_steps(server: Server, **limit: Any) -> list[Json]:
    """About _STEPS hot choices under the limit, each with its probabilities. Drafted tokens have none."""
    rng = server.test.random("sampling")
    steps: list[Json] = []
    for _ in range(_STEPS):
        answer = ask(server, **_HOT | limit, seed=rng.randrange(2**31))
        steps += [step for step in answer.steps if step["top_logprobs"]]
        if len(steps) >= _STEPS:
            break
    require(steps, "no-logprobs", "logprobs were asked for, and none came")
    return steps


@api_check
def sampling(server: Server, check: Checker) -> None:
    """A seed repeats, and top-k, top-p, min-p, a logit bias and penalties each have their effect."""
    server.require_ownership()  # the values are far outside what clients send, and make the model write noise
    with check.part("seed"):
        _check_seed(server, check)
    with check.part(cuts_short=True):  # without free choices to compare with, no limit can be judged
        _check_limits(server, check)
    with check.part("logit_bias"):
        _check_logit_bias(server, check)
    with check.part("penalties"):
        _check_penalties(server, check)


def _check_seed(server: Server, check: Checker) -> None:
    first = ask(server, **_HOT, seed=1).said
    other = ask(server, **_HOT, seed=2).said
    check.expect(first != other, "has-no-effect", "at a temperature of 4, two seeds give the same text")
    again = ask(server, **_HOT, seed=1).said
    check.expect_equal("repeated text", again, first)


def _check_limits(server: Server, check: Checker) -> None:
    """Under each limit no choice goes past it. Without it some must, or its effect could not be seen."""
    free_steps = _sample_steps(server)
    listed_shares = [sum(math.exp(each["logprob"]) for each in step["top_logprobs"]) for step in free_steps]
    limits = {"top_k": 2, "top_p": round(median(listed_shares) / 2, 4), "min_p": 0.5}
    for name, value in limits.items():
        is_past = _IS_PAST[name]
        with check.part(name):
            can_show = any(is_past(step, value) for step in free_steps)
            require_of_model(can_show, "never-reached", "even without this limit, no choice went past it")
            forbidden = [step for step in _sample_steps(server, **{name: value}) if is_past(step, value)]
            if forbidden:
                step = forbidden[-1]
                chosen = f"{step['token']!r} was chosen at a probability of {math.exp(step['logprob']):.3g}"
                check.fail("has-no-effect", f"a limit of {value} does not hold: {chosen}")


def _check_logit_bias(server: Server, check: Checker) -> None:
    """A bias of -100 bans the likeliest token, and one of 100 forces another, for that request alone."""
    options: Json = {"logprobs": True, "top_logprobs": 5, "max_tokens": 1, "samplers": ["temperature"], **NO_THINKING}
    steps = ask(server, **options).steps
    require(steps and "id" in steps[0], "no-token-ids", "the logprobs have no token ids", None)
    best = steps[0]["id"]
    other = [token for token in server.tokenize(" the end of it") if token != best][-1]

    def chosen(**more: Any) -> list[int]:
        return [step["id"] for step in ask(server, id_slot=0, **options, **more).steps]

    unbanned = chosen(logit_bias={str(best): -100})
    check.expect(best not in unbanned, "does-not-ban", "a bias of -100 does not ban its token")
    forced = chosen(logit_bias={str(other): 100})
    check.expect(forced == [other], "does-not-force", "a bias of 100 does not force its token")
    is_left_over = chosen() == [other]
    check.expect(not is_left_over, "outlives-its-request", "a request's logit_bias stays for the next one", Cause.LEAK)
    chosen(logit_bias={})  # where a bias does stay, this keeps it from later checks


def _check_penalties(server: Server, check: Checker) -> None:
    """A bias makes the model say one word over and over, and a greater penalty must stop that."""
    word = server.tokenize(" the end of it")[-1]
    options: Json = {
        "max_tokens": 4,
        "samplers": ["penalties", "temperature"],
        "repeat_last_n": 64,
        "logit_bias": {str(word): 100},
        **_NO_PENALTIES,
        **NO_THINKING,
    }
    repeated = ask(server, **options).said
    for name in ("presence_penalty", "frequency_penalty"):
        with check.part(name):
            penalised: Json = options | {name: 1000}
            check.expect(ask(server, **penalised).said != repeated, "has-no-effect", "1000 changes nothing")


@api_check
def sampling_settings(server: Server, check: Checker) -> None:
    """A chat is sampled with the settings that /completion gets: the request's own, or else the launch's."""
    server.require_ownership()  # it overwrites slot 0, and reads it back while no other client may use it
    server.require_text()
    for source, given in (("settings from the launch", {}), ("settings from the request", _UNUSUAL_SETTINGS)):
        with check.part(source):
            native = _settings_used(server, "/completion", {"prompt": "Go", **given})
            if not native:
                raise NotApplicable("the build does not show a slot's settings")
            in_chat = _settings_used(server, CHAT_PATH, {"messages": COUNTING_CHAT, **given})
            for name, value in native.items():
                check.expect_equal(f"{name} of a chat", in_chat.get(name), value)


def _settings_used(server: Server, path: str, body: Json) -> Json:
    """Sends the request to slot 0, and returns the sampler settings that /slots then shows for it."""
    post_json(server, path, body | {"id_slot": 0, "max_tokens": 1, "cache_prompt": False})
    try:
        slot = server.call("/slots")[0]
    except RequestFailed:
        raise NotApplicable("the launch does not serve /slots") from None
    settings = slot.get("params", slot)  # old builds have them in the slot itself
    return {name: value for name, value in settings.items() if name in _UNUSUAL_SETTINGS}
