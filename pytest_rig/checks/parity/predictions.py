"""Collects how likely one boot finds some fixed passages. `rounding.py` compares two such collections."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.agent.threads import side_by_side
from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import on_slot
from pytest_rig.checks.parity.forcing import CannotForce, Step, force
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.runtime.server import Server

SHALLOW = "shallow"
WARM = "from a warm cache"
CONCURRENT = "beside other requests"
LENGTHS = "after prompts of other lengths"
CHAT = "through the chat template"
DEEP = "deep"

DEEPEST = 5000
"""Tokens. That is past 4,096, where many attention windows and position tables end."""
_SHALLOW_PROMPT = 256
"""Tokens. On a CPU, a batch of fewer than 64 is computed just as single tokens are, and so would show no rounding."""
_PROMPT_CHARACTERS = 1500
_PASSAGE_CHARACTERS = 560
_MOST_FORCED = 192
_COPIED_SPAN = 24
_AFTER_EACH_LENGTH = 8
_PIECE = 32
_SINGLE_TOKENS = 16
_MOST_AT_ONCE = 4
_NUDGE = 1.0001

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


def collect_predictions(
    server: Server, rng: random.Random, *, room: int, lengths: Sequence[int] = (), deep: bool, is_reference: bool
) -> Predictions:
    """Forces each case's passage on the server. Two sides with the same `rng` and arguments get the same texts.

    `room` is the number of tokens that a slot holds on both sides, and `lengths` are those of further prompts.
    The reference also computes its deep prompt a second time, so that the size of rounding there is known.
    """
    server.require_text()
    predictions = Predictions(str(server.launch))
    bases = set(re.findall(r"\bfreq_base += ([\d.]+)", server.log.text))
    if len(bases) == 1:  # with a draft model's beside it, the log does not say which is which
        predictions.rope_base = float(bases.pop())
    text = prose.real_text()
    start = text.index(" ", rng.randrange(len(text) - _PROMPT_CHARACTERS - 2 * _PASSAGE_CHARACTERS))
    middle = text.index(" ", start + _PROMPT_CHARACTERS)
    prompt = _last_tokens(server, text[start:middle], min(_SHALLOW_PROMPT, room // 2))
    tokens = server.tokenize(text[middle : middle + _PASSAGE_CHARACTERS])[: min(_MOST_FORCED, room // 3)]
    try:
        server.test.say(f"predictions of {server.launch}")
        _add_shallow_cases(server, predictions, prompt, tokens)
        _add_lengths(server, predictions, [length for length in lengths if length + _AFTER_EACH_LENGTH < room])
        _add_chat(server, predictions, room)
        depth = min(DEEPEST, room - _MOST_FORCED - 2)
        if deep and depth >= 2 * _SHALLOW_PROMPT:
            server.test.say(f"predictions of {server.launch}, {depth} tokens deep")
            _add_deep(server, predictions, rng, depth, twice=is_reference)
    except CannotForce:
        predictions.passages = {}
    return predictions


def nudging_flags(predictions: Predictions) -> list[str]:
    """Flags under which the same launch rounds otherwise, or none if the model has no rotary positions.

    Some launches compute alike in any order, as with a quantised cache on a CPU, while another build does not. A base
    that is larger by a ten-thousandth moves a key about as far as storing it in 16 bits does.
    """
    return ["--rope-freq-base", f"{predictions.rope_base * _NUDGE:.2f}"] if predictions.rope_base else []


def add_other_way(server: Server, predictions: Predictions) -> None:
    """Has another boot of the reference force the passages whose rounding is measured."""
    server.test.say(f"measuring how {predictions.name} rounds")
    for case, ways in predictions.other_ways.items():
        passage = predictions.passages[case]
        ways.append(_cold(server, passage.prompt, passage.tokens).steps)


def _last_tokens(server: Server, text: str, count: int) -> list[int]:
    """The end of a text as a prompt of at most `count` tokens, with the model's start token if it has one."""
    opening = server.tokenize("", first=True)
    return opening + server.tokenize(text)[-(count - len(opening)) :]


def _cold(server: Server, prompt: list[int], tokens: list[int]) -> Passage:
    steps = force(server, prompt, tokens, cache_prompt=False, **on_slot(server, 0))
    return Passage(len(prompt), prompt, tokens, steps, len(server.detokenize(tokens)))


def _in_pieces(server: Server, prompt: list[int], tokens: list[int]) -> list[Step]:
    """Forces the tokens after the prompt has gone into the cache in small pieces, and its end token by token.

    That is the same sum in another order, and through other kernels. How far it moves a logprob is rounding.
    """
    slot = on_slot(server, 0)
    single_from = max(1, len(prompt) - _SINGLE_TOKENS)
    ends = [*range(_PIECE, single_from, _PIECE), *range(single_from, len(prompt))]
    for number, end in enumerate(ends):
        reply = server.complete(prompt[:end], 1, cache_prompt=number > 0, **slot)
        if end > _SHALLOW_PROMPT and reply.cached < end // 2:
            break  # the cache is not at work, so each further piece would cost a whole prefill
    return force(server, prompt, tokens, cache_prompt=True, **slot)


def _add_shallow_cases(server: Server, predictions: Predictions, prompt: list[int], tokens: list[int]) -> None:
    """Adds one passage three times: alone and cold, from a warm cache, and beside other requests."""
    cold = predictions.passages[SHALLOW] = _cold(server, prompt, tokens)
    warm = _in_pieces(server, prompt, tokens)
    predictions.other_ways[SHALLOW] = [warm]
    predictions.passages[WARM] = Passage(cold.depth, prompt, tokens, warm, cold.characters)

    at_once = min(server.slots, _MOST_AT_ONCE, server.context // (len(prompt) + len(tokens) + 2))
    if at_once > 1:
        # The others get texts of their own, so that it shows if one stream reads another's.
        others = [([*prompt[:1], *prompt[:shift:-1]], tokens[::-1]) for shift in range(at_once - 1)]
        requests = [(prompt, tokens), *others]
        steps = side_by_side(lambda request: force(server, *request, cache_prompt=False), requests)
        predictions.passages[CONCURRENT] = Passage(cold.depth, prompt, tokens, steps[0], cold.characters)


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
    while len(text) < max(lengths) + _AFTER_EACH_LENGTH:
        text += server.tokenize(prose.real_text())
    passages = [_cold(server, text[:length], text[length : length + _AFTER_EACH_LENGTH]) for length in lengths]
    predictions.passages[LENGTHS] = _joined(passages)


def _add_chat(server: Server, predictions: Predictions, room: int) -> None:
    """Adds the answers to a few plain questions, as the chat template renders those. Without a template, nothing."""
    passages = []
    for question, answer in (*_QUESTIONS, _ABOUT_THE_SYSTEM_PROMPT):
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
        if len(prompt) + len(tokens) < room:
            passages.append(_cold(server, prompt, tokens))
    if passages:
        predictions.passages[CHAT] = _joined(passages)


def _add_deep(server: Server, predictions: Predictions, rng: random.Random, depth: int, *, twice: bool) -> None:
    """Adds a passage that repeats stretches from all over a long prompt of random words.

    Prose can be predicted from its last few lines. These words can only be copied, so every step has to find one
    place far back. A small error in the positions moves them three times as far as it moves prose.
    """
    vocabulary = re.findall("[a-z]+", prose.real_text())
    prompt = _last_tokens(server, " ".join(rng.choices(vocabulary, k=depth)), depth)
    spans = _MOST_FORCED // _COPIED_SPAN
    tokens = []
    for number in range(spans):
        start = 1 + number * (len(prompt) - 2 * _COPIED_SPAN) // (spans - 1)
        tokens += prompt[start : start + _COPIED_SPAN]
    predictions.passages[DEEP] = _cold(server, prompt, tokens)
    if twice:
        predictions.other_ways[DEEP] = [_in_pieces(server, prompt, tokens)]
