"""Whether a model's output has broken down. Finds loops and broken text, in time linear in the text's length.

A false alarm fails a gate, so every limit is set on the side of saying nothing.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from pytest_rig.checks.common.loops import find_loop

_EXCERPT_LENGTH = 60
_SOUP_WINDOW = 40
"""Words."""

_FENCE = re.compile(r"```|~~~(?=\w*\n)")
_RUN_OF_ONE_CHARACTER = re.compile(r"(.)\1{15,}+", re.DOTALL)
_RUN_OF_ONE_SYLLABLE = re.compile(r"([^\W\d_]{2,12}?)\1{19,}+")
_HEX_AND_DNA_LETTERS = frozenset("ABCDEFabcdefGTUgtu")
_JUNK = "\ufffd\x00-\x08\x0b\x0e-\x1a\x1c-\x1f\x7f-\x9f"  # not ESC, which colours terminal output
_DENSE_JUNK = re.compile(rf"[{_JUNK}](?:[^{_JUNK}]{{0,30}}+[{_JUNK}]){{5}}")
"""Six junk characters, each within 30 characters of the one before."""
_BURST = re.compile(r"\n{5,}|,{4,}")
_LINE = re.compile(".+")
_WORD = re.compile(r"[^\W\d_]+")
_GLUED_WORDS = re.compile(r"[a-z]{3}[A-Z][a-z]")


class Flaw(NamedTuple):
    """What is wrong with a text."""

    kind: str
    """Either "repetition" or "broken text"."""
    description: str
    """One printable line, with an excerpt."""


class _RunLimit(NamedTuple):
    """From how many characters a run of one character is degenerate."""

    at_the_end: int
    """For a run that lasts to the end of the text, as that of a model which is stuck."""
    in_passing: int


_LONGEST_RULE = _RunLimit(300, 2100)
"""For characters of which long runs are normal: rules, padding, and the zeros and ones of decimal, hex and base64."""
_LONGEST_SCREAM = _RunLimit(32, 100)
"""For other letters, and for ! and ?."""


class _Text:
    """A text, and where its fenced code blocks are. Code may repeat itself far more than prose."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fences = [match.start() for match in _FENCE.finditer(text)]

    def is_fenced(self, position: int) -> bool:
        """Whether the position lies inside a code block: after an odd number of fences."""
        return bisect_left(self._fences, position) % 2 == 1

    def excerpt(self, start: int) -> str:
        return repr(self.text[start : start + _EXCERPT_LENGTH])


def degeneration(text: str, *, may_loop: bool = False) -> Flaw | None:
    """What is wrong with the text, or None if it is sound.

    `may_loop` is for greedy text that was not allowed to end, in which a healthy model repeats its sentences.
    """
    subject = _Text(text)
    if description := _junk(subject):
        return Flaw("broken text", description)
    if description := _repeated_character(subject) or _repeated_syllable(subject):
        return Flaw("repetition", description)
    if not may_loop and (description := _repeated_words(subject)):
        return Flaw("repetition", description)
    if description := _stutter(subject) or _soup(subject):
        return Flaw("broken text", description)
    return None


def _junk(subject: _Text) -> str | None:
    """Describes a passage that is full of replacement or control characters, if there is one.

    A few of those are normal: a reply can be cut in mid-character, or explain mojibake.
    """
    match = _DENSE_JUNK.search(subject.text)
    if not match:
        return None
    kind = "replacement" if "\ufffd" in match[0] else "control"
    return f"broken text, full of {kind} characters: {subject.excerpt(match.start())}"


def _repeated_character(subject: _Text) -> str | None:
    """Describes a run of one character that is too long, or that is nearly the whole text, if there is one."""
    visible_end = len(subject.text.rstrip())
    visible_length = len(subject.text.strip())
    for match in _RUN_OF_ONE_CHARACTER.finditer(subject.text):
        character = match[1]
        length = len(match[0])
        # A, f and x are how base64, hex and placeholders write long runs.
        is_scream = (character.isalpha() and character not in "AfFxX") or character in "!?"
        limits = _LONGEST_SCREAM if is_scream and not subject.is_fenced(match.start()) else _LONGEST_RULE
        limit = limits.at_the_end if match.end() >= visible_end else limits.in_passing
        is_whole_text = visible_length == 0 or (length >= visible_length - 4 and not character.isspace())
        if is_whole_text or length >= limit:
            return f"{character!r} repeated {length} times: {subject.excerpt(max(match.start() - 20, 0))}"
    return None


def _repeated_syllable(subject: _Text) -> str | None:
    """Describes a few letters that are repeated 20 times or more with no space between, if there are such."""
    for match in _RUN_OF_ONE_SYLLABLE.finditer(subject.text):
        letters = set(match[1])
        if len(letters) == 1 or letters <= _HEX_AND_DNA_LETTERS or subject.is_fenced(match.start()):
            continue
        turns = len(match[0]) // len(match[1])
        return f"a loop of {turns} turns: {subject.excerpt(match.start())}"
    return None


def _repeated_words(subject: _Text) -> str | None:
    """Describes a loop of words or sentences, if there is one."""
    loop = find_loop(subject.text, subject.is_fenced)
    if loop is None:
        return None
    numbers = " with rising numbers" if loop.counts_up else ""
    return f"a loop of {loop.turns} turns{numbers}: {subject.excerpt(loop.position)}"


def _stutter(subject: _Text) -> str | None:
    """Describes four bursts of blank lines or commas with only stray words between them, if there are such.

    That is what a model writes when it cannot see its context.
    """
    bursts = [match for match in _BURST.finditer(subject.text) if not subject.is_fenced(match.start())]
    for first in range(len(bursts) - 3):
        window = bursts[first : first + 4]
        characters_between = sum(later.start() - earlier.end() for earlier, later in pairwise(window))
        has_blank_lines = any("\n" in burst[0] for burst in window)  # commas alone are a table's empty cells
        if characters_between <= 60 and has_blank_lines:
            return f"broken text, in bursts of blank lines: {subject.excerpt(window[0].start())}"
    return None


def _soup(subject: _Text) -> str | None:
    """Describes a passage that looks like tokens drawn at random, as from garbage logits, if there is one."""
    for line in _LINE.finditer(subject.text):
        if subject.is_fenced(line.start()):
            continue
        words = list(_WORD.finditer(subject.text, line.start(), line.end()))
        for first in range(0, len(words), _SOUP_WINDOW // 2):  # the windows overlap by half
            window = words[first : first + _SOUP_WINDOW]
            passage = subject.text[window[0].start() : window[-1].end()]
            if _mixes_scripts([word[0] for word in window]) or _is_word_salad(passage):
                return f"token soup: {subject.excerpt(window[0].start())}"
    return None


def _mixes_scripts(words: list[str]) -> bool:
    """Whether the script changes inside these words often, and in ways that no language explains.

    Real text changes script between words, or glues foreign words only to its own script, as Japanese does.
    """
    changes: list[frozenset[str]] = []
    for word in words:
        if word.isascii():
            continue
        for before, after in pairwise(map(_script, word)):
            if before and after and before != after:
                changes.append(frozenset((before, after)))
    pairs_of_scripts = set(changes)
    if len(changes) < 5 or len(pairs_of_scripts) < 3:
        return False
    scripts_in_every_change = frozenset.intersection(*pairs_of_scripts)
    return not scripts_in_every_change


def _script(letter: str) -> str:
    """The name of the letter's script, or "" for one that is ignored."""
    name = unicodedata.name(letter, "").partition(" ")[0]
    if name in ("CJK", "HIRAGANA", "KATAKANA", "HANGUL"):
        return "CJK"
    # Greek is left out, as mathematics glues it to everything.
    return name if name in ("LATIN", "CYRILLIC", "ARABIC", "HEBREW", "THAI", "DEVANAGARI") else ""


def _is_word_salad(passage: str) -> bool:
    """Whether it has only distinct long words, some glued together, without the short words and commas of prose."""
    words = passage.split(" ")
    punctuation = sum(passage.count(sign) for sign in ',|`#/"')
    if len(words) < 24 or punctuation > 2:
        return False
    glued = [word for word in words if _GLUED_WORDS.search(word)]
    short = [word for word in words if len(word) <= 3]
    some_are_glued = 2 <= len(glued) <= len(words) / 3  # with more, it is a list of identifiers
    return some_are_glued and len(short) <= len(words) / 6 and len(set(words)) == len(words)
