"""Command lines as lists of flags, so that a later layer can override an earlier one across spellings."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# An RPC worker's flags, in the format of flags.txt.
_WORKER_TABLE = ("-t --threads =", "-d --device =", "-H --host =", "-p --port =", "-c --cache", "-m --mem =")
# These take a value today, but old builds and forks take them bare.
_BARE_IN_SOME_BUILDS = ("--flash-attn", "--log-colors", "--fit")
# The first rule that matches a tensor wins, so a later layer's rules go in front.
_FIRST_WINS = ("--override-tensor", "--spec-draft-override-tensor")
_REPEATABLE = (
    *_FIRST_WINS,
    "--override-kv",
    "--lora",
    "--lora-scaled",
    "--control-vector",
    "--control-vector-scaled",
    "--logit-bias",
    "--dry-sequence-breaker",
    "--reverse-prompt",
)
_TRUE = ("1", "on", "true", "enabled")


@dataclass(frozen=True)
class StockFlag:
    """A flag of upstream llama.cpp, with all its spellings."""

    spellings: tuple[str, ...]
    takes_value: bool
    variable: str | None = None
    """The environment variable that sets it too."""

    @functools.cached_property
    def name(self) -> str:
        """The first long spelling, without a leading `no-`."""
        long_spellings = [spelling for spelling in self.spellings if spelling.startswith("--")]
        return _without_no(long_spellings[0])

    def is_negative(self, spelling: str) -> bool:
        """Whether this spelling turns the switch off, as `--no-kv-offload` and `-nkvo` do."""
        # In the table, a short spelling stands before the long one that it abbreviates.
        for candidate in self.spellings[self.spellings.index(spelling) :]:
            if candidate.startswith("--"):
                return candidate.startswith("--no-")
        return False

    def switched(self, on: bool) -> str | None:
        """The long spelling that turns a switch on or off, if it has one."""
        for spelling in self.spellings:
            if spelling.startswith("--") and self.is_negative(spelling) != on:
                return spelling
        return None


def _without_no(spelling: str) -> str:
    """`--no-x` as `--x`, so that the two forms of a switch share a name."""
    if spelling == "--no-host":  # this is about host buffers, and has nothing to do with the address in --host
        return spelling
    return re.sub(r"^--no-", "--", spelling)


def _spelling_of(word: str) -> str:
    """A flag as llama.cpp looks it up: `--ctx_size=1` gives `--ctx-size`."""
    word = word.partition("=")[0]
    return word.replace("_", "-") if word.startswith("--") else word


@functools.cache
def stock_flags(worker: bool = False) -> dict[str, StockFlag]:
    """The flags of upstream's server, or of its RPC worker, by every spelling."""
    lines = _WORKER_TABLE if worker else Path(__file__).with_name("flags.txt").read_text().splitlines()
    by_spelling = {}
    for line in lines:
        if line.startswith("#"):
            continue
        words = line.split()
        spellings = tuple(word for word in words if word.startswith("-"))
        variable = words[-1] if words[-1][0].isalpha() else None
        flag = StockFlag(spellings, takes_value="=" in words, variable=variable)
        for spelling in spellings:
            by_spelling[spelling] = flag
    return by_spelling


def is_flag(word: str) -> bool:
    """Whether a word looks like a flag. `-1` and `-inf` are values."""
    return bool(re.fullmatch(r"--?[A-Za-z][\w.-]*(=.*)?", word, re.DOTALL)) and word != "-inf"


def _is_dashed_value(word: str, previous: Sequence[str], worker: bool) -> bool:
    """Whether a word that looks like a flag is really the value of the flag before it, as in `--alias -test`."""
    stock = stock_flags(worker)
    flag = stock.get(_spelling_of(previous[0]))
    if flag is None or not flag.takes_value or flag.name in _BARE_IN_SOME_BUILDS:
        return False
    has_its_value = len(previous) > 1 or "=" in previous[0]
    # Free text may start with a dash. A long flag or a stock one in its place means that the value was left out.
    return not has_its_value and not word.startswith("--") and word not in stock


@dataclass(frozen=True)
class Flag:
    """One flag of a command line, with the values that follow it."""

    name: str
    """The same for every spelling, and for a switch and its `--no-` form."""
    words: tuple[str, ...]

    @property
    def spelling(self) -> str:
        return _spelling_of(self.words[0])

    @property
    def value(self) -> str:
        """The first value; empty if there is none."""
        return self.words[1] if len(self.words) > 1 else self.words[0].partition("=")[2]


@dataclass(frozen=True)
class Flags:
    """A command line without its program. Methods take a flag in any of its spellings."""

    items: tuple[Flag, ...] = ()
    worker: bool = False
    """Whether they are an RPC worker's, whose `-c` and `-p` are not the server's."""

    @classmethod
    def parse(cls, words: Sequence[str], *, worker: bool = False) -> Flags:
        """Group words into flags with their values. Raises ValueError for a value that follows no flag."""
        groups: list[list[str]] = []
        for word in words:
            if is_flag(word) and not (groups and _is_dashed_value(word, groups[-1], worker)):
                groups.append([word])
            elif groups:
                groups[-1].append(word)
            else:
                raise ValueError(f"{word!r} follows no flag; the arguments start after the program's name")
        name_of = cls(worker=worker).name_of
        return cls(tuple(Flag(name_of(group[0]), tuple(group)) for group in groups), worker)

    def name_of(self, spelling: str) -> str:
        """The `Flag.name` of a flag that is spelt so."""
        spelling = _spelling_of(spelling)
        stock = stock_flags(self.worker).get(spelling)
        return stock.name if stock else _without_no(spelling)

    def __iter__(self) -> Iterator[Flag]:
        return iter(self.items)

    def __contains__(self, spelling: str) -> bool:
        return bool(self.all(spelling))

    @property
    def argv(self) -> list[str]:
        return [word for flag in self.items for word in flag.words]

    def all(self, spelling: str) -> list[Flag]:
        """Every occurrence of a flag, in order."""
        name = self.name_of(spelling)
        return [flag for flag in self.items if flag.name == name]

    def value(self, spelling: str) -> str | None:
        """The value of the flag's last occurrence; None if it is not given."""
        found = self.all(spelling)
        return found[-1].value if found else None

    def number(self, spelling: str) -> int | None:
        """The flag's value, if that is a whole number."""
        value = self.value(spelling) or ""
        return int(value) if re.fullmatch(r"-?[0-9]+", value) else None

    def switch(self, spelling: str) -> bool | None:
        """Whether a switch is turned on (True), turned off (False) or not given (None)."""
        found = self.all(spelling)
        if not found:
            return None
        given = found[-1].spelling
        stock = stock_flags(self.worker).get(given)
        if stock:
            return not stock.is_negative(given)
        return not given.startswith("--no-")

    def adds_up(self, name: str) -> bool:
        """Whether a repeat of this flag adds to the earlier ones instead of replacing them."""
        return name in _REPEATABLE and not self.worker

    def without(self, spellings: Iterable[str]) -> Flags:
        names = {self.name_of(spelling) for spelling in spellings}
        return Flags(tuple(flag for flag in self.items if flag.name not in names), self.worker)

    def then(self, later: Flags) -> Flags:
        """These flags, overridden by `later`.

        A flag keeps the place where it first stood, because `--rpc` must stay ahead of `-dev` and `-ot`.
        """
        items = list(self.items)
        in_both = {flag.name for flag in self.items} & {flag.name for flag in later}
        for name in in_both:
            places = [place for place, flag in enumerate(items) if flag.name == name]
            insert_at = places[0]
            if not self.adds_up(name):
                items = [flag for flag in items if flag.name != name]
            elif name not in _FIRST_WINS:
                insert_at = places[-1] + 1
            items[insert_at:insert_at] = [flag for flag in later if flag.name == name]
        new = [flag for flag in later if flag.name not in in_both]
        return Flags((*items, *new), self.worker)

    def with_variables(self, env: Mapping[str, str]) -> Flags:
        """The flags as the program sees them: a variable such as LLAMA_ARG_MMPROJ stands for a flag that is absent."""
        words = []
        for stock in dict.fromkeys(stock_flags(self.worker).values()):
            if not stock.variable or stock.variable not in env or stock.name in self:
                continue
            value = env[stock.variable]
            if stock.takes_value:
                words += [stock.spellings[0], value]
            elif switch := stock.switched(value in _TRUE):
                words.append(switch)
        return Flags.parse(words, worker=self.worker).then(self)
