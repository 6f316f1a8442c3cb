"""Collects one boot's greedy answers, for `answers.py` to compare."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.checks.common import prose
from pytest_rig.checks.common.conversation import that_fit
from pytest_rig.checks.common.greedy import Greedy, difference, fill_in_logprobs, greedy, lacks_logprobs
from pytest_rig.checks.parity.fit import Fit
from pytest_rig.checks.parity.workload import USUAL_DEPTH
from pytest_rig.config.rig import BASELINE, SERVER
from pytest_rig.llama.reply import Reply
from pytest_rig.runtime.allowance import Allowance
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import ExtraBoot, Visit

_PROMPTS_IN_A_SAMPLE = 2
_LEAST_PROMPT = 96
_LEAST_GENERATED = 8


@dataclass(frozen=True)
class Prompts:
    """The prompts that a side is asked, as token ids."""

    main: list[list[int]]
    cold_only: list[list[int]]
    """These are never asked warm, and their speed is not recorded."""


@dataclass(frozen=True)
class Answers:
    """What `parity` collects from one boot."""

    name: str
    """Of the launch, for messages."""
    greedy: Greedy
    is_baseline: bool = False
    code: object = None
    """Equal for two servers that have loaded the same files. None for an attached server."""
    fit: Fit | None = None
    """None for an attached server."""
    prompts: Prompts | None = None


@dataclass(frozen=True)
class Questions:
    """What both sides are asked. `parity` explains the fields."""

    lengths: tuple[int, ...]
    cold_lengths: tuple[int, ...]
    generated: int
    loops: int
    warm: bool
    every_slot: bool
    deep: bool = False

    def ask_all(self, visit: Visit[Answers]) -> Answers:
        """Asks both sides the very same prompts, whatever the allowance."""
        server = visit.server
        if visit.is_reference and visit.reference:  # see `boots_to_score_drafts`
            answers = visit.reference[0]
            _score_drafted_steps(server, answers.greedy, visit.candidate[0].greedy)
            return answers
        prompts = visit.reference[0].prompts if visit.reference else None
        answers = self._ask(visit, prompts or self._make_prompts(server, visit.random))
        if visit.reference:
            _score_drafted_steps(server, answers.greedy, visit.reference[0].greedy)
        return answers

    def ask_a_sample(self, visit: Visit[Answers]) -> Answers:
        """Asks as much as fits the allowance and a slot. That shows whether a side repeats itself."""
        server = visit.server
        fitting = [length for length in self.cold_lengths if length + 2 * self.generated < server.slot_context]
        sample = dataclasses.replace(self, cold_lengths=tuple(fitting)).within(server.allowance)
        return sample._ask(visit, sample._make_prompts(server, visit.random))

    def within(self, allowance: Allowance) -> Questions:
        """Fewer and shorter questions, if the allowance has a limit."""
        if not allowance.is_limited:
            return self
        length, generated = self.lengths[0], self.generated
        # Each loop asks cold and warm, and the first prompt is prefilled once more.
        seconds_each = allowance.seconds_for((self.loops + 1) * length, 2 * self.loops * generated)
        count = min(len(self.lengths), _PROMPTS_IN_A_SAMPLE)
        if seconds_each * count > allowance.seconds:
            count = 1
        if seconds_each > allowance.seconds:
            share = allowance.seconds / seconds_each
            length = min(length, max(_LEAST_PROMPT, int(share * length)))
            generated = min(generated, max(_LEAST_GENERATED, int(share * generated)))
        return dataclasses.replace(self, lengths=(length,) * count, cold_lengths=(), generated=generated)

    def _make_prompts(self, server: Server, rng: random.Random) -> Prompts:
        """Seeded prompts, less those of the default lengths that the server's slots cannot hold."""
        room_for_answers = 2 * self.generated
        lengths = that_fit(server, self.lengths, room_for_answers)
        cold_lengths = that_fit(server, self.cold_lengths, room_for_answers)
        if self.deep:
            cold_lengths.append(min(USUAL_DEPTH, server.slot_context - room_for_answers))
        main = [prose.prompt(server, rng, length) for length in lengths]
        cold_only = [prose.prompt(server, rng, length) for length in cold_lengths]
        return Prompts(main, cold_only)

    def _ask(self, visit: Visit[Answers], prompts: Prompts) -> Answers:
        server = visit.server
        answers = greedy(
            server,
            prompts.main,
            self.generated,
            loops=self.loops,
            warm=self.warm,
            cold_only=prompts.cold_only,
            every_slot=self.every_slot,
        )
        answers.label = "reference" if visit.is_reference else "candidate"
        if self.every_slot:
            case = f"the first request after boot, on slot {server.slots - 1}"
            answers.answers[case] = [server.deployment.first_reply]
        name = str(server.launch)
        if server.attached:
            return Answers(name, answers, prompts=prompts)
        code = server.deployment.identity(SERVER).code
        return Answers(name, answers, server.launch.variant == BASELINE, code, Fit.of(server), prompts)


def boots_to_score_drafts(reference: Sequence[Answers], candidate: Sequence[Answers]) -> list[ExtraBoot]:
    """Another boot of the reference, if it lacks the logprobs of a step at which the candidate differs."""
    if len(reference) == 1 and any(_drafted_steps(reference[0].greedy, candidate[0].greedy)):
        return [ExtraBoot(is_reference=True)]
    return []


def _drafted_steps(ours: Greedy, theirs: Greedy) -> Iterator[tuple[str, Reply, int]]:
    """The case, reply and step wherever `ours` differs from `theirs` and has no logprobs, as under speculation."""
    for case in ours.prompts.keys() & theirs.answers.keys():
        for our_reply in ours.answers[case]:
            for their_reply in theirs.answers[case]:
                differs = difference(our_reply, their_reply)
                if differs is not None and lacks_logprobs(our_reply, differs.index):
                    yield case, our_reply, differs.index


def _score_drafted_steps(server: Server, ours: Greedy, theirs: Greedy) -> None:
    """Fills in the logprobs of those steps. `server` runs the launch that gave `ours`."""
    for case, reply, index in _drafted_steps(ours, theirs):
        fill_in_logprobs(server, ours.prompts[case], reply, index)
