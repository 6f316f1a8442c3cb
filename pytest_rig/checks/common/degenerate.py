"""Has a model's output broken down? Finds loops and broken text, in time linear in the text's length.

A false alarm fails a gate, so every limit leans towards silence. Two things tell a loop from honest repetition:
a model that is stuck stays stuck until it is cut off, and tables and code repeat far more than prose does.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

_EXCERPT = 60
_SOUP_WORDS = 40

# Chinese, Japanese and Thai have no spaces, so each of their letters counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf"[0-9]{{1,9}}|[^\W\d_{_UNSPACED}]+|\S")
_FENCE = re.compile(r"```|~~~(?=\w*\n)")
_CODE_OR_TABLE = re.compile(r"[=;{}\[\]|_<>\t\u2500-\u259f]|\w\(|\n {4}|0x|\S,\S+,\S")
_ONE_CHARACTER = re.compile(r"(.)\1{15,}+", re.DOTALL)
_JUNK = "\ufffd\x00-\x08\x0b\x0e-\x1a\x1c-\x1f\x7f-\x9f"  # not ESC, which colours terminal output
_DENSE_JUNK = re.compile(rf"[{_JUNK}](?:[^{_JUNK}]{{0,30}}+[{_JUNK}]){{5}}")
_SYLLABLES = re.compile(r"([^\W\d_]{2,12}?)\1{19,}+")
_SEQUENCE_LETTERS = frozenset("ABCDEFabcdefGTUgtu")  # of hex and of DNA
_STUTTER = re.compile(r"\n{5,}|,{4,}")
_LINE = re.compile(".+")
_WORD = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class _Limit:
    """A loop is degenerate from this many turns, if it also covers this many words, numbers and signs."""

    turns: int
    tokens: int


# For a loop that lasts to the end of the text, and for one that the text gets out of.
_LIMITS = {
    "word": (_Limit(12, 16), _Limit(40, 60)),
    "phrase": (_Limit(5, 72), _Limit(16, 200)),
    "rising": (_Limit(12, 100), _Limit(120, 1000)),
    "data": (_Limit(100, 1000), _Limit(1100, 5000)),
}
# The same two cases for a single character, in characters.
_LONGEST_RULE = (300, 2100)
_LONGEST_SCREAM = (32, 100)


def degeneration(text: str, *, may_loop: bool = False) -> str | None:
    """What is wrong with the text, with an excerpt, or None if it is sound.

    `may_loop` is for greedy text that was not allowed to end, in which a healthy model repeats its sentences.
    """
    fences = [match.start() for match in _FENCE.finditer(text)]
    checks = (_repeated_character, _repeated_syllable, *([] if may_loop else [_loop]), _stutter, _soup)
    return _junk(text) or next(filter(None, (check(text, fences) for check in checks)), None)


def _quote(text: str, start: int) -> str:
    return repr(text[start : start + _EXCERPT])


def _fenced(fences: list[int], position: int) -> bool:
    return bisect_left(fences, position) % 2 == 1


def _junk(text: str) -> str | None:
    """A few replacement characters are normal: a reply can be cut in mid-character, or explain mojibake."""
    if match := _DENSE_JUNK.search(text):
        kind = "replacement" if "\ufffd" in match[0] else "control"
        return f"broken text, full of {kind} characters: {_quote(text, match.start())}"
    return None


def _repeated_character(text: str, fences: list[int]) -> str | None:
    end, visible = len(text.rstrip()), len(text.strip())
    for match in _ONE_CHARACTER.finditer(text):
        character, length = match[1], len(match[0])
        # Rules and padding are long by nature, and so are zeros and ones in decimal, hex and base64.
        screams = (character.isalpha() and character not in "AfFxX") or character in "!?"
        stuck, passing = _LONGEST_SCREAM if screams and not _fenced(fences, match.start()) else _LONGEST_RULE
        alone = not visible or (length >= visible - 4 and not character.isspace())
        if alone or length >= (stuck if match.end() >= end else passing):
            return f"{character!r} repeated {length} times: {_quote(text, max(match.start() - 20, 0))}"
    return None


def _repeated_syllable(text: str, fences: list[int]) -> str | None:
    for match in _SYLLABLES.finditer(text):
        letters, turns = set(match[1]), len(match[0]) // len(match[1])
        if len(letters) > 1 and not letters <= _SEQUENCE_LETTERS and not _fenced(fences, match.start()):
            return f"a loop of {turns} turns: {_quote(text, match.start())}"
    return None


def _stutter(text: str, fences: list[int]) -> str | None:
    """Stray words among bursts of blank lines and commas: what is left of a model that cannot see its context."""
    bursts = [match for match in _STUTTER.finditer(text) if not _fenced(fences, match.start())]
    for window in zip(bursts, bursts[1:], bursts[2:], bursts[3:], strict=False):
        between = sum(new.start() - old.end() for old, new in pairwise(window))
        if between <= 60 and any("\n" in burst[0] for burst in window):  # commas alone are empty cells
            return f"broken text, in bursts of blank lines: {_quote(text, window[0].start())}"
    return None


def _loop(text: str, fences: list[int]) -> str | None:
    matches = list(_TOKEN.finditer(text))
    tokens = [match[0] for match in matches]
    masked = ["0" if "0" <= token[0] <= "9" else token for token in tokens]
    for rising, sequence in (False, tokens), (True, masked):
        for start, end, period in _repeats(sequence):
            unit = tokens[start : start + period]
            position = matches[start].start()
            words = sum(token.isalpha() for token in unit)
            if len(set(unit)) == 1 and not words and matches[start].end() == matches[start + 1].start():
                continue  # one character, which has limits of its own
            shown = text[position : matches[start + period].start()]
            # The sparse signs of a long passage of prose do not make it code.
            signs = len(_CODE_OR_TABLE.findall(shown))
            data = not words or signs * 12 > words or _fenced(fences, position)
            if rising and (data or words < 2 or not _counts_up(tokens[start:end], period)):
                continue
            kind = "rising" if rising else "data" if data else "word" if words <= 2 and period <= 4 else "phrase"
            stuck = end >= len(tokens) - 1  # the last word may be cut short
            whole = stuck and start <= 2
            if data and whole and period <= 4:
                kind = "phrase"  # there is nothing else, of which it could be the data
            turns, limit = (end - start) // period, _LIMITS[kind][not stuck]
            if turns >= limit.turns and end - start >= limit.tokens:
                return f"a loop of {turns} turns{' with rising numbers' if rising else ''}: {_quote(text, position)}"
    return None


def _repeats(tokens: list[str]) -> Iterator[tuple[int, int, int]]:
    """Stretches that repeat at least three times, as (start, end, period).

    The period on test is the distance to where the latest four tokens last stood. It is kept for as long as it
    holds, so a loop is locked on to at its first four tokens that occur just once a turn.
    """
    seen: dict[tuple[str, ...], int] = {}
    period = since = 0
    for here in range(len(tokens) + 1):
        if period and (here == len(tokens) or tokens[here] != tokens[here - period]):
            if here - since >= max(period, 8):
                start = since - period
                while start > max(since - 3 * period - 4, 0) and tokens[start - 1] == tokens[start - 1 + period]:
                    start -= 1
                if here - start >= 3 * period:
                    yield start, here, period
            period = 0
        gram = tuple(tokens[max(here - 3, 0) : here + 1])
        if not period:
            period, since = here - seen.get(gram, here), here
        seen[gram] = here


def _counts_up(tokens: list[str], period: int) -> bool:
    """Whether only a counter changes from turn to turn. Where other numbers change too, something is worked out."""
    steps = set()
    for column in range(period):
        if "0" <= tokens[column][0] <= "9":
            numbers = tokens[column:-1:period][-12:]
            steps |= {int(new) - int(old) for old, new in pairwise(numbers)}
    return len(steps - {0}) == 1 and max(steps) > 0


def _soup(text: str, fences: list[int]) -> str | None:
    """Tokens drawn at random, as from garbage logits."""
    for line in _LINE.finditer(text):
        words = [] if _fenced(fences, line.start()) else list(_WORD.finditer(text, *line.span()))
        for first in range(0, len(words), _SOUP_WORDS // 2):
            window = words[first : first + _SOUP_WORDS]
            if _mixes_scripts([word[0] for word in window]) or _is_salad(text[window[0].start() : window[-1].end()]):
                return f"token soup: {_quote(text, window[0].start())}"
    return None


def _mixes_scripts(words: list[str]) -> bool:
    """Honest text changes script between words, or glues foreign words to its own script alone."""
    joints = [
        frozenset(pair)
        for word in words
        if not word.isascii()
        for pair in pairwise(map(_script, word))
        if all(pair) and pair[0] != pair[1]
    ]
    kinds = set(joints)
    return len(joints) >= 5 and len(kinds) >= 3 and not frozenset.intersection(*kinds)


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "").partition(" ")[0]
    if name in ("CJK", "HIRAGANA", "KATAKANA", "HANGUL"):
        return "CJK"
    # Greek is left out, as mathematics glues it to everything.
    return name if name in ("LATIN", "CYRILLIC", "ARABIC", "HEBREW", "THAI", "DEVANAGARI") else ""


def _is_salad(passage: str) -> bool:
    """Long words, some of them glued together, with none of the short words and commas of a language."""
    words = passage.split(" ")
    if len(words) < 24 or sum(map(passage.count, ',|`#/"')) > 2:
        return False
    glued = sum(bool(re.search(r"[a-z]{3}[A-Z][a-z]", word)) for word in words)
    short = sum(len(word) <= 3 for word in words)
    return 2 <= glued <= len(words) / 3 and short <= len(words) / 6 and len(set(words)) == len(words)
