"""How many tokens the predictions of a boot take, and how they are cut down to an allowance. All here is pure."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_rig.runtime.allowance import Allowance

USUAL_DEPTH = 5000
"""Tokens. That is past 4,096, where many attention windows and position tables end."""
SHALLOW_PROMPT = 256
"""Tokens. On a CPU, a batch of fewer than 64 is computed just as single tokens are, and so would show no rounding."""
AFTER_EACH_LENGTH = 8

_MOST_FORCED = 192
_ALL_QUESTIONS = 6
_SMALLER_SIZES = (
    # forced, copied, the longest of the other lengths, questions
    (192, 192, 4096, 6),
    (128, 144, 2048, 6),
    (96, 96, 512, 6),
    (64, 96, 512, 6),
    (64, 96, 128, 4),
    (48, 48, 64, 3),
)
"""With fewer than 48 tokens, two measures of the same rounding can be a factor of two apart."""
_TOKENS_A_QUESTION = 50
_TOKENS_AN_ANSWER = 14
_PIECES = 24
"""The requests that put the shallow prompt into the cache."""


@dataclass(frozen=True)
class Workload:
    """The sizes of the cases, in tokens. Two boots can be compared only if they have the same."""

    prompt: int
    """The shallow one."""
    forced: int
    """The most that follow the shallow prompt."""
    lengths: tuple[int, ...]
    """Of further prompts."""
    questions: int
    """How many go through the chat template."""
    depth: int
    """Of the deep prompt. 0 if a slot has no room for one."""
    copied: int
    """How many follow the deep prompt."""
    stages: tuple[int, ...] = ()
    """The lengths at which the deep prompt's prefill pauses. The first boot has looked at the clock there."""

    @classmethod
    def full(cls, lengths: Sequence[int]) -> Workload:
        """The workload where neither time nor the context is short."""
        return cls(SHALLOW_PROMPT, _MOST_FORCED, tuple(lengths), _ALL_QUESTIONS, USUAL_DEPTH, _MOST_FORCED)

    def in_slot(self, room: int) -> Workload:
        """As much of it as a slot of `room` tokens holds."""
        depth = min(self.depth, room - self.copied - 2)
        if depth < 2 * SHALLOW_PROMPT:
            depth = 0
        return dataclasses.replace(
            self,
            prompt=min(self.prompt, room // 2),
            forced=min(self.forced, room // 3),
            lengths=tuple(length for length in self.lengths if length + AFTER_EACH_LENGTH < room),
            depth=depth,
            stages=tuple(stage for stage in self.stages if stage < depth),
        )

    def within(self, allowance: Allowance, at_once: int) -> Workload:
        """The largest size of it that fits the allowance, or else the smallest. Its depth is left to the clock."""
        workload = self
        for forced, copied, longest, questions in _SMALLER_SIZES:
            if workload.seconds(allowance, at_once) <= allowance.seconds:
                break
            lengths = tuple(length for length in self.lengths if length <= longest)
            forced = min(forced, self.forced)
            workload = dataclasses.replace(self, forced=forced, copied=copied, lengths=lengths, questions=questions)
        return workload

    def seconds(self, allowance: Allowance, at_once: int) -> float:
        """About how long it takes on one boot, with `at_once` requests in the concurrent case."""
        prompt = 2 * self.prompt + sum(self.lengths) + self.questions * _TOKENS_A_QUESTION + self.depth
        generated = 2 * self.forced + _PIECES + len(self.lengths) * AFTER_EACH_LENGTH
        generated += self.questions * _TOKENS_AN_ANSWER
        if self.depth:
            generated += self.copied
        if at_once > 1:
            prompt += at_once * self.prompt
            generated += self.forced * (3 + at_once) // 4  # a step for several streams is a little slower
        return allowance.seconds_for(prompt, generated)
