"""Error rates of the speed verdicts and of the history's flags, on simulated boots.

    python benchmarks/ab_simulation.py [--runs N] [--seed N] [TABLE...]

The requests are made up. Their number, the order of the boots and every verdict come from gate_perf's own code.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from pytest_rig.checks.speed.shared import shared_terms
from pytest_rig.config.checks import Workload
from pytest_rig.stats.occasional import Certainty
from pytest_rig.stats.ratio import Speed, Terms, boot_order
from pytest_rig.stats.sequential import Race, Track, typical
from pytest_rig.stats.trend import shifts


@dataclass(frozen=True)
class SimulatedRig:
    boot: float
    """Seconds."""
    request: float
    """Seconds."""
    bias: float
    """The standard deviation of a boot's own log speed, drawn anew for each metric."""
    jitter: float
    """That of a request."""
    drift: bool = False
    """Each boot is 0.5% slower than the one before, on top of a random walk of 1% a boot."""
    outliers: bool = False
    """One boot in 20 loses 20 to 50% in every metric."""
    luck: float = 0
    """What one boot in four gains in every metric."""
    budget: float = 1800
    bursts: bool = False
    """In one boot of three the host is busy: a fifth of the requests take twice as long."""
    hiccups: float = 0.05
    """The share of requests that take half as long again."""
    pairs: int = 0
    """Those that a release has time for, if they are not to follow from `boot`."""
    is_cpu: bool = False
    """A release allows for lucky boots only where a CPU computes."""
    host: float = 0
    """The standard deviation of the host's log speed from boot to boot, in every metric."""
    side_by_side: bool = False
    """A release times both boots of each pair after the second at once, and so on an equally fast host."""

    def __str__(self) -> str:
        parts = [f"bias {self.bias:.1%}", f"jitter {self.jitter:.0%}", self.drift and "drift"]
        parts += [self.outliers and "outliers", self.luck and "lucky boots", self.bursts and "bursts"]
        parts += [self.host and f"host {self.host:.0%}", self.side_by_side and "side by side"]
        return ", ".join(filter(None, [*parts, self.is_cpu and "CPU", self.pairs and f"time for {self.pairs} pairs"]))


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seconds: float
    boots: int


@dataclass(frozen=True)
class Fault:
    """The shares of the candidate's requests, and of its boots, that run at half speed."""

    requests: float = 0
    boots: float = 0


NO_FAULT = Fault()
HALF_SPEED = math.log(0.5)


def draw_boots(
    rig: SimulatedRig, fault: Fault, pair: int, level: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """The log speed that the baseline's boot and the candidate's have in every metric, and the drift after them."""
    speeds = np.zeros(2)
    for side in boot_order(pair, (0, 1)):
        level += rng.normal(-0.005, 0.01) * rig.drift
        speeds[side] = level + (math.log(rng.uniform(0.5, 0.8)) if rng.random() < 0.05 * rig.outliers else 0)
        speeds[side] += rig.luck and rig.luck * (rng.random() < 0.25)
    speeds[1] += fault.boots and HALF_SPEED * (rng.random() < fault.boots)
    return speeds, level


def draw_halved(rig: SimulatedRig, fault: Fault, rng: np.random.Generator) -> np.ndarray:
    """The share of each side's requests that run at half speed in one pair."""
    busy = rng.random(2) < 1 / 3 if rig.bursts else np.zeros(2)
    return (0.2 * busy + [0, fault.requests])[:, None]


def draw_requests(rig: SimulatedRig, halved: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The noise of each side's requests."""
    noise = rng.normal(0, rig.jitter, (2, count)) - 0.4 * (rng.random((2, count)) < rig.hiccups)
    return noise + HALF_SPEED * (rng.random((2, count)) < halved) if halved.any() else noise


def verdict_of(race: Race) -> str:
    found = {track.ratio.verdict for track in race.tracks.values()}
    certainties = {slowdown.certainty for slowdown in race.occasional[""]}
    if Speed.SLOWER in found or Certainty.SHOWN in certainties:
        return Speed.SLOWER
    return Speed.INCONCLUSIVE if Speed.INCONCLUSIVE in found or Certainty.LIKELY in certainties else "pass"


def run_release(rig: SimulatedRig, truths: list[float], rng: np.random.Generator, fault: Fault = NO_FAULT) -> Outcome:
    """As `run_once`, by a release's rules. Boots of a second get two minutes, and slow boots three pairs."""
    is_slow = rig.boot > 10
    terms = shared_terms(Workload(), len(truths), on_cpu=rig.is_cpu or bool(rig.luck))
    race = Race({str(n): Track(n) for n in range(len(truths))}, terms, math.inf, repeats=1, ends_at_a_loss=False)
    seconds_a_pair = 2 * (rig.boot + (65 if is_slow else 1.5))
    most_pairs = rig.pairs or (3 if is_slow else 120 // seconds_a_pair)
    level = 0.0
    while not race.is_over:
        speeds, level = draw_boots(rig, fault, race.pairs, level, rng)
        if rig.host:
            speeds += rng.normal(0, rig.host, 1 if rig.side_by_side and race.pairs >= 2 else 2)
        halved = draw_halved(rig, fault, rng)
        logs, levels = {}, {}
        for n in race.requests:
            count = max(3, math.ceil(10 * race.share_of_rounds(str(n))))
            rounds = draw_requests(rig, halved, count, rng) + (speeds + rng.normal(0, rig.bias, 2))[:, None]
            logs[str(n)] = (math.log(truths[n]) + rounds[1] - rounds[0]).tolist()
            levels[str(n)], _ = typical(rounds[0].tolist())
        race.add(logs, {}, seconds_a_pair, levels)
        if not race.is_over and race.pairs >= most_pairs:
            race.finish()
    return Outcome(verdict_of(race), race.pairs * seconds_a_pair, 2 * race.pairs)


def run_once(rig: SimulatedRig, truths: list[float], rng: np.random.Generator, fault: Fault = NO_FAULT) -> Outcome:
    """`truths` has the true ratio of each metric."""
    race = Race({str(n): Track(n) for n in range(len(truths))}, Terms(family=len(truths)), rig.budget)
    level = clock = 0.0
    while not race.is_over:
        speeds, level = draw_boots(rig, fault, race.pairs, level, rng)
        common = speeds[1] - speeds[0]
        halved = draw_halved(rig, fault, rng)
        logs, spent = {}, {}
        for n in race.requests:
            noise = draw_requests(rig, halved, 500, rng)
            bias = rng.normal(0, rig.bias * math.sqrt(2))
            drawn, count = (math.log(truths[n]) + common + bias + noise[1] - noise[0]).tolist(), 1
            while not race.has_enough(
                n, count, 0 if race.pairs else typical(drawn[:count])[1], 2 * count * rig.request, 2 * rig.boot
            ):
                count += 1
            logs[str(n)], spent[n] = drawn[:count], 2 * count * rig.request
        clock += (seconds := 2 * rig.boot + sum(spent.values()))
        race.add(logs, spent, seconds)
    return Outcome(verdict_of(race), clock, 2 * race.pairs)


def simulate(
    rig: SimulatedRig, truths: list[float], runs: int, seed: int, run=run_once, fault: Fault = NO_FAULT
) -> list[Outcome]:
    rng = np.random.default_rng(seed)
    return [run(rig, truths, rng, fault) for _ in range(runs)]


def share(outcomes: list[Outcome], verdict: str) -> float:
    return fmean(each.verdict == verdict for each in outcomes)


RIGS = [
    SimulatedRig(1, 0.05, 0.005, 0.03),
    SimulatedRig(1, 0.05, 0.005, 0.03, outliers=True),
    SimulatedRig(1, 0.05, 0.02, 0.10, drift=True, outliers=True),
    SimulatedRig(1, 0.5, 0.005, 0.05, luck=0.12),
    SimulatedRig(180, 2, 0.005, 0.03, budget=3600),
    SimulatedRig(180, 2, 0.01, 0.03, drift=True, outliers=True, budget=3600),
]


def verdicts(runs: int, seed: int) -> Iterator[Iterable[object]]:
    """A false pass is likeliest with one metric, and a false `slower` with several."""
    yield "Boot", "Noise", "A/A passes", "in", "false `slower`", "5% loss passes", "10% loss found", "in"
    for rig in RIGS:
        same, edge = simulate(rig, [1.0] * 3, runs, seed), simulate(rig, [0.95], runs, seed)
        loss = simulate(rig, [0.9, 1.0, 1.0], runs // 10, seed)
        times = [f"{median(each.seconds for each in outcomes):.0f} s" for outcomes in (same, loss)]
        wrong = f"{share(same, Speed.SLOWER):.2%}", f"{share(edge, 'pass'):.2%}"
        yield (
            f"{rig.boot:g} s",
            rig,
            f"{share(same, 'pass'):.0%}",
            times[0],
            *wrong,
            f"{share(loss, Speed.SLOWER):.0%}",
            times[1],
        )


RELEASE_RIGS = [
    *RIGS,
    SimulatedRig(60, 2, 0.005, 0.01, hiccups=0, is_cpu=True),
    SimulatedRig(60, 2, 0.005, 0.01, hiccups=0, luck=0.12),
    SimulatedRig(60, 2, 0.01, 0.03, pairs=2),
    SimulatedRig(2.5, 0.05, 0.007, 0.025, pairs=4),
    SimulatedRig(1, 0.05, 0.05, 0.10, is_cpu=True),
    SimulatedRig(1, 0.05, 0.09, 0.15, is_cpu=True),
    SimulatedRig(1, 0.05, 0.02, 0.05, bursts=True, is_cpu=True),
    SimulatedRig(1, 0.05, 0.02, 0.04, host=0.07),
    SimulatedRig(1, 0.05, 0.02, 0.04, host=0.07, side_by_side=True),
]


def release(runs: int, seed: int) -> Iterator[Iterable[object]]:
    """A release has six ratios. A loss is in one alone, and a false pass is likeliest if only that one is judged."""
    yield "Boot", "Noise", "A/A passes", "boots", "refused", "15% loss passes", "10% loss found", "passes", "20% found"
    for rig in RELEASE_RIGS:
        same = simulate(rig, [1.0] * 6, runs, seed, run_release)
        edge = simulate(rig, [0.85], runs, seed, run_release)
        tenth, fifth = (simulate(rig, [ratio] + [1.0] * 5, runs // 10, seed, run_release) for ratio in (0.9, 0.8))
        yield (
            f"{rig.boot:g} s",
            rig,
            f"{share(same, 'pass'):.0%}",
            f"{median(each.boots for each in same):.0f}",
            f"{share(same, Speed.SLOWER):.2%}",
            f"{share(edge, 'pass'):.2%}",
            f"{share(tenth, Speed.SLOWER):.0%}",
            f"{share(tenth, 'pass'):.0%}",
            f"{share(fifth, Speed.SLOWER):.0%}",
        )


def occasional(runs: int, seed: int) -> Iterator[Iterable[object]]:
    """How often a candidate is refused (and passed) if some of its requests or boots run at half speed."""
    faults = {"1 request in 10": Fault(requests=0.1), "1 in 5": Fault(requests=0.2), "1 boot in 5": Fault(boots=0.2)}
    yield "Rules", "Boot", "Noise", *faults
    cases = [("gate_perf", run_once, rig) for rig in (RIGS[0], RIGS[2])]
    cases += [("release", run_release, rig) for rig in (RIGS[0], RIGS[2], RIGS[4], RELEASE_RIGS[len(RIGS)])]
    for rules, run, rig in cases:
        row = [rules, f"{rig.boot:g} s", rig]
        for fault in faults.values():
            outcomes = simulate(rig, [1.0] * 6, runs // 10, seed, run, fault)
            row.append(f"{share(outcomes, Speed.SLOWER):.0%} ({share(outcomes, 'pass'):.0%})")
        yield row


@dataclass(frozen=True)
class Machine:
    """That runs once a night."""

    noise: float
    outliers: bool = False

    def __str__(self) -> str:
        return f"{self.noise:.0%}{', outliers' * self.outliers}"

    def boots(self, rng: np.random.Generator, runs: int, boots: int) -> np.ndarray:
        logs = rng.normal(0, self.noise, (runs, boots))
        if self.outliers:
            logs += (rng.random((runs, boots)) < 0.05) * np.log(rng.uniform(0.5, 0.8, (runs, boots)))
        return 100 * np.exp(logs)


def histories(machine: Machine, shape: np.ndarray, runs: int, seed: int) -> list[list[float]]:
    """Histories whose true level follows `shape`."""
    return (machine.boots(np.random.default_rng(seed), runs, len(shape)) * shape).tolist()


def trends(runs: int, seed: int) -> Iterator[Iterable[object]]:
    yield "noise", "runs", "false flags", "33% step", "10% step", "15% drift"
    for machine in (Machine(0.03), Machine(0.03, outliers=True), Machine(0.12), Machine(0.12, outliers=True)):
        for length in (12, 30, 100):
            late = np.arange(length) >= length // 2
            flat = histories(machine, np.ones(length), runs // 2, seed)
            row = [machine, length, f"{fmean(bool(shifts(each)) for each in flat):.1%}"]
            for kind, shape in (
                ("step", 1 - 0.33 * late),
                ("step", 1 - 0.1 * late),
                ("drift", np.linspace(1, 0.85, length)),
            ):
                found = [[s.kind for s in shifts(each)] for each in histories(machine, shape, runs // 10, seed)]
                row.append(f"{fmean(map(bool, found)):.0%} ({fmean(kinds == [kind] for kinds in found):.0%})")
            yield row


def main() -> None:
    tables = {table.__name__: table for table in (verdicts, release, occasional, trends)}
    parser = argparse.ArgumentParser(description="Error rates of the A/B verdicts and of the history flags.")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}; default: all")
    parser.add_argument("--runs", type=int, default=2000, help="a row")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in tables]:
        parser.error(f"no table is called {unknown[0]}")
    if options.runs < 10:
        parser.error("--runs must be at least 10")
    for name in options.tables or tables:
        print(f"\n{name}\n")
        for number, row in enumerate(tables[name](options.runs, options.seed)):
            cells = list(map(str, row))
            print(f"| {' | '.join(cells)} |", flush=True)
            if number == 0:
                print("|---" * len(cells) + "|")


if __name__ == "__main__":
    main()
