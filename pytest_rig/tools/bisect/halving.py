"""Bisection of a plain sequence, such as releases, in which some items turn out not to exist or cannot be judged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from pytest_rig.tools.bisect.git import Mark

_SPARE_TRIES = 4


class Halving:
    """The items that lie between a good and a bad one, oldest first, as they are narrowed down."""

    def __init__(self, items: Sequence[str], bad: str) -> None:
        self.between = list(items)
        self.bad = bad
        """The oldest that is known to be bad."""
        self.good: str | None = None
        """The newest that was found good."""
        self._skipped: set[str] = set()
        self._tries_left = math.ceil(math.log2(len(items) + 1)) + _SPARE_TRIES

    @property
    def suspects(self) -> list[str]:
        """Those of which one is the first bad one."""
        return [*self.between, self.bad]

    def next(self) -> str | None:
        """The item to try, or None if the search is over.

        It is the middle of the longest stretch that has not been tried, since a skipped item's neighbours are likely
        to be skipped too.
        """
        stretches = itertools.groupby(self.between, key=lambda item: item in self._skipped)
        untried = [list(items) for is_skipped, items in stretches if not is_skipped]
        if not untried or not self._tries_left:
            return None
        longest = max(untried, key=len)
        return longest[len(longest) // 2]

    def mark(self, item: str, mark: Mark) -> None:
        self._tries_left -= 1
        place = self.between.index(item)
        if mark == "good":
            self.good = item
            self.between = self.between[place + 1 :]
        elif mark == "bad":
            self.bad = item
            self.between = self.between[:place]
        else:
            self._skipped.add(item)

    def drop(self, item: str) -> None:
        """Forget an item that does not exist. That costs no try."""
        self.between.remove(item)
