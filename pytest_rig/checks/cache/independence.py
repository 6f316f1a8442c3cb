"""An answer must not depend on unrelated earlier requests.

Each trial plays some requests twice, after two histories that have the same lengths and edits but no token in common.
Batches, cache hits and checkpoints are then the same both times, so even rounding is: any difference is a leak.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import refuse_overflow
from pytest_rig.checks.common.greedy import difference, logprob_drift
from pytest_rig.checks.common.scenario import scenario
from pytest_rig.config.bars import at_least
from pytest_rig.core.outcomes import Cause, Finding
from pytest_rig.judge.results import Measure, Result, measures
from pytest_rig.llama.client import TOP
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.server import Server

measures(sequences=Measure(), compared_answers=Measure(cause=Cause.NOT_MEASURED))

_LETTERS = 8
_SHORT = 8
"""Off-by-one faults in caches and checkpoints live among prompts of a few tokens."""
_LONG = 600
"""Past one batch of the default size."""
_GENERATED = 3
_NOISE = 0.01
"""Nats."""

Prompt = tuple[int, ...]
"""Letters, which become token ids when it is played."""


@dataclass(frozen=True)
class Traffic:
    earlier: tuple[Prompt, ...]
    earlier_slot: int
    requests: tuple[Prompt, ...]

    def simpler(self) -> Iterator[Traffic]:
        if self.earlier_slot:
            yield dataclasses.replace(self, earlier_slot=0)
        for part in ("earlier", "requests"):
            prompts: tuple[Prompt, ...] = getattr(self, part)
            changes = [prompts[:n] + prompts[n + 1 :] for n in range(len(prompts)) if len(prompts) > 1]
            changes += [prompts[:n] + prompts[n + 2 :] for n in range(len(prompts) - 1) if len(prompts) > 2]
            changes += [tuple(prompt[:limit] for prompt in prompts) for limit in _cuts(max(map(len, prompts)))]
            changes += [_each(prompts, one, one[:limit]) for one in dict.fromkeys(prompts) for limit in _cuts(len(one))]
            yield from (dataclasses.replace(self, **{part: changed}) for changed in changes)  # type: ignore[arg-type]


def _cuts(length: int) -> list[int]:
    """Every short length, since a fault may need exactly one; then less a half, a quarter, and so on."""
    halvings = (length - (length >> shift) for shift in range(1, length.bit_length()))
    return sorted({*range(1, min(length, _SHORT + 1)), *halvings})


def _each(prompts: tuple[Prompt, ...], old: Prompt, new: Prompt) -> tuple[Prompt, ...]:
    """A repeated prompt stays a repetition."""
    return tuple(new if prompt == old else prompt for prompt in prompts)


def _prompts(rng: random.Random, count: int, longest: int) -> tuple[Prompt, ...]:
    def new(most: int) -> Prompt:
        return tuple(rng.randrange(_LETTERS) for _ in range(rng.randint(1, most)))

    prompts: list[Prompt] = []
    while len(prompts) < count:
        kinds = ["short"] * 4 + ["long"] + (["repeated"] * 6 + ["cut", "edited", "extended"] if prompts else [])
        kind, last = rng.choice(kinds), prompts[-1] if prompts else ()
        head = last[: rng.randint(1, len(last) or 1)]
        made = {"short": new(_SHORT), "long": new(longest), "repeated": last, "cut": head}
        prompts.append((made | {"edited": head + new(_SHORT), "extended": last + new(_SHORT)})[kind])
    return tuple(prompts)


def _spelt(prompts: Sequence[Prompt], alphabet: Sequence[int]) -> list[Prompt]:
    return [tuple(alphabet[letter] for letter in prompt) for prompt in prompts]


class _Player:
    def __init__(self, server: Server, rng: random.Random) -> None:
        self._server = server
        tokens = rng.sample(sorted(set(prose.filler(server, rng, 1500))), 3 * _LETTERS)
        self.own, *self.others = (tokens[n::3] for n in range(3))
        self.compared = 0

    def play(self, case: Traffic, alphabet: Sequence[int]) -> list[Reply]:
        earlier, requests = _spelt(case.earlier, alphabet), _spelt(case.requests, self.own)
        self._erase(case)
        for prompt in earlier:
            self._ask(prompt, case.earlier_slot)
        replies = [self._ask(prompt, 0) for prompt in requests]
        self._erase(case)
        self._forget([*earlier, *requests[:-1]])
        return replies

    def _ask(self, prompt: Prompt, slot: int) -> Reply:
        return self._server.complete(prompt, _GENERATED, id_slot=slot, ignore_eos=True, n_probs=TOP)

    def _erase(self, case: Traffic) -> None:
        for slot in {0, case.earlier_slot}:
            self._server.erase(slot)

    def _forget(self, prompts: Sequence[Prompt]) -> None:
        """The server keeps displaced prompts in host memory, and would answer the next play from this one's state.

        Nothing clears that cache, but a request that names no slot moves its entry into one, which can be erased.
        """
        for prompt in dict.fromkeys(prompts):
            self._server.erase(self._server.complete(prompt, 1, ignore_eos=True).slot or 0)

    def dependence(self, case: Traffic, alphabets: Sequence[Sequence[int]] | None = None) -> str | None:
        one, other = (self.play(case, alphabet) for alphabet in alphabets or self.others)
        for number, (a, b) in enumerate(zip(one, other, strict=True), 1):
            if a.cached != b.cached:
                break  # from here on the two may differ harmlessly
            self.compared += bool(a.text)
            if difference(a, b) or (logprob_drift(a, b) or 0) > _NOISE:
                best = (max((reply.piece_logprobs or [{}])[0].values(), default=0) for reply in (a, b))
                shown = (f"{reply.text!r} (first logprob {top:.3f})" for reply, top in zip((a, b), best, strict=True))
                return f"request {number}, with {a.cached} tokens cached, answers {' or '.join(shown)}"
        return None

    def shrink(self, case: Traffic) -> Traffic:
        while simpler := next((each for each in case.simpler() if self.dependence(each)), None):
            case = simpler
        return case

    def recipe(self, case: Traffic) -> list[str]:
        def ids(alphabet: Sequence[int], prompts: Sequence[Prompt]) -> str:
            return ", then ".join(str(list(prompt)) for prompt in _spelt(prompts, alphabet))

        return [
            f"on erased slot {case.earlier_slot}, send {ids(self.others[0], case.earlier)}",
            f"or else {ids(self.others[1], case.earlier)}",
            f"and on slot 0 {ids(self.own, case.requests)}; each greedy, with n_predict {_GENERATED}",
        ]


@scenario
def independence(server: Server, sequences: int | None = None) -> Result:
    """Searches seeded sequences of short, long, repeated and edited prompts, and shrinks the first that leaks."""
    sequences, longest = sequences or server.sizes.sequences, min(server.sizes.prompt, _LONG)
    refuse_overflow(server, 1, longest + 4 * _SHORT)
    rng = server.test.random("independence")
    player, result = _Player(server, rng), Result("Independence of earlier requests")
    for number in range(1, sequences + 1):
        server.test.say(f"sequence {number} of {sequences}")
        slot = rng.randrange(server.slots) if rng.random() < 0.25 else 0
        case = Traffic(_prompts(rng, rng.randint(1, 2), longest), slot, _prompts(rng, rng.randint(2, 4), longest))
        result.measure("sequences", number)
        if not (seen := player.dependence(case)):
            continue
        if wavering := player.dependence(case, [player.others[0]] * 2):
            message = f"the server does not repeat itself even after the same requests: {wavering}"
            result.findings.append(Finding(None, message, suspects=Cause.PARITY_BROKEN))
            break
        case = player.shrink(case)
        message = f"an answer depends on unrelated earlier requests: {player.dependence(case) or seen}"
        result.find(Cause.LEAK, message, lines=player.recipe(case))
        break
    result.measure("compared_answers", player.compared)
    result.bars["compared_answers"] = at_least(1)
    return result
