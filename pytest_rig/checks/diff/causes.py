"""Groups the cases that differ by their smallest cause, so that one change in the server is one finding."""

from __future__ import annotations

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.common.greedy import shared_start
from pytest_rig.checks.diff.cases import Case, Outcome
from pytest_rig.checks.diff.differences import PROMPT_LENGTH, Difference, Kind

_MOSTLY = 0.5
"""A trait explains a change if at least this share of the cases that have the trait show it."""
_PROMPTS = ("prompt", "slot.prompt")
_OF_BEHAVIOUR = {Kind.DIED: "dies", Kind.STATUS: "status", Kind.OUTPUT: "effect", Kind.ORDER: "stream"}
_OF_A_FIELD = {Kind.MORE_WORK: "more-work", Kind.LOST: "lost", Kind.TYPE: "type", Kind.VALUE: "value"}


@dataclass(frozen=True, eq=False)
class Compared:
    """One case, with what both builds made of it."""

    case: Case
    old: Outcome
    new: Outcome
    differences: Sequence[Difference]
    """Gravest first."""
    launch: str = ""
    """How the servers were started, if that is not the user's own launch."""
    arguments: tuple[str, ...] = ()
    """The candidate's, if the check has booted it itself."""
    fault: str = ""
    """Why the candidate's reply is wrong, where that is known. Otherwise it only differs."""

    @property
    def blocking(self) -> list[Difference]:
        return [each for each in self.differences if each.kind.blocks]

    @property
    def size(self) -> tuple[bool, bool, int, int]:
        """Orders cases by how easy they are to follow. One that is plainly wrong goes first."""
        sent = sum(len(each.sent or b"") for each in self.old.responses)
        return not self.fault, bool(self.launch), len(self.case.steps), sent


@dataclass
class Group:
    """Cases that differ for one reason."""

    key: str
    subject: str
    example: Compared
    """The smallest of them."""
    difference: Difference
    """The one in the example that shows the reason."""
    members: set[Compared] = field(default_factory=set)


def grouped(everything: Sequence[Compared]) -> list[Group]:
    """The groups of all that blocks. `everything` includes the cases that do not differ, which rule causes out."""
    differing = [each for each in everything if each.blocking]
    of_behaviour = [each for each in differing if each.fault or each.blocking[0].kind in _OF_BEHAVIOUR]
    groups = _by_trait(of_behaviour, everything)
    # Where the status or the text has changed, every other field follows from that.
    for group in _by_field([each for each in differing if each not in of_behaviour]):
        same_cause = next((other for other in groups if _follows_from(group, other)), None)
        if same_cause:
            same_cause.members |= group.members
        else:
            groups.append(group)
    return groups


def _follows_from(group: Group, other: Group) -> bool:
    """Whether a field has changed only in cases that the other group accounts for, or repeats that group's change."""
    if group.subject == f"settings.{other.subject}":
        return True
    ours, theirs = group.difference, other.difference
    if isinstance(ours.old, str) and ours.old and (ours.old, ours.new) == (theirs.old, theirs.new):
        return True
    if group.subject == PROMPT_LENGTH and other.difference.field in _PROMPTS:
        return True
    return all(member in other.members or other.subject in member.case.traits for member in group.members)


def _by_trait(differing: Sequence[Compared], everything: Sequence[Compared]) -> list[Group]:
    """Takes the trait that explains most of the cases, then the one that explains most of the rest, and so on."""
    totals = collections.Counter(trait for each in everything for trait in each.case.traits)
    hits = collections.Counter(trait for each in differing for trait in each.case.traits)
    groups = []
    left = list(differing)
    while left:
        explained = collections.defaultdict(list)
        for each in left:
            has_died = each.blocking[0].kind is Kind.DIED  # a death is never hidden among lesser changes
            for trait in each.case.traits:
                if trait == each.case.traits[0] or hits[trait] >= _MOSTLY * totals[trait]:
                    explained[trait, has_died].append(each)
        (trait, _), members = max(explained.items(), key=lambda item: len(item[1]))
        example = min(members, key=lambda each: (not each.fault, each.blocking[0].kind, each.size))
        difference = example.blocking[0]
        key = f"{_OF_BEHAVIOUR.get(difference.kind, 'effect')}[{trait}]"
        groups.append(Group(key, trait, example, difference, set(members)))
        left = [each for each in left if each not in groups[-1].members]
    return _with_equal_symptoms_joined(groups)


def _with_equal_symptoms_joined(groups: Sequence[Group]) -> list[Group]:
    """Joins groups with one place of death, one refusal, a new check of values, one route's prompts or one edit."""
    by_symptom: dict[object, Group] = {}
    for group in groups:
        # A fault is never hidden among mere changes.
        first = by_symptom.setdefault((bool(group.example.fault), _symptom_of(group)), group)
        first.members |= group.members
    return list(by_symptom.values())


def _symptom_of(group: Group) -> object:
    new = group.example.new
    if new.ending:
        return new.ending.cause, new.ending.key
    case = group.example.case
    if group.difference.kind is Kind.STATUS and case.trial and case.trial.is_extreme:
        return "a check of values", group.difference.old, group.difference.new
    if group.difference.kind is Kind.STATUS and group.difference.new >= 400:
        return group.difference.old, new.responses[group.difference.step].body
    old, now = group.difference.old, group.difference.new
    if group.difference.kind is not Kind.OUTPUT:
        return group.key
    if group.difference.field in _PROMPTS:  # one piece of code turns all of a route's chats into prompts
        return "prompt", case.steps[0].path
    if isinstance(old, str) and isinstance(now, str):
        return _edit_between(old, now)
    return json.dumps([old, now])


def _edit_between(old: str, new: str) -> tuple[str, str]:
    """What is left of each text without the start and the end that they share."""
    start = shared_start(old, new)
    old, new = old[start:], new[start:]
    end = shared_start(old[::-1], new[::-1])
    return old[: len(old) - end], new[: len(new) - end]


def _by_field(differing: Sequence[Compared]) -> list[Group]:
    """A group for each field that has changed, those with the most cases first."""
    by_key: dict[str, Group] = {}
    for each in sorted(differing, key=lambda each: each.size):
        fields = {difference.field for difference in each.blocking}
        for difference in each.blocking:
            if difference.field == "usage.total_tokens" and any(map(_is_a_part_of_the_total, fields)):
                continue
            key = f"{_OF_A_FIELD[difference.kind]}[{difference.field}]"
            by_key.setdefault(key, Group(key, difference.field, each, difference)).members.add(each)
    return sorted(by_key.values(), key=lambda group: (-len(group.members), group.difference.kind, group.key))


def _is_a_part_of_the_total(field_name: str) -> bool:
    return field_name in (PROMPT_LENGTH, "usage.completion_tokens", "usage.output_tokens")
