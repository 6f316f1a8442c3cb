"""An answer must not depend on unrelated earlier requests.

Each trial plays some requests twice, after two histories that have the same lengths and edits but no token in common.
Batches, cache hits and checkpoints are then the same both times, and so is the rounding: any difference is a leak.

Prompts are drawn as letters, numbers from 0 to 7. An alphabet of eight token ids turns them into real prompts.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.greedy import difference, logprob_drift
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP_TOKENS
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(sequences=Measure(), compared_answers=Measure(cause=Cause.NOT_MEASURED))

_LETTERS = 8
_SHORT = 8
"""The most tokens of a short prompt. Off-by-one faults in caches and checkpoints show among those."""
_LONG = 600
"""The most tokens of a long prompt, which is more than one batch of the default size."""
_GENERATED = 3
_NOISE = 0.01
"""Nats. Logprobs that differ by less count as equal."""

# Where time is short. A recurrent model gets more sequences, as its checkpoints are where such faults have been.
_FEWEST_AND_MOST = (6, 40)
_FEWEST_AND_MOST_IF_RECURRENT = (30, 100)
_LONG_ON_A_SLOW_RIG = 160
_GENERATED_A_SEQUENCE = 32
_LONG_PROMPTS_A_SEQUENCE = 0.75
_SECONDS_BETWEEN_REQUESTS = 0.15
"""Of one sequence, for all its requests together."""

# How often each kind of prompt is drawn. All but the first two are made from the prompt before.
_FIRST_KINDS = ["short"] * 4 + ["long"]
_LATER_KINDS = _FIRST_KINDS + ["repeated"] * 6 + ["cut", "edited", "extended"]

Prompt = tuple[int, ...]
Prompts = tuple[Prompt, ...]


@dataclass(frozen=True)
class Trial:
    """Some `earlier` prompts, and then the `requests` on slot 0, whose answers must not depend on them."""

    earlier: Prompts
    earlier_slot: int
    requests: Prompts

    def simpler(self) -> Iterator[Trial]:
        """Yields the trials that are one step simpler than this one."""
        if self.earlier_slot:
            yield replace(self, earlier_slot=0)
        for earlier in _simpler_prompts(self.earlier):
            yield replace(self, earlier=earlier)
        for requests in _simpler_prompts(self.requests):
            yield replace(self, requests=requests)


@dataclass(frozen=True)
class _Mismatch:
    """A request that got two different answers."""

    description: str
    used_the_cache: bool


def _simpler_prompts(prompts: Prompts) -> Iterator[Prompts]:
    """Yields the prompts with one or two of them left out, then with all cut short, then with one cut short."""
    for dropped in (1, 2):
        if len(prompts) > dropped:
            for index in range(len(prompts) - dropped + 1):
                yield prompts[:index] + prompts[index + dropped :]
    for length in _shorter_lengths(max(map(len, prompts))):
        yield tuple(prompt[:length] for prompt in prompts)
    for chosen in dict.fromkeys(prompts):
        for length in _shorter_lengths(len(chosen)):
            # Every copy of it is cut, so that a repeated prompt stays a repetition.
            yield tuple(prompt[:length] if prompt == chosen else prompt for prompt in prompts)


def _shorter_lengths(length: int) -> list[int]:
    """The lengths to which a prompt is cut: every short one, and `length` less a half, a quarter, and so on."""
    short = range(1, min(length, _SHORT + 1))  # all of them, since a fault may need exactly one
    longer = [length - length // 2**power for power in range(1, length.bit_length())]
    return sorted({*short, *longer})


def _draw_trial(rng: random.Random, slots: int, longest: int) -> Trial:
    """A random trial. In a quarter of them the earlier prompts go to a random slot, and otherwise to slot 0."""
    earlier_slot = rng.randrange(slots) if rng.random() < 0.25 else 0
    earlier = _draw_prompts(rng, rng.randint(1, 2), longest)
    requests = _draw_prompts(rng, rng.randint(2, 4), longest)
    return Trial(earlier, earlier_slot, requests)


def _short_trials(rng: random.Random) -> list[Trial]:
    """After an earlier prompt of each short length, a very short request that is repeated, and a longer one.

    A fault of checkpoints may need one exact length, which a few dozen random trials would often miss.
    """
    trials = []
    for earlier_length in range(1, _SHORT + 1):
        for request_length in (rng.randint(2, _SHORT // 2), rng.randint(_SHORT // 2 + 1, _SHORT)):
            earlier = tuple(rng.choices(range(_LETTERS), k=earlier_length))
            request = tuple(rng.choices(range(_LETTERS), k=request_length))
            trials.append(Trial((earlier,), 0, (request, request)))
    return trials


def _draw_prompts(rng: random.Random, count: int, longest: int) -> Prompts:
    """Random prompts in letters. Each is new, or it repeats, cuts, edits or extends the one before."""

    def new(most: int) -> Prompt:
        return tuple(rng.randrange(_LETTERS) for _ in range(rng.randint(1, most)))

    prompts: list[Prompt] = []
    last: Prompt = ()
    while len(prompts) < count:
        kind = rng.choice(_LATER_KINDS if prompts else _FIRST_KINDS)
        start_of_last = last[: rng.randint(1, len(last) or 1)]
        by_kind = {
            "short": new(_SHORT),
            "long": new(longest),
            "repeated": last,
            "cut": start_of_last,
            "edited": start_of_last + new(_SHORT),
            "extended": last + new(_SHORT),
        }
        last = by_kind[kind]
        prompts.append(last)
    return tuple(prompts)


def _as_tokens(prompts: Prompts, alphabet: Sequence[int]) -> list[list[int]]:
    """The prompts with each letter replaced by the alphabet's token id."""
    return [[alphabet[letter] for letter in prompt] for prompt in prompts]


def _describe_answer(reply: Reply) -> str:
    """The reply's text and the logprob of its first token, in which two replies with equal text may still differ."""
    likeliest = reply.piece_logprobs[0] if reply.piece_logprobs else {}
    return f"{reply.text!r} (first logprob {max(likeliest.values(), default=0):.3f})"


class _Player:
    """Plays trials on a server. The requests have one alphabet, and the earlier prompts one of two others."""

    def __init__(self, server: Server, rng: random.Random) -> None:
        self._server = server
        tokens = rng.sample(sorted(set(prose.filler(server, rng, 1500))), 3 * _LETTERS)
        self._request_alphabet = tokens[0::3]
        self._first_alphabet = tokens[1::3]
        self._second_alphabet = tokens[2::3]
        self.compared_answers = 0

    def dependence(self, trial: Trial) -> _Mismatch | None:
        """Plays the trial after two different histories, and returns the first request whose answers differ."""
        return self._compare(self._play(trial, self._first_alphabet), self._play(trial, self._second_alphabet))

    def inconsistency(self, trial: Trial) -> _Mismatch | None:
        """Plays the trial twice after the same history, and returns the first request whose answers differ."""
        return self._compare(self._play(trial, self._first_alphabet), self._play(trial, self._first_alphabet))

    def shrink(self, trial: Trial, seconds: float = math.inf) -> Trial:
        """The simplest trial that can be reached from this one within the time, and still shows a dependence."""
        end = time.monotonic() + seconds
        while True:
            for simpler in trial.simpler():
                if time.monotonic() > end:
                    return trial
                if self.dependence(simpler):
                    trial = simpler
                    break
            else:
                return trial

    def recipe(self, trial: Trial) -> list[str]:
        """Lines that tell a reader how to play the trial by hand."""

        def listed(prompts: Prompts, alphabet: Sequence[int]) -> str:
            return ", then ".join(map(str, _as_tokens(prompts, alphabet)))

        requests = listed(trial.requests, self._request_alphabet)
        return [
            f"on erased slot {trial.earlier_slot}, send {listed(trial.earlier, self._first_alphabet)}",
            f"or else {listed(trial.earlier, self._second_alphabet)}",
            f"and on slot 0 {requests}; each greedy, with n_predict {_GENERATED}",
        ]

    def _compare(self, first_play: list[Reply], second_play: list[Reply]) -> _Mismatch | None:
        """The first request whose answers differ between two plays, or None."""
        for number, (one, other) in enumerate(zip(first_play, second_play, strict=True), 1):
            if one.cached != other.cached:
                break  # from here on the two may differ harmlessly
            if one.text:
                self.compared_answers += 1
            drift = logprob_drift(one, other) or 0
            if difference(one, other) or drift > _NOISE:
                answers = f"{_describe_answer(one)} or {_describe_answer(other)}"
                description = f"request {number}, with {one.cached} tokens cached, answers {answers}"
                return _Mismatch(description, used_the_cache=one.cached > 0)
        return None

    def _play(self, trial: Trial, earlier_alphabet: Sequence[int]) -> list[Reply]:
        """Sends the trial's prompts to erased slots, and returns the replies to its requests. It leaves no state."""
        earlier = _as_tokens(trial.earlier, earlier_alphabet)
        requests = _as_tokens(trial.requests, self._request_alphabet)
        self._erase_slots(trial)
        for prompt in earlier:
            self._ask(prompt, trial.earlier_slot)
        replies = [self._ask(prompt, 0) for prompt in requests]
        self._erase_slots(trial)
        self._drop_from_host_cache([*earlier, *requests[:-1]])  # the last request was never displaced
        return replies

    def _ask(self, prompt: Sequence[int], slot: int) -> Reply:
        return self._server.complete(prompt, _GENERATED, id_slot=slot, ignore_eos=True, n_probs=TOP_TOKENS)

    def _erase_slots(self, trial: Trial) -> None:
        for slot in {0, trial.earlier_slot}:
            self._server.erase(slot)

    def _drop_from_host_cache(self, prompts: Sequence[Sequence[int]]) -> None:
        """Removes displaced prompts from the server's host memory, or it would answer the next play from their state.

        No request clears that cache. But one that names no slot moves its entry into a slot, which can be erased.
        """
        for prompt in dict.fromkeys(map(tuple, prompts)):
            reply = self._server.complete(prompt, 1, ignore_eos=True)
            self._server.erase(reply.slot or 0)


def _sizes(server: Server) -> tuple[int, int]:
    """How many sequences to play, and the length of their longest prompt.

    No clock is read, so that the baseline plays the same sequences when it is asked whether it has a leak too.
    """
    sequences, longest = server.sizes.sequences, min(server.sizes.prompt, _LONG)
    allowance = server.allowance
    if not allowance.is_limited:
        return sequences, longest

    def that_fit(length: int) -> int:
        seconds = allowance.seconds_for(_LONG_PROMPTS_A_SEQUENCE * length, _GENERATED_A_SEQUENCE)
        return int(allowance.seconds / (seconds + _SECONDS_BETWEEN_REQUESTS))

    fewest, most = _FEWEST_AND_MOST_IF_RECURRENT if server.log.reading.is_recurrent else _FEWEST_AND_MOST
    if that_fit(longest) < fewest:
        longest = min(longest, _LONG_ON_A_SLOW_RIG)
    return min(sequences, most, max(fewest, that_fit(longest))), longest


@scenario
def independence(server: Server, sequences: int | None = None) -> Result:
    """Searches seeded sequences of short, long, repeated and edited prompts for answers that depend on earlier ones.

    All sequences are played even after a leak, so that one which the baseline has too cannot hide another.
    """
    server.require_ownership()  # slots are erased
    usual_sequences, longest = _sizes(server)
    sequences = sequences or usual_sequences
    refuse_overflow(server, 1, longest + 4 * _SHORT)
    rng = server.test.random("independence")
    player = _Player(server, rng)
    result = Result("Independence of earlier requests", bars={"compared_answers": at_least(1)})

    planned = _short_trials(rng) if server.allowance.is_limited and server.log.reading.is_recurrent else []
    leaks: dict[str, list[tuple[Trial, _Mismatch]]] = {}
    for number in range(1, sequences + 1):
        server.test.say(f"sequence {number} of {sequences}")
        result.measure("sequences", number)
        trial = planned.pop() if planned else _draw_trial(rng, server.slots, longest)
        mismatch = player.dependence(trial)
        if mismatch is None:
            continue
        if inconsistent := player.inconsistency(trial):
            message = f"the server does not repeat itself even after the same requests: {inconsistent.description}"
            key = "server-does-not-repeat-itself"
            result.findings.append(Finding(None, message, key=key, suspects=Cause.PARITY_BROKEN, cut_short=True))
            break
        key = "leak-into-a-cached-prompt" if mismatch.used_the_cache else "leak-into-a-cold-prompt"
        leaks.setdefault(key, []).append((trial, mismatch))

    for key, found in leaks.items():
        trial, mismatch = found[0]
        trial = player.shrink(trial, server.allowance.seconds)
        mismatch = player.dependence(trial) or mismatch
        message = (
            f"an answer depends on unrelated earlier requests, in {len(found)} of {number} sequences: "
            f"{mismatch.description}"
        )
        result.find(Cause.LEAK, message, lines=player.recipe(trial), key=key, size=len(found))
    result.measure("compared_answers", player.compared_answers)
    return result
