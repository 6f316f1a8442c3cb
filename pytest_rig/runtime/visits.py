"""What a comparing check asks for: boots of two launches, and what to collect from each."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

from pytest_rig.judge.results import Result
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.server import Server

Data = TypeVar("Data")


class Position(IntEnum):
    """When a comparison collects, among those that share a boot."""

    ALONE = -1
    """It shares no boot with another test, as it needs a server that has answered nothing, or leaves it unfit."""
    FRESH = 0
    """Before any other check's request, as for a peak of memory."""
    ANY = 1
    LAST = 2
    """After the others, as for the memory that all their requests have left behind."""


@dataclass(frozen=True)
class Visit(Generic[Data]):
    """One boot, as a comparison gets it to collect from."""

    server: Server
    random: random.Random
    """Starts from the same seed on every boot."""
    is_reference: bool
    reference: Sequence[Data]
    """What the reference's earlier boots gave. The very first boot is always the reference's."""
    candidate: Sequence[Data]
    """What the candidate's earlier boots gave."""


@dataclass(frozen=True)
class ExtraBoot:
    """A further boot that a comparison needs to settle its result."""

    is_reference: bool
    launch: Launch | None = None
    """None for the side's own launch."""
    share: float = 1.0
    """How much of the comparison's longest visit it will take."""


def _nothing_more(reference: Sequence[object], candidate: Sequence[object]) -> Sequence[ExtraBoot]:
    return ()


@dataclass(frozen=True)
class RepeatedComparison(Generic[Data]):
    """A comparison that may collect from several boots of each side."""

    collect: Callable[[Visit[Data]], Data]
    """Sends requests to one boot, within `visit.server.allowance`, and returns plain data."""
    compare: Callable[[Sequence[Data], Sequence[Data]], Result]
    """Takes the data of the reference's boots and of the candidate's. It is pure, and may run with the rig given back.

    Each side has at least one boot, and may have fewer than were asked for if time ran out.
    """
    reference_boots: int = 1
    candidate_boots: int = 1
    more: Callable[[Sequence[Data], Sequence[Data]], Sequence[ExtraBoot]] = _nothing_more
    """The boots that are needed next, given the data so far. It is asked until it names none, or time is up."""
    collect_together: Callable[[Sequence[Visit[Data]]], Sequence[Data]] | None = None
    """Collects from a boot of each side while both are alive. A release makes further pairs so, where they fit."""
    may_confirm: bool = False
    """It cannot refuse a candidate without a further boot, so time is kept in hand for one."""
    position: Position = Position.ANY
    weight: float = 10
    """Its claim on each of its boots, where time is short: about the seconds that it gets on a slow rig."""
    key: str | None = None
    """Comparisons of the same launches that have the same key collect the same data, and so may share it."""
