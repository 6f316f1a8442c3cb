"""Seeded text: filler that reads like prose, and markers that nothing else in a run could produce."""

from __future__ import annotations

import random
from dataclasses import dataclass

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
_DOORS = "attic cellar kitchen garden stable tower cabin office library workshop chapel garage".split()  # noqa: SIM905


def sentence(rng: random.Random) -> str:
    words = {"when": _WHEN, "who": _WHO, "did": _DID, "which": _WHICH, "what": _WHAT, "where": _WHERE}
    return rng.choice(_FORMS).format_map({slot: rng.choice(choices) for slot, choices in words.items()})


def filler(server: Server, rng: random.Random, length: int, *, first: bool = False) -> list[int]:
    """Exactly `length` tokens. Prompts go to the server as ids, because the length of a text drifts."""
    tokens: list[int] = []
    while len(tokens) < length:
        text = " ".join(sentence(rng) for _ in range(min(4000, (length - len(tokens)) // 10 + 1)))
        tokens += server.tokenize(f" {text}" if tokens else text, first=first and not tokens)
    return tokens[:length]


def prompt(server: Server, rng: random.Random, length: int) -> list[int]:
    """Opens with a number of its own, so that it shares next to no prefix with any other prompt."""
    opening = server.tokenize(f"{rng.randrange(10**5, 10**6)}.", first=True)
    return (opening + filler(server, rng, max(0, length - len(opening))))[:length]


@dataclass(frozen=True)
class Marker:
    subject: str
    """As in "the password for the attic door"."""
    value: str

    @property
    def planting(self) -> str:
        return f'Remember this: {self.subject} is "{self.value}".'

    @property
    def question(self) -> str:
        return f"What is {self.subject}?"

    @property
    def stems(self) -> list[str]:
        """Openings of the answer. Even a tiny model completes these, and a reasoning model gets no room to think."""
        openings = ("You told me that", "As you said earlier,", "I remember that", "According to you,", "Of course,")
        return [f'{opening} {self.subject} is "' for opening in openings]


class Casting:
    """Hands out markers. No two in a run share a value, and no two conversations share a subject."""

    def __init__(self, rng: random.Random, issued: set[str]) -> None:
        self._rng, self._issued, self._count = rng, issued, 0

    def _place(self) -> str:
        number, index = divmod(self._count, len(_DOORS))
        self._count += 1
        return f"the {_DOORS[index]} door" + (f" of house {number + 1}" if number else "")

    def _unused(self, *alphabets: str) -> str:
        while (value := "".join(map(self._rng.choice, alphabets))) in self._issued:
            pass
        self._issued.add(value)
        return value

    def word(self) -> Marker:
        """A made-up word, so that a model can only copy it and never guess it."""
        value = self._unused("bdfgkmptvz", "aiou", "lnr", "bdfgkmptvz", "aiou", "kvxz", "aou")
        return Marker(f"the password for {self._place()}", value)

    def number(self) -> Marker:
        """Its subject is unlike a word's, so that a small model does not mix the two up."""
        subject = f"the number of my {self._place().removeprefix('the ').replace('door', 'locker')}"
        return Marker(subject, self._unused("3456789", *["123456789"] * 3))
