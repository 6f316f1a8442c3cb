"""Tells, where it can be told, which build has got a differing reply wrong.

A reply is wrong if its build ignores a field that the other honours, acts on a value that means nothing, or breaks one
of the rules. What the baseline got wrong does not block. What the candidate gets wrong is a fault, and any other
difference is a change in behaviour.

Where only the candidate honours a field, there is nothing to compare with, so what it does with it is not judged.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_rig.checks.diff.cases import Effect, Outcome, Request, Validity
from pytest_rig.checks.diff.causes import Compared
from pytest_rig.checks.diff.differences import Difference, Kind, differences
from pytest_rig.checks.diff.reading import read
from pytest_rig.checks.diff.requests.apis import LAST_SLOT
from pytest_rig.checks.diff.rules import Rule, breaches
from pytest_rig.checks.diff.spacing import differences_of_spacing

KEY_NOT_CHECKED = "a request without the right key is answered"


@dataclass(frozen=True)
class _Tried:
    """Whether each build acts on one value of a field, on one route."""

    route: str
    value: Any
    old_acts: bool
    new_acts: bool


def with_blame(everything: Sequence[Compared]) -> list[Compared]:
    """The cases, with the differences that are the baseline's fault excused, and the candidate's faults named."""
    judge = _Judge(everything)
    return [judge.judged(each) if each.blocking else each for each in everything]


class _Judge:
    """Knows all cases, among which each finds its control and its unstreamed twin."""

    def __init__(self, everything: Sequence[Compared]) -> None:
        self._by_request: dict[tuple[str, str], Compared] = {}
        """By launch and request."""
        self._by_field = collections.defaultdict(list)
        for each in everything:
            self._by_request.setdefault((each.launch, each.case.steps[0].identity), each)
            if each.case.trial and each.case.trial.effect is Effect.SOME:
                self._by_field[each.launch, each.case.trial.field].append(each)
        self._tried: dict[tuple[str, str], list[_Tried]] = {}

    def judged(self, each: Compared) -> Compared:
        if fault := _plain_fault(each):
            return dataclasses.replace(each, fault=fault)
        if each.case.is_private:
            return each
        for judge in (self._by_broken_rules, self._by_a_value_without_effect, self._by_ignored_fields, _by_settings):
            each = judge(each)
            if each.fault or not each.blocking:
                break
        else:
            each = self._by_kept_rules(each)
            each = excused(each, differences_of_spacing(each), Kind.SPACING)
        return self._under_its_control(each)

    def _control_of(self, each: Compared) -> Compared | None:
        trial = each.case.trial
        return self._by_request.get((each.launch, trial.control.identity)) if trial else None

    def _acts(self, each: Compared) -> tuple[bool, bool] | None:
        """Whether the tried field changes the baseline's reply, and the candidate's. None if either gave no answer."""
        control = self._control_of(each)
        if control is None or not all(map(_is_answered, (each.old, each.new, control.old, control.new))):
            return None
        return _differs(control, control.old, each.old), _differs(control, control.new, each.new)

    def _by_a_value_without_effect(self, each: Compared) -> Compared:
        trial = each.case.trial
        if trial and trial.effect is Effect.NONE:
            acts = self._acts(each)
            if acts == (True, False):
                return excused(each, each.blocking, Kind.FIXED)
            if acts == (False, True):
                return dataclasses.replace(each, fault=f"a value of {trial.field} that should do nothing has an effect")
        return each

    def _by_ignored_fields(self, each: Compared) -> Compared:
        """A field that only one build honours explains every case that uses it, from the request that does."""
        honoured = []
        for step, request, name in _fields_used(each):
            later = [difference for difference in each.blocking if difference.step >= step]
            tried = self._nearest_trials(each.launch, request, name)
            old_acts = any(trial.old_acts for trial in tried)
            new_acts = any(trial.new_acts for trial in tried)
            if later and later[0].kind is not Kind.STATUS and old_acts and not new_acts:
                return _about(name, dataclasses.replace(each, fault=f"{name} no longer has an effect"))
            if later and new_acts and not old_acts:
                honoured.append((name, later))
        if not honoured:
            return each
        name, later = honoured[0]
        # A refusal or an empty reply is no way of honouring a field, unless its value is an extreme one.
        if each.case.validity is Validity.VALID and (_loses_the_reply(later) or _is_newly_broken(each)):
            return each
        return _about(name, excused(each, later, Kind.HONOURED))

    def _nearest_trials(self, launch: str, request: Request, name: str) -> list[_Tried]:
        """The trials of a field that are most like this request: on its route and with its value, if there are any."""
        assert isinstance(request.body, dict)
        if (launch, name) not in self._tried:
            self._tried[launch, name] = list(self._trials_of(launch, name))
        value = request.body[name]
        tried = self._tried[launch, name]
        tried = [trial for trial in tried if trial.route == request.path] or tried
        with_its_value = [trial for trial in tried if trial.value == value]
        if value is None or value is False:  # these say that the field is not wanted
            return with_its_value
        return with_its_value or tried

    def _trials_of(self, launch: str, name: str) -> Iterator[_Tried]:
        cases = self._by_field.get((launch, name), [])
        controls = filter(None, map(self._control_of, cases))
        if not any(each.blocking for each in (*cases, *controls)):
            return  # both builds do the same with it
        for each in cases:
            request = each.case.steps[0]
            assert isinstance(request.body, dict)
            if acts := self._acts(each):
                yield _Tried(request.path, request.body[name], *acts)

    def _changed_rules(self, each: Compared) -> Iterator[tuple[int, Rule, bool]]:
        """Each step and rule that one build breaks more often, and whether that is the candidate."""
        if each.case.validity is not Validity.VALID:
            return
        # A look at the last slot shows the prompt of the request before it.
        steps = {one.step - (each.case.steps[one.step] == LAST_SLOT) for one in each.blocking}
        for step in sorted(steps):
            twin = self._unstreamed_twin_of(each) if step == 0 else None
            old = breaches(each.case, each.old, step, twin.old if twin else None)
            new = breaches(each.case, each.new, step, twin.new if twin else None)
            for rule in old:
                if rule in new and old[rule] != new[rule]:
                    yield step, rule, new[rule] > old[rule]

    def _by_broken_rules(self, each: Compared) -> Compared:
        for _, rule, is_the_candidates in self._changed_rules(each):
            if is_the_candidates:
                return dataclasses.replace(each, fault=rule.value)
        return each

    def _by_kept_rules(self, each: Compared) -> Compared:
        fixed = []
        for step, rule, _ in self._changed_rules(each):
            # Another prompt also shows in the requests that follow, which ask for it and for its length.
            steps = range(step, len(each.case.steps)) if rule is Rule.WHOLE_PROMPT else [step]
            fixed += [one for one in each.blocking if one.step in steps and _follows_from_keeping(rule, one)]
        return excused(each, fixed, Kind.FIXED)

    def _unstreamed_twin_of(self, each: Compared) -> Compared | None:
        request = each.case.steps[0]
        if not isinstance(request.body, dict) or request.body.get("stream") is not True:
            return None
        body = {name: value for name, value in request.body.items() if name != "stream"}
        return self._by_request.get((each.launch, Request(request.path, body).identity))

    def _under_its_control(self, each: Compared) -> Compared:
        """A case that differs just as its control does says nothing about its field, and so counts as the control."""
        control = self._control_of(each)
        if control is None or not each.blocking or not _is_among(each.blocking[0], control):
            return each
        control = self.judged(control)
        if not control.blocking:
            return excused(each, [one for one in each.blocking if _is_among(one, control)], Kind.FIXED)
        renamed = dataclasses.replace(each.case, traits=control.case.traits)
        return dataclasses.replace(each, case=renamed, fault=control.fault)


def _plain_fault(each: Compared) -> str:
    """What is wrong with the candidate's reply whatever was asked, or nothing."""
    for difference in each.blocking:
        if difference.kind is Kind.DIED:
            return "the server dies or hangs"
        if difference.kind is not Kind.STATUS:
            continue
        if difference.old in (401, 403) and difference.new < 400:
            return KEY_NOT_CHECKED
        if difference.old < 400 and (difference.new >= 500 or not difference.new):
            return "an answered request now fails"
    return ""


def _by_settings(each: Compared) -> Compared:
    """Excuses a repeated setting that has come to be what the request has asked for."""
    taken = []
    for difference in each.blocking:
        body = each.case.steps[difference.step].body
        is_a_setting = difference.kind is Kind.VALUE and difference.is_of_the_settings
        if is_a_setting and isinstance(body, dict) and (difference.path[-1], difference.new) in body.items():
            taken.append(difference)
    return excused(each, taken, Kind.HONOURED)


def _is_among(difference: Difference, other: Compared) -> bool:
    """Whether the other case has the same difference, excused or not."""
    return any(dataclasses.replace(difference, kind=one.kind) == one for one in other.differences)


def _is_answered(outcome: Outcome) -> bool:
    return not outcome.ending and all(response.status == 200 for response in outcome.responses[:1])


def _differs(control: Compared, without: Outcome, with_it: Outcome) -> bool:
    """Whether two replies of one build differ in more than the settings that they repeat."""
    steps = min(len(without.responses), len(with_it.responses))
    found = differences(control.case, Outcome(without.responses[:steps]), Outcome(with_it.responses[:steps]))
    return any(not difference.is_of_the_settings for difference in found)


def _fields_used(each: Compared) -> Iterator[tuple[int, Request, str]]:
    for step, request in enumerate(each.case.steps):
        if isinstance(request.body, dict):
            for name in request.body:
                yield step, request, name


def _follows_from_keeping(rule: Rule, difference: Difference) -> bool:
    """Whether a build that begins to keep the rule has a reason for this difference."""
    place = ".".join(map(str, difference.path))
    if rule is Rule.WHOLE_USAGE:
        is_a_count = isinstance(difference.old, int) and isinstance(difference.new, int)
        return "usage" in place and is_a_count and difference.new > difference.old
    if rule in (Rule.FINISHED, Rule.ONE_USAGE):
        return difference.kind is Kind.ORDER or any(word in place for word in ("usage", "finish_reason", "timings"))
    return difference.kind is not Kind.STATUS


def _loses_the_reply(found: Sequence[Difference]) -> bool:
    for difference in found:
        is_emptied = difference.kind is Kind.OUTPUT and not difference.new
        if is_emptied or difference.kind is Kind.STATUS or difference.path in (("body",), ("stream",)):
            return True
    return False


def _is_newly_broken(each: Compared) -> bool:
    old, new = (read(each.case, outcome.responses) for outcome in (each.old, each.new))
    return any(after.is_broken and not before.is_broken for before, after in zip(old, new, strict=False))


def excused(each: Compared, which: Sequence[Difference], kind: Kind) -> Compared:
    """The case, with these differences turned into a kind that does not block."""
    found = [dataclasses.replace(one, kind=kind) if one in which else one for one in each.differences]
    return dataclasses.replace(each, differences=sorted(found, key=lambda one: one.kind))


def _about(name: str, each: Compared) -> Compared:
    """The case, with this field as its topic."""
    traits = tuple(dict.fromkeys([name, *each.case.traits]))
    return dataclasses.replace(each, case=dataclasses.replace(each.case, traits=traits))
