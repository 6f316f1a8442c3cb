"""The boots of a comparison by measured rounding, and what each of them computes.

The reference and the candidate each predict the passages. The reference's second boot computes the deep one in another
way. A third, with nudged flags, is made only before a refusal.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pytest_rig.checks.parity.forcing import Step
from pytest_rig.checks.parity.predictions import (
    DEEP,
    Predictions,
    collect_predictions,
    deep_in_pieces,
    force_again,
    nudging_flags,
)
from pytest_rig.checks.parity.rounding import compare_predictions, doubt_what_may_be_rounding, may_be_rounding
from pytest_rig.checks.parity.workload import Workload
from pytest_rig.config.layers import Overrides
from pytest_rig.judge.results import Result
from pytest_rig.plan.differences import Differences
from pytest_rig.plan.launch import Launch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.visits import ExtraBoot, RepeatedComparison, Visit


@dataclass
class Computed:
    """What one boot has computed."""

    predictions: Predictions | None = None
    """None for a boot of the reference that has only computed earlier passages again."""
    other_ways: dict[str, list[Step]] = field(default_factory=dict)
    """The steps of those passages, by case."""
    is_nudged: bool = False


def rounding_comparison(rig: Rig, old: Launch, new: Launch, lengths: Sequence[int]) -> RepeatedComparison[Computed]:
    """The comparison of two launches' predictions. `lengths` are those of the prompts besides the usual cases'."""
    asked = Differences.between(old, new)

    def nudged(flags: Sequence[str]) -> Launch:
        overrides = (*old.request.overrides, Overrides(args=tuple(flags)))
        return rig.resolve(dataclasses.replace(old.request, overrides=overrides))

    return RepeatedComparison(
        collect=lambda visit: _collect(visit, old, Workload.full(lengths)),
        compare=lambda reference, candidate: _compare(reference, candidate, asked),
        more=lambda reference, candidate: _more(reference, candidate, asked, nudged),
        reference_boots=2,
        weight=35,
        may_confirm=True,
        key=f"predictions at {list(lengths)}",
    )


def _collect(visit: Visit[Computed], reference: Launch, full: Workload) -> Computed:
    server = visit.server
    if not visit.reference:
        return Computed(collect_predictions(server, visit.random, full, fit_to_time=True))
    old = _merged(visit.reference)
    if not visit.is_reference:
        return Computed(collect_predictions(server, visit.random, old.workload or full))
    if server.launch.key != reference.key:
        return Computed(other_ways=force_again(server, old), is_nudged=True)

    computed = Computed()
    new = _merged(visit.candidate) if visit.candidate else None
    if new and new.workload != old.workload:  # the candidate's slots are smaller
        old = computed.predictions = collect_predictions(server, visit.random, new.workload or full)
    if DEEP in old.passages:
        is_identical = new is not None and new.passages.get(DEEP) == old.passages[DEEP]
        if not is_identical:
            computed.other_ways[DEEP] = deep_in_pieces(server, old)
    return computed


def _merged(boots: Sequence[Computed]) -> Predictions:
    """One side's latest predictions, with all the other ways in which it has computed them since."""
    merged = Predictions("")
    for boot in boots:
        if boot.predictions:
            merged = dataclasses.replace(boot.predictions, other_ways=dict(boot.predictions.other_ways))
        for case, steps in boot.other_ways.items():
            merged.other_ways[case] = [*merged.other_ways.get(case, ()), steps]
    return merged


def _compare(reference: Sequence[Computed], candidate: Sequence[Computed], asked: Differences) -> Result:
    old, new = _merged(reference), _merged(candidate)
    if old.passages and new.passages and old.workload != new.workload:
        result = Result(f"Predictions of {new.name} against {old.name}")
        message = f"{new.name} has smaller slots, and no time was left to give {old.name} the shorter prompts"
        result.find(None, message, key="prompts-differ", cut_short=True)
        return result
    result = compare_predictions(old, new, asked)
    if _lacks_a_nudged_boot(result, reference):
        doubt_what_may_be_rounding(result)
    return result


def _more(
    reference: Sequence[Computed],
    candidate: Sequence[Computed],
    asked: Differences,
    nudged: Callable[[Sequence[str]], Launch],
) -> list[ExtraBoot]:
    """Before the candidate is blamed, the reference's rounding is measured in a second way."""
    old, new = _merged(reference), _merged(candidate)
    if old.workload != new.workload:
        return [ExtraBoot(is_reference=True)] if len(reference) == 1 else []
    if _lacks_a_nudged_boot(compare_predictions(old, new, asked), reference):
        return [ExtraBoot(is_reference=True, launch=nudged(nudging_flags(old)))]
    return []


def _lacks_a_nudged_boot(result: Result, reference: Sequence[Computed]) -> bool:
    """Whether a boot with nudged flags could clear the candidate, and none has been made."""
    if any(boot.is_nudged for boot in reference):
        return False
    return may_be_rounding(result) and bool(nudging_flags(_merged(reference)))
