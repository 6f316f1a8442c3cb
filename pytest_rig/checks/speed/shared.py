"""A/B on speed from few boots, which other checks may share: A, B, B, A, and further pairs only to settle a ratio.

With no margin given, a loss that is shown and is estimated at over 5% fails. A ratio passes once a loss of 15% is ruled
out; if its estimate is worse than 5%, further pairs narrow it while there is time. Anything else is undecided.
stats/ratio.py says what bounds from so few boots assume.

Further pairs are timed side by side where they fit, and with fewer rounds where boots differ more than requests do.
The workload is a `Climb`, unless the user has said what to time.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_rig.checks.speed.fitted import (
    SHORT_REPLY,
    Climb,
    Clock,
    Plan,
    Wanted,
    room_and_streams,
    share_of_a_boot,
    time_listed,
)
from pytest_rig.checks.speed.one_core import wants_one_core
from pytest_rig.checks.speed.pairs import describe, while_timed
from pytest_rig.checks.speed.samples import Side, SpeedCase, cases_of, within_context
from pytest_rig.checks.speed.summary import SpeedResult, conclude, sample_rows, track_name, tracks_of
from pytest_rig.checks.speed.workload import LEAD_IN, Prompts, Stopwatch
from pytest_rig.config.checks import Workload
from pytest_rig.judge.bars import kind_of
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.runtime.server import Server
from pytest_rig.runtime.visits import ExtraBoot, RepeatedComparison, Visit
from pytest_rig.stats.ratio import Terms, boot_order
from pytest_rig.stats.sequential import Race, log_ratios, typical

_TO_RULE_OUT = 0.15
_TOLERATED = 0.05
_LUCK_ON_A_CPU = 0.12
"""What attention gains where llama.cpp's scratch buffer happens to start a cache line, as in one boot of four."""
_WEIGHT = 65
_KEYS_THAT_LIST_CASES = {"prefill", "generated", "depths", "concurrency", "repeats"}
_METRICS_OF_CASES = {"speed_ratio", "prefill_rate", "decode_rate", "ttft", "client_prefill_rate", "client_decode_rate"}


def shared_terms(work: Workload, family: int, *, on_cpu: bool) -> Terms:
    """The rules. With no margin given, a pass must rule out a loss of 15%, and one that is shown fails beyond 5%."""
    terms = Terms(work.margin, work.pairs, family, pursues_gains=False, luck=_LUCK_ON_A_CPU if on_cpu else 0.0)
    if "margin" in work.model_fields_set:
        return terms
    return dataclasses.replace(terms, margin=_TO_RULE_OUT, tolerated=_TOLERATED)


@dataclass
class TimedBoot:
    """What one boot gave."""

    side: Side
    """It has this boot's sample alone."""
    plan: Plan
    seconds: float
    """Of the boot and of its requests."""
    is_side_by_side: bool = False


class SharedSpeed:
    """The comparison of one candidate with the reference."""

    def __init__(self, launches: Sequence[Launch], sides: Sequence[Side], work: Workload) -> None:
        """The reference comes first. `sides` are empty, and stay so."""
        self._launches = launches
        self._sides = sides
        self._work = work
        self._one_core = wants_one_core(work, launches)

    def comparison(self) -> RepeatedComparison[TimedBoot]:
        key = fingerprint(["speed", self._work.model_dump(), sorted(self._work.model_fields_set)])
        return RepeatedComparison(
            collect=lambda visit: self._collect([visit])[0],
            compare=self._compare,
            reference_boots=2,
            candidate_boots=2,
            more=self._more,
            collect_together=self._collect if self._work.together else None,
            weight=_WEIGHT,
            key=key,
        )

    def _collect(self, visits: Sequence[Visit[TimedBoot]]) -> list[TimedBoot]:
        """Times one boot, or the two of a pair. Those take turns at each request, so that the host's drift cancels."""
        start = time.monotonic()
        visit = visits[0]
        pair = len(visit.reference if visit.is_reference else visit.candidate)
        # With speculation the speed depends on the text. Other prompts in each pair make that noise instead of bias.
        prompts = Prompts(visit.random.random() + pair)
        first = visit.reference[0].plan if visit.reference else None
        wanted = self._open_cases(visit.reference[:pair], visit.candidate[:pair], first) if first else None
        if wanted is None and self._has_listed_cases:
            wanted = dict.fromkeys(self._listed_cases(visit.server), 1.0)

        watches = [self._stopwatch(each.server, wanted, prompts) for each in visits]
        clocks = [Clock(watch.server, watch, start, first, boots=len(visits)) for watch in watches]
        workloads = [self._workload(*each, prompts, wanted) for each in zip(watches, clocks, strict=True)]
        with while_timed(watches, one_core=self._one_core):
            _take_turns(workloads)

        plan = clocks[0].plan
        seconds = (time.monotonic() - start) / len(visits)
        if first is None:
            plan.seconds = seconds
        boots = []
        for visit, watch in zip(visits, watches, strict=True):
            side = self._side_of(visit, watch, plan, pair)
            boots.append(TimedBoot(side, plan, visit.server.deployment.seconds + seconds, len(visits) > 1))
        return boots

    def _stopwatch(self, server: Server, wanted: Wanted | None, prompts: Prompts) -> Stopwatch:
        if wanted is not None and self._has_listed_cases:
            return Stopwatch(server, self._work, list(wanted), prompts, is_lenient=True)
        return Stopwatch(server, Workload(generated=SHORT_REPLY), [], prompts, is_lenient=True)

    def _workload(self, watch: Stopwatch, clock: Clock, prompts: Prompts, wanted: Wanted | None) -> Iterator[None]:
        if wanted is not None and self._has_listed_cases:
            clock.plan.cases = clock.plan.cases or list(wanted)
            return time_listed(watch, clock, self._work, wanted)
        return Climb(watch, clock, prompts, self._work, self._launches[1]).run(wanted)

    def _side_of(self, visit: Visit[TimedBoot], watch: Stopwatch, plan: Plan, pair: int) -> Side:
        """The boot's side, with its sample alone. The sample is also written to the test's progress."""
        sample = watch.sample
        side = dataclasses.replace(self._sides[0 if visit.is_reference else 1], samples=[sample])
        describe(side, watch)
        values = {str(case): sample[case] for case in plan.cases if case in sample.rounds}
        test = visit.server.test
        test.progress("sample", pair=pair + 1, variant=side.name, values=values, flags=sorted(sample.flags))
        return side

    @property
    def _has_listed_cases(self) -> bool:
        """Whether the user has said what to time: in the workload, or by a bar such as `prefill_rate[2048]`."""
        if _KEYS_THAT_LIST_CASES & self._work.model_fields_set:
            return True
        candidate = self._launches[1]
        bars = candidate.rig.bars_of(candidate.cell)
        return any(kind_of(name) in _METRICS_OF_CASES and name != kind_of(name) for name in bars)

    def _listed_cases(self, server: Server) -> list[SpeedCase]:
        """The workload's cases. Where it leaves that open, also a decode at depth and one on all slots."""
        room, streams = room_and_streams(server, self._launches[1])
        work = within_context(self._work, room)
        cases = cases_of(work)
        if "decode" not in work.metrics:
            return cases
        request = LEAD_IN + work.generated
        if "depths" not in work.model_fields_set and room - request > 1:
            cases.append(SpeedCase("decode", work.generated, depth=min(max(work.prefill), room - request - 1)))
        streams = min(streams, (server.context - 1) // request)
        if "concurrency" not in work.model_fields_set and streams > 1:
            cases.append(SpeedCase("decode", work.generated, streams=streams, is_fitted=True))
        return cases

    def _open_cases(self, reference: Sequence[TimedBoot], candidate: Sequence[TimedBoot], plan: Plan) -> Wanted:
        """The cases that the pair after these boots must time."""
        if min(len(reference), len(candidate)) < 2:
            return dict.fromkeys(plan.cases, 1.0)
        race = self._race(reference, candidate)
        names = {case: track_name(self._sides[1], case) for case in plan.cases}
        return {case: race.share_of_rounds(name) for case, name in names.items() if name in race.open}

    def _race(self, reference: Sequence[TimedBoot], candidate: Sequence[TimedBoot]) -> Race:
        """The race as it stands after these boots' pairs."""
        cases = reference[0].plan.cases
        launch = self._launches[1]
        family = len(cases) * len(launch.rig.perf.gated_cells)
        terms = shared_terms(self._work, family, on_cpu=any(not process.config.gpu for process in launch.owned))
        # A loss may be accepted afterwards, and the other ratios must then be known.
        race = Race(tracks_of(self._sides[1:], cases), terms, self._work.budget, repeats=1, ends_at_a_loss=False)
        first = reference[0].side.samples[0].rounds
        for old_boot, new_boot in zip(reference, candidate, strict=False):
            old, new = old_boot.side.samples[0].rounds, new_boot.side.samples[0].rounds
            logs = {}
            levels = {}
            for case in cases:
                if case in first and case in old and case in new:
                    name = track_name(self._sides[1], case)
                    logs[name] = _log_ratios_in_common(old[case], new[case])
                    levels[name], _ = typical(_log_ratios_in_common(first[case], old[case]))
            race.add(logs, {}, old_boot.seconds + new_boot.seconds, levels)
        return race

    def _more(self, reference: Sequence[TimedBoot], candidate: Sequence[TimedBoot]) -> Sequence[ExtraBoot]:
        if len(reference) != len(candidate):
            return [ExtraBoot(is_reference=len(reference) < len(candidate))]
        race = self._race(reference, candidate)
        # What two pairs in a row could not time, as for lack of room, another will not.
        can_be_timed = any(track.pairs and track.pairs[-1] >= race.pairs - 1 for track in race.open.values())
        if race.is_over or not can_be_timed:
            return []
        share = 1.0
        if not self._has_listed_cases:
            share = share_of_a_boot(self._open_cases(reference, candidate, reference[0].plan))
        return [ExtraBoot(is_reference, share=share) for is_reference in boot_order(race.pairs, (True, False))]

    def _compare(self, reference: Sequence[TimedBoot], candidate: Sequence[TimedBoot]) -> SpeedResult:
        race = self._race(reference, candidate)
        limit = "perf.pairs" if race.pairs >= self._work.pairs else "perf.budget"
        if not race.is_over:
            limit = "--rig-deadline"
            race.finish()
        sides = []
        for boots in (reference, candidate):
            samples = [boot.side.samples[0] for boot in boots[: race.pairs]]
            sides.append(dataclasses.replace(boots[0].side, samples=samples))

        cases = reference[0].plan.cases
        result = SpeedResult(f"Speed of {sides[1].name} against {sides[0].name}")
        result.tables["samples"] = sample_rows(sides, cases)
        ratios = {name: track.ratio for name, track in race.tracks.items()}
        conclude(result, sides, cases, ratios, race.terms.margin, limit, race.occasional)
        result.measure("pairs_side_by_side", sum(boot.is_side_by_side for boot in reference[: race.pairs]))
        if self._one_core:
            result.notes.append("on a Linux host, both sides were pinned to the same core while timed (perf.one_core)")
        return result


def _take_turns(workloads: Sequence[Iterator[None]]) -> None:
    """Runs the workloads to their ends, a step of each at a time, in the order A, B, B, A."""
    unfinished = list(workloads)
    while unfinished:
        for workload in list(unfinished):
            try:
                next(workload)
            except StopIteration:
                unfinished.remove(workload)
        unfinished.reverse()


def _log_ratios_in_common(old: Sequence[float], new: Sequence[float]) -> list[float]:
    """`log_ratios` of the rounds that both boots got to. A boot that is far too slow is cut short."""
    rounds = min(len(old), len(new))
    return log_ratios(old[:rounds], new[:rounds])
