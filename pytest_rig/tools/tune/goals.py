"""The three things to tune for. Each writes into an `Answer` as it goes, since it may be cut short at any moment."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_rig.core.outcomes import Cause, InputError
from pytest_rig.llama import perplexity
from pytest_rig.plan.launch import Launch
from pytest_rig.tools.tune.answer import Answer, shortage
from pytest_rig.tools.tune.capacity import Capacity
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.contest import CACHE_TYPES, Contest
from pytest_rig.tools.tune.ledger import Trial
from pytest_rig.tools.tune.trials import Trials
from pytest_rig.tools.tune.work import Mix

_LACK_OF_MEMORY = (None, Cause.OUT_OF_MEMORY, Cause.FLOOR_BREACHED)
"""The failures of a fill that does not fit. With none, it lacked the headroom."""


def most_context(trials: Trials, answer: Answer, capacity: Capacity) -> None:
    """Finds the largest context that survives a fill, and says what limits it."""
    try:
        capacity.search()
    finally:
        best = capacity.best
        if best and best.change.context >= (capacity.needed or 0):
            answer.change = best.change
            answer.trial = best
            answer.summary = f"{best.change} survives with every slot filled."
    if best is None:
        _explain_that_nothing_fits(trials, answer, capacity)
        return
    _explain_the_limit(answer, capacity, best)
    if capacity.layout.pinned.args and best.change.at(None) == capacity.layout.pinned:
        answer.notes.append("-ngl is given because --fit would otherwise make room by moving layers to the CPU")
    if not capacity.forecast.has_tool:
        answer.notes.append("there was no prediction, so all layers were taken to be alike until a boot said otherwise")


def _explain_that_nothing_fits(trials: Trials, answer: Answer, capacity: Capacity) -> None:
    last = trials.fills[-1]
    why = f"{last.failure}: {last.message}" if last.failure else shortage(trials, last)
    answer.summary = f"No launch fits. With {last.change}: {why}."
    can_spill = len(capacity.layout.spills) > 1
    if last.failure in _LACK_OF_MEMORY and can_spill and not capacity.places:
        answer.notes.append("--for=split can move layers, also to the CPU")


def _explain_the_limit(answer: Answer, capacity: Capacity, best: Trial) -> None:
    """Sets what binds, and adds a sentence on it to the summary."""
    shape = best.change.at(None)
    limits = capacity.forecast.limits(shape)
    tightest = min(limits, key=lambda device: limits[device])
    misfit = capacity.first_misfit(shape)
    is_at_cap = best.change.context >= capacity.cap
    if is_at_cap and capacity.cap > capacity.layout.longest - capacity.layout.grain:
        answer.binds = "model"
        answer.summary += " The model allows no more."
    elif is_at_cap:
        answer.binds = "option"
        answer.summary += " No more was asked for."
    elif misfit and misfit.failure and misfit.change.context <= limits[tightest]:
        answer.binds = misfit.failure
        answer.summary += f" -c {misfit.change.context} ends in {misfit.failure}: {misfit.message}."
        if misfit.failure == Cause.FLOOR_BREACHED and not misfit.is_repeat:
            unconfirmed = "the other boots did not point to that breach, and it could not safely be tried again"
            answer.notes.append(f"{unconfirmed}; tune again when other programs have given their memory back")
    else:
        answer.binds = tightest
        answer.summary += f" The memory of {tightest} allows no more."


def fastest_split(trials: Trials, answer: Answer, capacity: Capacity, mix: Mix) -> None:
    """Finds the fastest split that holds the needed context.

    The reference is today's split at that context, or the balanced one where today's has no room.
    """
    most_context(trials, answer, capacity)
    layout = capacity.layout
    context = capacity.needed
    balanced = answer.change
    if balanced is None:
        if capacity.best:
            explanation = f"The most is {capacity.best.change}.{answer.summary.removeprefix(Answer.summary)}"
        else:
            explanation = answer.summary
        answer.summary = f"No split holds -c {context}. {explanation}"
        return

    answer.binds = None
    reference = balanced
    balanced_split = layout.split_of(balanced)
    if capacity.has_room(layout.pinned) and layout.split_of(layout.pinned) != balanced_split:
        todays = trials.fill(layout.pinned.at(context))
        if trials.fits(todays):
            reference = todays.change
            answer.change = todays.change
            answer.trial = todays

    def challengers() -> list[Change]:
        splits = dict.fromkeys([*capacity.corners(balanced_split), balanced_split])
        return [layout.change_for(split).at(context) for split in splits if split != layout.split_of(reference)]

    if challengers():
        Contest(trials, answer, reference, mix, is_of_splits=True).run(challengers)
    else:
        answer.summary = f"{reference} survives with every slot filled, and no other split has room."


def fastest_flags(trials: Trials, answer: Answer, changes: Sequence[Change], mix: Mix) -> None:
    """Finds the fastest of these changes, if any beats today's launch."""
    todays_settings = _settings(trials.today)
    others = [change for change in dict.fromkeys(changes) if _settings(trials.plan(change)) != todays_settings]
    if not others:
        raise InputError("every value to try is today's; list others")
    for change in others:
        if any(flag.name in CACHE_TYPES for flag in change.flags):
            # Such a winner needs the tool at the very end. If it is missing, that must show before the boots.
            trials.rig.session.hosts.programs.locate(trials.today.server, perplexity.PROGRAM)
    Contest(trials, answer, Change(), mix, is_of_splits=False).run(lambda: others)


def _settings(launch: Launch) -> list[dict[str, str]]:
    """Each process's flags by name, so that neither their order nor the spelling of an option makes a difference."""
    settings = []
    for process in launch.owned:
        settings.append({flag.name: " ".join(flag.words[1:]) or flag.spelling for flag in process.flags})
    return settings
