"""Finds words or sentences that a text repeats too often, in time linear in its length.

Two things tell a loop from honest repetition: a model that is stuck stays stuck until it is cut off, and tables and
code repeat far more than prose does. A token here is a word, a number or a sign, and not one of the model's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

# Chinese, Japanese and Thai have no spaces, so each of their letters counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[0-9]{{1,9}}|[^\W\d_{_UNSPACED}]+|\S")
_CODE_OR_TABLE = re.compile(r"[=;{}\[\]|_<>\t\u2500-\u259f]|\w\(|\n {4}|0x|\S,\S+,\S")


class _Limit(NamedTuple):
    """A loop is degenerate from this many turns, if it also covers this many tokens."""

    turns: int
    tokens: int


# By kind of loop: for one that lasts to the end of the text, and for one that the text gets out of.
_LIMITS_AT_THE_END = {
    "word": _Limit(12, 16),
    "phrase": _Limit(5, 72),
    "counting": _Limit(12, 100),
    "data": _Limit(100, 1000),
}
_LIMITS_IN_PASSING = {
    "word": _Limit(40, 60),
    "phrase": _Limit(16, 200),
    "counting": _Limit(120, 1000),
    "data": _Limit(1100, 5000),
}


class Loop(NamedTuple):
    position: int
    """Of its first character in the text."""
    turns: int
    counts_up: bool
    """Its turns differ in a rising number, as in "Step 1: check. Step 2: check."."""


class _Stretch(NamedTuple):
    """The tokens from `start` up to `end`, which repeat every `period` tokens."""

    start: int
    end: int
    period: int


def find_loop(text: str, is_fenced: Callable[[int], bool]) -> Loop | None:
    """The first loop in the text that is over its limit, or None. `is_fenced` says if a position is in a code block."""
    matches = list(_TOKEN.finditer(text))
    tokens = [match[0] for match in matches]
    with_equal_numbers = ["0" if _is_number(token) else token for token in tokens]
    for counts_up, sequence in ((False, tokens), (True, with_equal_numbers)):
        for stretch in _repeating_stretches(sequence):
            position = matches[stretch.start].start()
            if _is_one_character(matches, stretch):
                continue  # a run of one character has limits of its own
            first_turn = text[position : matches[stretch.start + stretch.period].start()]
            kind = _kind_of_loop(tokens, stretch, first_turn, fenced=is_fenced(position), counts_up=counts_up)
            if kind is None:
                continue
            limits = _LIMITS_AT_THE_END if _lasts_to_the_end(tokens, stretch) else _LIMITS_IN_PASSING
            length = stretch.end - stretch.start
            turns = length // stretch.period
            if turns >= limits[kind].turns and length >= limits[kind].tokens:
                return Loop(position, turns, counts_up)
    return None


def _is_number(token: str) -> bool:
    return "0" <= token[0] <= "9"


def _lasts_to_the_end(tokens: list[str], stretch: _Stretch) -> bool:
    """Whether the stretch ends with the text. The very last token may differ, since it may have been cut short."""
    return stretch.end >= len(tokens) - 1


def _is_one_character(matches: list[re.Match[str]], stretch: _Stretch) -> bool:
    """Whether the stretch repeats a single sign or number, with no space between."""
    turn = {match[0] for match in matches[stretch.start : stretch.start + stretch.period]}
    first, second = matches[stretch.start : stretch.start + 2]
    return len(turn) == 1 and not first[0].isalpha() and first.end() == second.start()


def _kind_of_loop(
    tokens: list[str], stretch: _Stretch, first_turn: str, *, fenced: bool, counts_up: bool
) -> str | None:
    """Which of the limits applies to a stretch, or None if none does. `first_turn` is the text of one repetition.

    `counts_up` means that the stretch repeats only if all numbers are taken as equal.
    """
    start, end, period = stretch
    words = sum(token.isalpha() for token in tokens[start : start + period])
    # The sparse signs of a long passage of prose do not make it code.
    signs = len(_CODE_OR_TABLE.findall(first_turn))
    is_data = words == 0 or signs * 12 > words or fenced

    if counts_up:
        is_counting_prose = not is_data and words >= 2 and _only_a_counter_changes(tokens[start:end], period)
        return "counting" if is_counting_prose else None
    if is_data:
        # If the loop is the whole text, there is nothing of which it could be the data.
        is_whole_text = start <= 2 and _lasts_to_the_end(tokens, stretch)
        return "phrase" if is_whole_text and period <= 4 else "data"
    return "word" if words <= 2 and period <= 4 else "phrase"


def _repeating_stretches(tokens: list[str]) -> Iterator[_Stretch]:
    """Yields the stretches that repeat at least three times, except those under about a dozen tokens.

    The period that is tried is the distance to where the latest four tokens were last seen. It is kept for as long as
    it holds. So a loop is noticed at its first four tokens that occur just once in a turn.
    """
    last_seen: dict[tuple[str, ...], int] = {}
    period = 0  # 0 while none is being tried
    noticed_at = 0
    for here in range(len(tokens) + 1):
        if period and (here == len(tokens) or tokens[here] != tokens[here - period]):
            # It must have held for a whole turn, and for 8 tokens, since it was noticed.
            if here - noticed_at >= max(period, 8):
                start = _start_of_stretch(tokens, noticed_at, period)
                if here - start >= 3 * period:
                    yield _Stretch(start, here, period)
            period = 0
        latest_four = tuple(tokens[max(here - 3, 0) : here + 1])
        if not period:
            period = here - last_seen.get(latest_four, here)
            noticed_at = here
        last_seen[latest_four] = here


def _start_of_stretch(tokens: list[str], noticed_at: int, period: int) -> int:
    """Where a repetition began that was noticed at this token. It looks back only three turns, to stay linear."""
    earliest = max(noticed_at - 3 * period - 4, 0)
    start = noticed_at - period
    while start > earliest and tokens[start - 1] == tokens[start - 1 + period]:
        start -= 1
    return start


def _only_a_counter_changes(tokens: list[str], period: int) -> bool:
    """Whether, over the last twelve turns, all numbers that change rise by the same step.

    Where numbers change in other ways, the text is working something out.
    """
    steps = set()
    for column in range(period):
        if _is_number(tokens[column]):
            numbers = tokens[column:-1:period][-12:]
            steps |= {int(later) - int(earlier) for earlier, later in pairwise(numbers)}
    steps.discard(0)
    return len(steps) == 1 and max(steps) > 0
