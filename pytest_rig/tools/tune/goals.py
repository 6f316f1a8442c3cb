"""The three things to tune for. Each keeps its `Answer` true as it goes, since it may be cut short at any moment."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pytest_rig.checks.parity.answers import parity, variant_of
from pytest_rig.checks.quality.divergence import quality
from pytest_rig.config.units import MIB, show_size
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.hosts.devices import Device
from pytest_rig.judge.bars import rule
from pytest_rig.llama import perplexity
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Launch
from pytest_rig.stats.ratio import Ratio, Speed, Terms
from pytest_rig.tools.tune.capacity import Capacity
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.fastest import MOST_PAIRS, confirm, screen
from pytest_rig.tools.tune.trials import ANSWERS, TIME, Trial, Trials
from pytest_rig.tools.tune.work import Mix

_LOSSY = ("--cache-type-k", "--cache-type-v")
_OF_QUALITY = ("kld", "kld_p99", "same_top", "perplexity_ratio")
"""Of the rig's own bars, those that count here."""
_KEPT_TO_CONFIRM = 16
"""Boots of the budget."""
_HURRIED = "the budget cut the choice among the values short; a longer one may find a better value"


@dataclass
class Answer:
    summary: str = "No launch has been shown to fit."
    change: Change | None = None
    """None: there is no answer. An empty one: today's launch is the answer."""
    trial: Trial | None = None
    """The boot that shows its memory."""
    binds: str | None = None
    ratio: Ratio | None = None
    notes: list[str] = field(default_factory=list)


def most_context(trials: Trials, answer: Answer, capacity: Capacity) -> None:
    try:
        capacity.search()
    finally:
        if (best := capacity.best) and best.change.context >= (capacity.needed or 0):
            answer.change, answer.trial = best.change, best
            answer.summary = f"{best.change} survives with every slot filled."
    if not best:
        last = trials.fills[-1]
        why = f"{last.failure}: {last.message}" if last.failure else _shortage(trials, last)
        answer.summary = f"No launch fits. With {last.change}: {why}."
        if len(capacity.layout.spills) > 1 and "-ts" not in last.change.flags:
            answer.notes.append("--for=split can move layers, also to the CPU")
        return
    shape = best.change.at(None)
    limits, misfit = capacity.forecast.limits(shape), capacity.first_misfit(shape)
    device = min(limits, key=limits.__getitem__)
    if best.change.context >= capacity.cap:
        answer.binds = "model" if capacity.cap > capacity.layout.longest - capacity.layout.grain else "option"
        why = "The model allows no more" if answer.binds == "model" else "No more was asked for"
    elif misfit and misfit.failure and misfit.change.context <= limits[device]:
        answer.binds = misfit.failure
        why = f"-c {misfit.change.context} ends in {misfit.failure}: {misfit.message}"
        if misfit.failure == Cause.FLOOR_BREACHED:
            answer.notes.append("the other boots did not point to that breach; if other programs caused it, tune again")
    else:
        answer.binds, why = device, f"{device} binds"
    answer.summary += f" {why}."
    if capacity.layout.pinned.args and shape == capacity.layout.pinned:
        answer.notes.append("-ngl is given because --fit would otherwise make room by moving layers to the CPU")
    if not capacity.forecast.has_tool:
        answer.notes.append("there was no prediction, so all layers were taken to be alike until a boot said otherwise")


def _shortage(trials: Trials, trial: Trial) -> str:
    device, spare = min(trials.spare(trial).items(), key=lambda item: item[1])
    return f"{device} lacks {show_size(-spare * MIB)} for its headroom"


def fastest_split(trials: Trials, answer: Answer, capacity: Capacity, mix: Mix) -> None:
    """Against today's split at that context, or against the balanced one where today's has no room."""
    most_context(trials, answer, capacity)
    layout, context, balanced = capacity.layout, capacity.needed, answer.change
    if balanced is None:
        most = f"The most is {capacity.best.change}." if capacity.best else ""
        answer.summary = f"No split holds -c {context}. {most}{answer.summary.removeprefix(Answer.summary)}"
        return
    answer.binds, reference = None, balanced
    if capacity.has_room(layout.pinned):
        is_same = layout.split_of(layout.pinned) == layout.split_of(balanced)
        if not is_same and trials.fits(own := trials.fill(layout.pinned.at(context))):
            reference, answer.change, answer.trial = own.change, own.change, own

    def challengers() -> list[Change]:
        splits = dict.fromkeys([*capacity.corners(layout.split_of(balanced)), layout.split_of(balanced)])
        return [layout.change_for(each).at(context) for each in splits if each != layout.split_of(reference)]

    if challengers():
        _hold_a_contest(trials, answer, reference, challengers, mix, always_fill=True)
    else:
        answer.summary = f"{reference} survives with every slot filled, and no other split has room."


def fastest_flags(trials: Trials, answer: Answer, changes: Sequence[Change], mix: Mix) -> None:
    def settings(launch: Launch) -> list[dict[str, str]]:
        return [{flag.name: " ".join(flag.words[1:]) or flag.spelling for flag in p.flags} for p in launch.owned]

    if not (
        others := [each for each in dict.fromkeys(changes) if settings(trials.plan(each)) != settings(trials.today)]
    ):
        raise InputError("every value to try is today's; list others")
    if any(flag.name in _LOSSY for each in others for flag in each.flags):
        trials.rig.session.hosts.programs.locate(trials.today.server, perplexity.PROGRAM)
    _hold_a_contest(trials, answer, Change(), lambda: others, mix)


def _hold_a_contest(
    trials: Trials,
    answer: Answer,
    today: Change,
    challengers: Callable[[], list[Change]],
    mix: Mix,
    *,
    always_fill: bool = False,
) -> None:
    perf, out, trials.reference = trials.rig.config.perf, set[Change](), today
    terms = Terms(perf.margin, min(perf.pairs, MOST_PAIRS))
    name = "your launch" if today == Change() else str(today)
    answer.summary = f"No gain over {name} has been confirmed yet."

    def sample(change: Change, label: str) -> float | None:
        trial = trials.time(change, mix, label)
        if change == today and trial.failure:
            fix = "; or give a smaller --mix" * (trial.failure == Cause.CONTEXT_OVERFLOW)
            cause = next((each for each in Cause if each == trial.failure), None)
            raise RigFault.of(cause, f"{name}: {trial.message}{fix}")
        return mix.seconds((trial.prefill_rate, trial.decode_rate)) if change == today or trials.fits(trial) else None

    def has_time(boots: int) -> bool:
        has = trials.time_left > (boots + _KEPT_TO_CONFIRM) * fmean(t.seconds for t in trials.all if t.kind == TIME)
        answer.notes += [_HURRIED] * (not has and _HURRIED not in answer.notes)
        return has

    def show(ratio: Ratio) -> None:
        if ratio.low is not None:
            trials.rig.test.say(f"  so far: {_speed(ratio)}")

    while winner := screen(today, [each for each in challengers() if each not in out], sample, terms.margin, has_time):
        out.add(winner)
        if not (ratio := confirm(today, winner, sample, terms, show)):
            continue
        if ratio.verdict is not Speed.FASTER:
            answer.change, answer.ratio = today, ratio
            is_sure = ratio.verdict is not Speed.INCONCLUSIVE or (ratio.high or 2) < 1 + terms.margin
            head = f"Nothing beats {name}" if is_sure else f"Nothing was shown to beat {name}, in this noise"
            answer.summary = f"{head}. The best of the others, {winner}, has {_speed(ratio)}."
            return
        proof = _memory_of(trials, winner, always_fill)
        checked = trials.fits(proof) and trials.once(ANSWERS, winner, functools.partial(_check, trials, today))
        if checked and not checked.failure:
            answer.change, answer.ratio, answer.trial = winner, ratio, proof
            answer.summary = f"{winner} beats {name} at {mix} tokens, with {_speed(ratio)}. {checked.message}."
            return
        why = (checked or proof).message or _shortage(trials, proof)
        answer.notes.append(f"{winner} has {_speed(ratio)}, but was turned down: {why}")
    timed = [trial for trial in trials.all if trial.kind == TIME and trial.change != today]
    if any(map(trials.fits, timed)) or always_fill:
        answer.change = today
        answer.summary = f"Nothing beats {name}: the others were no faster, or were turned down."
    else:
        answer.summary = "None of the values could be timed: each failed, or did not keep the --headroom."


def _speed(ratio: Ratio) -> str:
    interval = f"{ratio.low:.2f} to {ratio.high:.2f}" if ratio.low is not None else "no interval"
    return f"{ratio.ratio:.2f} times its speed ({interval}, from {ratio.pairs} fresh pairs of boots)"


def _memory_of(trials: Trials, change: Change, always_fill: bool) -> Trial:
    """A fill can take hours. It is spared where each device could take the cache and compute buffers once more."""
    timed = next(trial for trial in reversed(trials.all) if (trial.kind, trial.change) == (TIME, change))
    is_roomy = timed.kv_mib > 0 and timed.kv_mib + timed.compute_mib < min(trials.spare(timed).values())
    return timed if is_roomy and not always_fill else trials.fill(change)


def _check(trials: Trials, today: Change, trial: Trial) -> None:
    """Quality for a cache of another type, and parity for all the rest."""
    rig, old, new = trials.rig, trials.plan(today), trials.plan(trial.change)
    results, said = [], []
    if any((old.server.settings.value(f) or "f16") != (new.server.settings.value(f) or "f16") for f in _LOSSY):
        lossy = Flags(tuple(flag for flag in trial.change.flags if flag.name in (*_LOSSY, "--flash-attn")))
        middle = trials.plan(Change(tuple(today.flags.then(lossy).argv)))
        results.append(quality(rig, old, middle))
        said.append(f"passes gate_quality's bars, with a KL divergence of {results[-1]['kld']:.4f}")
        old = middle
    if old.key != new.key:
        # Other batches, threads and devices round differently.
        variants = rig.config.variants | {new.variant: variant_of(new).model_copy(update={"exact": False})}
        inexact = dataclasses.replace(new, rig=rig.config.model_copy(update={"variants": variants}))
        results.append(parity(rig, old, inexact))
        said.append(f"keeps parity within {new.tolerances.logprob:g} nats")
    bars = {name: bar for name, bar in rig.config.bars_of(new.cell).items() if name in _OF_QUALITY}
    if findings := [each for result in results for part in (result, *result.parts) for each in rule(part, {}, bars)[1]]:
        raise RigFault(*findings)
    trial.message = f"It {', and '.join(said)}"


def cautions(trials: Trials, trial: Trial) -> list[str]:
    """What the boot that is the answer has not shown."""
    launch, scale, notes = trials.plan(trial.change), trials.scale, []
    for name, floor in scale.floors.items():
        if name in scale.room and (least := trial.least_free[name]) < floor + scale.headroom / 2:
            notes.append(
                f"with other programs' use, {name} came within {show_size((least - floor) * MIB)} of its floor"
            )
    option = trials.rig.session.abilities(launch).options.get("--cache-ram")
    limit = option and (launch.server.settings.value("--cache-ram") or option.default)
    spare = trials.spare(trial).get(Device(launch.server.host).name, 0.0)
    safe = int(trial.host_cache_mib + spare)
    if limit and re.fullmatch(r"-?\d+", limit) and not 0 <= int(limit) <= safe:
        notes.append(f"more conversations will grow the host's prompt cache past the headroom; add --cache-ram {safe}")
    return notes
