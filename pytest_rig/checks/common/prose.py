"""Seeded text: filler that reads like prose, and markers that nothing else in a run could produce."""

from __future__ import annotations

import random
from dataclasses import dataclass
from pathlib import Path

from pytest_rig.runtime.server import Server

_WHO = "baker ferryman teacher gardener nurse painter shepherd tailor librarian carpenter fisherman clerk".split()  # noqa: SIM905
_DID = "carried mended counted painted sold borrowed weighed cleaned found packed sketched delivered".split()  # noqa: SIM905
_WHICH = "old heavy narrow green broken small wooden bright dusty plain borrowed spare".split()  # noqa: SIM905
_WHAT = "baskets ladders maps lanterns chairs letters ropes kettles blankets crates bells boots".split()  # noqa: SIM905
_WHERE = "harbour market orchard station bridge mill school meadow quarry village inn river".split()  # noqa: SIM905
_WHEN = ("On Monday", "At dawn", "Later that week", "After the rain", "In the evening", "Last spring", "Before noon")
_FORMS = (
    "{when} the {who} {did} some {which} {what} near the {where}.",
    "The {who} from the {where} {did} the {which} {what}, and nobody minded.",
    "{when} it was quiet at the {where}, so the {who} {did} a few {what}.",
    "People say that the {which} {what} came from the {where} with the {who}.",
    "It took the {who} all day to bring the {what} to the {where}.",
)
_ROOMS = "attic cellar kitchen garden stable tower cabin office library workshop chapel garage".split()  # noqa: SIM905


def real_text() -> str:
    """About a thousand words of ordinary English, in ASCII. A model finds them far less predictable than `filler`."""
    return Path(__file__).with_name("text.txt").read_text(encoding="utf-8")


def sentence(rng: random.Random) -> str:
    """One random sentence of plain English."""
    form = rng.choice(_FORMS)
    choices = {"when": _WHEN, "who": _WHO, "did": _DID, "which": _WHICH, "what": _WHAT, "where": _WHERE}
    return form.format_map({blank: rng.choice(words) for blank, words in choices.items()})


def filler(server: Server, rng: random.Random, length: int, *, first: bool = False) -> list[int]:
    """The ids of exactly `length` tokens of random sentences. With `first` they have the model's start token.

    Prompts go to the server as ids, because a text's number of tokens changes when it is cut or joined.
    """
    tokens: list[int] = []
    while len(tokens) < length:
        count = min(4000, (length - len(tokens)) // 10 + 1)  # a sentence has ten tokens or more
        text = " ".join(sentence(rng) for _ in range(count))
        if tokens:
            tokens += server.tokenize(f" {text}")
        else:
            tokens += server.tokenize(text, first=first)
    return tokens[:length]


def prompt(server: Server, rng: random.Random, length: int) -> list[int]:
    """A prompt of exactly `length` tokens. It starts with a random number, so no other prompt shares its prefix."""
    opening = server.tokenize(f"{rng.randrange(10**5, 10**6)}.", first=True)
    return (opening + filler(server, rng, max(0, length - len(opening))))[:length]


@dataclass(frozen=True)
class Marker:
    """A fact that a conversation is told, and is later asked for."""

    subject: str
    """As in "the password for the attic door"."""
    value: str

    @property
    def planting(self) -> str:
        """The user's message that tells the fact."""
        return f'Remember this: {self.subject} is "{self.value}".'

    @property
    def question(self) -> str:
        return f"What is {self.subject}?"

    @property
    def stems(self) -> list[str]:
        """Five starts of the answer. Even a tiny model completes them, and a reasoning model gets no room to think."""
        openings = ("You told me that", "As you said earlier,", "I remember that", "According to you,", "Of course,")
        return [f'{opening} {self.subject} is "' for opening in openings]


class MarkerSource:
    """Hands out markers. No two in a run share a value, and no two from one source share a subject."""

    def __init__(self, rng: random.Random, issued: set[str]) -> None:
        """`issued` holds the values that the run has used so far. New ones are added to it."""
        self._rng = rng
        self._issued = issued
        self._count = 0

    def word(self) -> Marker:
        """A marker whose value is a made-up word, which a model can only copy and never guess."""
        value = self._unused_value("bdfgkmptvz", "aiou", "lnr", "bdfgkmptvz", "aiou", "kvxz", "aou")
        return Marker(f"the password for the {self._next_place('door')}", value)

    def number(self) -> Marker:
        """A marker whose value has four digits. Its subject is unlike a word's, or a small model would mix them up."""
        value = self._unused_value("3456789", "123456789", "123456789", "123456789")
        return Marker(f"the number of my {self._next_place('locker')}", value)

    def _next_place(self, thing: str) -> str:
        """A new place for the thing: "attic door", and once the rooms run out, "attic door of house 2"."""
        house, room = divmod(self._count, len(_ROOMS))
        self._count += 1
        place = f"{_ROOMS[room]} {thing}"
        return f"{place} of house {house + 1}" if house else place

    def _unused_value(self, *alphabets: str) -> str:
        """A value that has not been issued yet, with one random character from each alphabet."""
        while True:
            value = "".join(self._rng.choice(alphabet) for alphabet in alphabets)
            if value not in self._issued:
                self._issued.add(value)
                return value
