"""Finds the fastest of several launches, and accepts it only if it also fits and answers as today's does.

There are four steps: choose a leader in rounds, confirm it against the reference in fresh pairs, fill it, and check its
answers. A gain is claimed only if the whole interval of the fresh pairs lies above 1, so luck in the choice counts for
nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from statistics import fmean

from pytest_rig.checks.parity.answers import parity, variant_of
from pytest_rig.checks.quality.divergence import quality
from pytest_rig.core.outcomes import Cause, Finding, RigFault
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Launch
from pytest_rig.stats.ratio import Ratio, Speed, Terms
from pytest_rig.tools.tune.answer import Answer, shortage
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.fastest import MOST_PAIRS, cannot_gain, confirm, screen
from pytest_rig.tools.tune.ledger import ANSWERS, TIME, Trial
from pytest_rig.tools.tune.trials import Trials
from pytest_rig.tools.tune.work import Mix

CACHE_TYPES = ("--cache-type-k", "--cache-type-v")
"""These flags are meant to change the answers a little, so they are judged by quality and not by parity."""
_BARS_OF_QUALITY = ("kld", "kld_p99", "same_top", "perplexity_ratio")
"""Of the rig's own bars, those that count here."""
_BOOTS_TO_CONFIRM = 16
"""The choice leaves time for so many boots of the budget."""


class Contest:
    """Challengers against a reference launch. The outcome goes into `answer`."""

    def __init__(self, trials: Trials, answer: Answer, reference: Change, mix: Mix, *, is_of_splits: bool) -> None:
        """In a contest of splits the reference is known to fit, and a winner is always filled."""
        self._trials = trials
        self._answer = answer
        self._reference = reference
        self._mix = mix
        self._is_of_splits = is_of_splits
        self._name = "your launch" if reference == Change() else str(reference)
        perf = trials.rig.config.perf
        self._terms = Terms(perf.margin, min(perf.pairs, MOST_PAIRS))

    def run(self, challengers: Callable[[], list[Change]]) -> None:
        """Tries the fastest challenger, and the next if that is turned down. A fill can change who the others are."""
        answer = self._answer
        self._trials.reference = self._reference
        answer.summary = f"No gain over {self._name} has been confirmed yet."
        tried = set()
        while True:
            left = [change for change in challengers() if change not in tried]
            leader = screen(self._reference, left, self._sample, self._terms.margin, self._has_time)
            if leader is None:
                self._answer_without_a_leader()
                return
            tried.add(leader)
            ratio = confirm(self._reference, leader, self._sample, self._terms, self._show)
            if ratio is None:
                continue
            if ratio.verdict is not Speed.FASTER:
                self._answer_without_a_gain(leader, ratio)
                return
            if self._accept(leader, ratio):
                return

    def _sample(self, change: Change, label: str) -> float | None:
        """The seconds that one boot takes for the mix, or None if a challenger does not fit. The reference must run."""
        trials = self._trials
        is_reference = change == self._reference
        trial = trials.time(change, self._mix, label)
        is_usable = not trial.failure if is_reference else trials.fits(trial)
        if not is_usable and self._may_repeat(trial):
            trial = trials.time(change, self._mix, label, repeat=True)

        if is_reference and trial.failure:
            message = f"{self._name}: {trial.message}"
            if trial.failure == Cause.CONTEXT_OVERFLOW:
                message += "; or give a smaller --mix"
            raise RigFault.of(Cause(trial.failure) if trial.failure in list(Cause) else None, message)
        if not is_reference and not trials.fits(trial):
            return None
        return self._mix.seconds((trial.prefill_rate, trial.decode_rate))

    def _may_repeat(self, trial: Trial) -> bool:
        """Whether to confirm a trial that did not fit.

        A breach of a floor is repeated only if the same work has fitted before, and would in what is free now.
        """
        trials = self._trials
        if not trials.may_be_a_disturbance(trial):
            return False
        if trial.failure != Cause.FLOOR_BREACHED:
            return True
        room = trials.memory.room_now()
        for earlier in trials.current:
            is_same_work = earlier.kind == trial.kind and earlier.change == trial.change
            if is_same_work and trials.fits(earlier) and all(earlier.takes[name] <= room[name] for name in room):
                return True
        self._answer.note_once(f"{trial.change} breached a floor once, and it was not safe to try it again")
        return False

    def _has_time(self, boots: int) -> bool:
        """Whether the budget has room for so many boots, and for those that confirm a winner."""
        seconds_a_boot = fmean(trial.seconds for trial in self._trials.all if trial.kind == TIME)
        if self._trials.time_left > (boots + _BOOTS_TO_CONFIRM) * seconds_a_boot:
            return True
        self._answer.note_once("the budget allowed only a few rounds among the values, so another may be better")
        return False

    def _show(self, ratio: Ratio) -> None:
        if ratio.low is not None:
            self._trials.rig.test.say(f"  so far: {_describe_speed(ratio)}")

    def _accept(self, winner: Change, ratio: Ratio) -> bool:
        """Makes a faster launch the answer, if it fits and its answers hold. If not, a note says why."""
        trials = self._trials
        answer = self._answer
        speed = _describe_speed(ratio)
        proof = self._proof_of_memory(winner)
        if not trials.fits(proof):
            answer.notes.append(
                f"{winner} has {speed}, but was turned down: {proof.message or shortage(trials, proof)}"
            )
            return False
        checked = trials.once(ANSWERS, winner, functools.partial(check_answers, trials, self._reference))
        if checked.failure:
            answer.notes.append(f"{winner} has {speed}, but was turned down: {checked.message}")
            return False
        answer.change = winner
        answer.ratio = ratio
        answer.trial = proof
        answer.summary = f"{winner} beats {self._name} at {self._mix} tokens, with {speed}. {checked.message}."
        return True

    def _proof_of_memory(self, change: Change) -> Trial:
        """The trial that shows whether a launch fits when full.

        A fill can take hours. A timed boot will do if each device could take all its buffers once more.
        """
        trials = self._trials
        timed = [trial for trial in trials.current if trial.kind == TIME and trial.change == change][-1]
        is_roomy = timed.kv_mib > 0 and timed.kv_mib + timed.compute_mib < min(trials.spare(timed).values())
        if is_roomy and not self._is_of_splits:
            return timed
        filled = trials.fill(change)
        if self._may_repeat(filled):
            return trials.fill(change, repeat=True)
        return filled

    def _answer_without_a_gain(self, leader: Change, ratio: Ratio) -> None:
        if ratio.verdict is not Speed.INCONCLUSIVE or cannot_gain(ratio, self._terms.margin):
            verdict = f"Nothing beats {self._name}"
        else:
            verdict = f"Nothing was shown to beat {self._name}, in this noise"
        self._answer.change = self._reference
        self._answer.ratio = ratio
        self._answer.summary = f"{verdict}. The best of the others, {leader}, has {_describe_speed(ratio)}."

    def _answer_without_a_leader(self) -> None:
        trials = self._trials
        timed = [trial for trial in trials.all if trial.kind == TIME and trial.change != self._reference]
        if self._is_of_splits or any(trials.fits(trial) for trial in timed):
            self._answer.change = self._reference
            self._answer.summary = f"Nothing beats {self._name}: the others were no faster, or were turned down."
        else:
            self._answer.summary = "None of the values could be timed: each failed, or did not keep the --headroom."


def _describe_speed(ratio: Ratio) -> str:
    interval = f"{ratio.low:.2f} to {ratio.high:.2f}" if ratio.low is not None else "no interval"
    return f"{ratio.ratio:.2f} times its speed ({interval}, from {ratio.pairs} fresh pairs of boots)"


def check_answers(trials: Trials, reference: Change, trial: Trial) -> None:
    """Raises unless the trial's launch answers as the reference does. The trial's message says what was shown.

    Another type of cache must pass the bars of quality. The rest of the change must then keep parity with that.
    """
    rig = trials.rig
    old = trials.plan(reference)
    new = trials.plan(trial.change)
    results: list[Result] = []
    shown = []
    if _cache_types(old) != _cache_types(new):
        # A quantised cache may need flash attention, so that flag goes with the types.
        of_cache = [flag for flag in trial.change.flags if flag.name in (*CACHE_TYPES, "--flash-attn")]
        with_new_cache = trials.plan(Change(tuple(reference.flags.then(Flags(tuple(of_cache))).argv)))
        results.append(quality(rig, old, with_new_cache))
        shown.append(f"passes gate_quality's bars, with a KL divergence of {results[-1]['kld']:.4f}")
        old = with_new_cache
    if old.key != new.key:
        results.append(parity(rig, old, _not_exact(new)))
        shown.append(f"keeps parity within {new.tolerances.logprob:g} nats")

    bars = {name: bar for name, bar in rig.config.bars_of(new.cell).items() if name in _BARS_OF_QUALITY}
    findings: list[Finding] = []
    for result in results:
        for part in (result, *result.parts):
            _, missed = rule(part, {}, bars)
            findings += missed
    if findings:
        raise RigFault(*findings)
    trial.message = f"It {', and '.join(shown)}"


def _cache_types(launch: Launch) -> list[str]:
    return [launch.server.settings.value(flag) or "f16" for flag in CACHE_TYPES]


def _not_exact(launch: Launch) -> Launch:
    """The launch with `exact = false` on its variant, since other batches, threads and devices round differently."""
    variant = variant_of(launch).model_copy(update={"exact": False})
    rig = launch.rig.model_copy(update={"variants": launch.rig.variants | {launch.variant: variant}})
    return dataclasses.replace(launch, rig=rig)
