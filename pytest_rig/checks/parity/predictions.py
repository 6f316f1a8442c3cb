"""Collects how likely one boot finds some fixed passages. `rounding.py` compares two such collections.

The cases are:

    SHALLOW      prose, followed by the prose that comes next
    WARM         the same, after the prompt has gone into the cache in small pieces
    CONCURRENT   the same, while the launch's other slots write
    LENGTHS      a few tokens after prompts of other lengths
    CHAT         the answers to plain questions through the chat template, one of them about its system prompt
    DEEP         words that are copied from all over a long prompt of random ones

The first boot finds the sizes that fit its allowance, and the other boots repeat them.
"""

from __future__ import annotations

import dataclasses
import math
import random
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.agent.threads import side_by_side, wait_until
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import on_slot
from pytest_rig.checks.parity.forcing import CannotForce, Step, force, force_in_pieces, repeat_token
from pytest_rig.checks.parity.workload import AFTER_EACH_LENGTH, USUAL_DEPTH, Workload
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.slots import erase_slots

SHALLOW = "shallow"
WARM = "from a warm cache"
CONCURRENT = "beside other requests"
LENGTHS = "after prompts of other lengths"
CHAT = "through the chat template"
DEEP = "deep"

_PROMPT_CHARACTERS = 1500
_PASSAGE_CHARACTERS = 560
_COPIED_SPAN = 24
_MOST_AT_ONCE = 16
_NUDGE = 1.0001

_FIRST_STAGE = 1024
"""Tokens. The deep prompt has as many however short time is."""
_LEAST_STAGE = 256
_DEEPEST = 65536
_SLOWING = 1.25
"""How much longer a token of the next stage is taken to need than one of the last."""
_SECONDS_TO_GO_DEEPER = 2.0

_QUESTIONS = (
    ("What is the capital of France?", "The capital of France is Paris."),
    ("Hello! Who are you?", "Hello! I am an AI assistant. How can I help you today?"),
    ("Which colour do you get if you mix blue and yellow?", "If you mix blue and yellow, you get green."),
    ("How many days are there in a week?", "There are seven days in a week."),
    ("Thank you, that was helpful.", "You're welcome! Let me know if you have any other questions."),
)
_SYSTEM_PROMPT = "You are Wilhelmina Quarrington, who keeps the lighthouse at Skerry Dunmarrow."
_ABOUT_THE_SYSTEM_PROMPT = (
    "Who are you?",
    "I am Wilhelmina Quarrington, and I keep the lighthouse at Skerry Dunmarrow.",
)
"""Its names can only be copied, so it shows whether a system prompt reaches the model."""


@dataclass
class Passage:
    """Forced tokens, with what one boot made of them."""

    depth: int
    """The length of the prompt before them."""
    prompt: list[int]
    """Where a case has several prompts, they stand here one after another."""
    tokens: list[int]
    steps: list[Step]
    characters: int = 0
    """The length of the tokens' text, by which two tokenizers can be compared."""


@dataclass
class Predictions:
    """What one boot has predicted."""

    name: str
    """Of the launch, for messages."""
    passages: dict[str, Passage] = field(default_factory=dict)
    """By case. Empty if the build does not report a forced token's probability."""
    other_ways: dict[str, list[list[Step]]] = field(default_factory=dict)
    """The steps of SHALLOW and DEEP again, for each other way in which the same launch has computed them."""
    rope_base: float | None = None
    """The base of the model's rotary positions, as the log gives it."""
    rendered_chat: str = ""
    workload: Workload | None = None
    """What it was asked."""
    deep_seconds: float = 0.0
    """How long the deep case took."""


def collect_predictions(
    server: Server, rng: random.Random, workload: Workload, *, fit_to_time: bool = False
) -> Predictions:
    """Forces each case's passage on the server. Two sides with the same `rng` and workload get the same texts.

    With `fit_to_time`, the workload is cut to the server's allowance, and its deep prompt grows while time is left.
    The predictions then hold the workload for the other boots.
    """
    server.require_text()
    end = time.monotonic() + server.allowance.seconds
    fit_to_time = fit_to_time and server.allowance.is_limited
    workload = workload.in_slot(server.slot_context)
    if fit_to_time:
        workload = workload.within(server.allowance, min(server.slots, _MOST_AT_ONCE))

    predictions = Predictions(str(server.launch), workload=workload)
    bases = set(re.findall(r"\bfreq_base += ([\d.]+)", server.log.text))
    if len(bases) == 1:  # with a draft model's beside it, the log does not say which is which
        predictions.rope_base = float(bases.pop())
    text = prose.real_text()
    start = text.index(" ", rng.randrange(len(text) - _PROMPT_CHARACTERS - 2 * _PASSAGE_CHARACTERS))
    middle = text.index(" ", start + _PROMPT_CHARACTERS)
    prompt = _last_tokens(server, text[start:middle], workload.prompt)
    tokens = server.tokenize(text[middle : middle + _PASSAGE_CHARACTERS])[: workload.forced]
    try:
        server.test.say(f"predictions of {server.launch}")
        _add_shallow_cases(server, predictions, prompt, tokens)
        _add_lengths(server, predictions, workload.lengths)
        _add_chat(server, predictions, workload.questions)
        if workload.depth:
            _add_deep(server, predictions, rng, workload, until=end if fit_to_time else None)
    except CannotForce:
        predictions.passages = {}
    return predictions


def deep_in_pieces(server: Server, predictions: Predictions) -> list[Step]:
    """The deep passage once more, with its prompt in small pieces as far as the server's allowance goes."""
    server.test.say(f"measuring how {predictions.name} rounds")
    passage = predictions.passages[DEEP]
    spare_seconds = server.allowance.seconds - predictions.deep_seconds
    if server.allowance.is_limited:
        spare_seconds = min(spare_seconds, max(_SECONDS_TO_GO_DEEPER, predictions.deep_seconds))
    usual_rate = passage.depth / predictions.deep_seconds
    return force_in_pieces(server, passage.prompt, passage.tokens, spare_seconds=spare_seconds, usual_rate=usual_rate)


def nudging_flags(predictions: Predictions) -> list[str]:
    """Flags under which the same launch rounds otherwise, or none if the model has no rotary positions.

    Some launches compute alike in any order, as with a quantised cache on a CPU, while another build does not. A base
    that is larger by a ten-thousandth moves a key about as far as storing it in 16 bits does.
    """
    return ["--rope-freq-base", f"{predictions.rope_base * _NUDGE:.2f}"] if predictions.rope_base else []


def force_again(server: Server, predictions: Predictions) -> dict[str, list[Step]]:
    """Has another boot of the reference force the passages whose rounding is measured. Returns the steps by case."""
    server.test.say(f"measuring how {predictions.name} rounds")
    steps = {}
    for case in (SHALLOW, DEEP):
        if passage := predictions.passages.get(case):
            steps[case] = _cold(server, passage.prompt, passage.tokens).steps
    return steps


def _last_tokens(server: Server, text: str, count: int) -> list[int]:
    """The end of a text as a prompt of at most `count` tokens, with the model's start token if it has one."""
    opening = server.tokenize("", first=True)
    return opening + server.tokenize(text)[-(count - len(opening)) :]


def _cold(server: Server, prompt: list[int], tokens: list[int]) -> Passage:
    steps = force(server, prompt, tokens, cache_prompt=False, **on_slot(server, 0))
    return Passage(len(prompt), prompt, tokens, steps, len(server.detokenize(tokens)))


def _add_shallow_cases(server: Server, predictions: Predictions, prompt: list[int], tokens: list[int]) -> None:
    """Adds one passage three times: alone and cold, from a warm cache, and beside other requests."""
    cold = predictions.passages[SHALLOW] = _cold(server, prompt, tokens)
    warm = force_in_pieces(server, prompt, tokens)
    predictions.other_ways[SHALLOW] = [warm]
    predictions.passages[WARM] = Passage(cold.depth, prompt, tokens, warm, cold.characters)

    at_once = min(server.slots, _MOST_AT_ONCE, server.context // (len(prompt) + len(tokens) + 2))
    if at_once > 1:
        # The others get texts of their own, so that it shows if one stream reads another's.
        others = [[*prompt[:1], *prompt[:shift:-1]] for shift in range(at_once - 1)]
        steps = _force_beside_others(server, cold, others)
        predictions.passages[CONCURRENT] = Passage(cold.depth, prompt, tokens, steps, cold.characters)
        # Where the slots share a cache, the race between them would decide how the later cases are rounded.
        if server.deployment.server:
            erase_slots(server.deployment)


def _force_beside_others(server: Server, alone: Passage, others: Sequence[list[int]]) -> list[Step]:
    """Forces the passage again, while another slot writes as many tokens after each of the `others`."""
    prompt, tokens = alone.prompt, alone.tokens

    def write_beside(number: int) -> list[Step]:
        if alone.steps[0].took_a_request:  # only another such passage lasts as long as ours
            return force(server, others[number], tokens[::-1], cache_prompt=False)
        repeat_token(server, others[number], tokens[number % len(tokens)], len(tokens))
        return []

    def send_at_once(number: int) -> list[Step]:
        return write_beside(number - 1) if number else force(server, prompt, tokens, cache_prompt=False)

    if not server.caching.window:
        return side_by_side(send_at_once, range(len(others) + 1))[0]

    # llama.cpp can drop a part of a sliding window while its prompt shares a batch with others. Whether it does hangs
    # on the order in which the requests arrive, so one build would get it and the other not. Ours is prefilled alone.
    _prefill(server, prompt[:-1], is_first=True)
    has_ended = threading.Event()

    def has_begun() -> bool:
        return has_ended.is_set() or any(slot.get("is_processing") for slot in server.call("/slots"))

    def send(number: int) -> list[Step]:
        if number > 0:
            wait_until(has_begun, math.inf, step=0.002)
            return write_beside(number - 1)
        try:
            return force(server, prompt, tokens, cache_prompt=True, id_slot=0)
        finally:
            has_ended.set()

    return side_by_side(send, range(len(others) + 1))[0]


def _joined(passages: Sequence[Passage]) -> Passage:
    return Passage(
        depth=max(passage.depth for passage in passages),
        prompt=[token for passage in passages for token in passage.prompt],
        tokens=[token for passage in passages for token in passage.tokens],
        steps=[step for passage in passages for step in passage.steps],
        characters=sum(passage.characters for passage in passages),
    )


def _add_lengths(server: Server, predictions: Predictions, lengths: Sequence[int]) -> None:
    """Adds a few tokens after a prompt of each of these lengths. Kernels and batches have their edges there."""
    if not lengths:
        return
    text = server.tokenize(prose.real_text(), first=True)
    while len(text) < max(lengths) + AFTER_EACH_LENGTH:
        text += server.tokenize(prose.real_text())
    passages = [_cold(server, text[:length], text[length : length + AFTER_EACH_LENGTH]) for length in lengths]
    predictions.passages[LENGTHS] = _joined(passages)


def _add_chat(server: Server, predictions: Predictions, count: int) -> None:
    """Adds the answers to `count` plain questions, as the chat template renders those. Without a template, nothing."""
    passages = []
    for question, answer in (*_QUESTIONS[: count - 1], _ABOUT_THE_SYSTEM_PROMPT):
        messages = [{"role": "user", "content": question}]
        if (question, answer) == _ABOUT_THE_SYSTEM_PROMPT:
            messages.insert(0, {"role": "system", "content": _SYSTEM_PROMPT})
        try:
            rendered = server.apply_template(messages)
        except RequestFailed as error:
            if error.status is None:
                raise
            continue  # there is no template, or it takes no system prompt
        predictions.rendered_chat = rendered
        prompt = server.tokenize(rendered, first=True)
        tokens = server.tokenize(answer)
        if len(prompt) + len(tokens) < server.slot_context:
            passages.append(_cold(server, prompt, tokens))
    if passages:
        predictions.passages[CHAT] = _joined(passages)


def _add_deep(
    server: Server, predictions: Predictions, rng: random.Random, workload: Workload, until: float | None
) -> None:
    """Adds a passage that repeats stretches from all over a long prompt of random words.

    Prose can be predicted from its last few lines. These words can only be copied, so every step has to find one
    place far back. A small error in the positions moves them three times as far as it moves prose.

    With `until`, on the monotonic clock, the prompt is as long as can be dealt with by then.
    """
    server.test.say(f"predictions of {server.launch}, deep in its context")
    start = time.monotonic()
    most = workload.depth if until is None else min(_DEEPEST, server.slot_context - workload.copied - 2)
    # With words to spare, the prompt's tokens do not depend on where the text ends.
    words = rng.choices(re.findall("[a-z]+", prose.real_text()), k=most + _LEAST_STAGE)
    prompt = server.tokenize(" ".join(words), first=True)[:most]
    if until is None:
        for stage in workload.stages:
            _prefill(server, prompt[:stage], is_first=stage == workload.stages[0])
    else:
        # Decode is slower at depth too.
        until -= _SLOWING * server.allowance.seconds_for(generated=workload.copied)
        *stages, depth = _prefill_until(server, prompt[:-1], until)
        workload = dataclasses.replace(workload, depth=depth + 1, stages=(*stages, depth))
        prompt = prompt[: workload.depth]

    spans = workload.copied // _COPIED_SPAN
    tokens = []
    for number in range(spans):
        place = 1 + number * (len(prompt) - 2 * _COPIED_SPAN) // (spans - 1)
        tokens += prompt[place : place + _COPIED_SPAN]
    steps = force(server, prompt, tokens, cache_prompt=bool(workload.stages), **on_slot(server, 0))
    predictions.passages[DEEP] = Passage(len(prompt), prompt, tokens, steps)
    predictions.workload = workload
    predictions.deep_seconds = time.monotonic() - start


def _prefill(server: Server, prompt: list[int], *, is_first: bool) -> None:
    server.complete(prompt, 1, cache_prompt=not is_first, **on_slot(server, 0))


def _prefill_until(server: Server, prompt: list[int], until: float) -> list[int]:
    """Prefills as much of the prompt as the time allows, in growing stages, and returns the length after each.

    Beyond the usual depth it goes on for no longer than a boot takes, so that a quick rig gets a quick verdict.
    """
    stages: list[int] = []
    done = 0
    step = _FIRST_STAGE
    while step >= _LEAST_STAGE and done < len(prompt):
        step = min(step, len(prompt) - done)
        start = time.monotonic()
        _prefill(server, prompt[: done + step], is_first=not stages)
        now = time.monotonic()
        rate = step / (now - start) / _SLOWING
        if done < USUAL_DEPTH <= done + step:
            until = min(until, now + max(_SECONDS_TO_GO_DEEPER, server.deployment.seconds))
        done += step
        stages.append(done)
        step = min(max(_FIRST_STAGE, done // 2), int((until - now) * rate))
    return stages
