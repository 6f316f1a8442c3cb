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
    """That of a request. One in 20 also takes half as long again."""
    drift: bool = False
    """Each boot is 0.5% slower than the one before, on top of a random walk of 1% a boot."""
    outliers: bool = False
    """One boot in 20 loses 20 to 50% in every metric."""
    luck: float = 0
    """What one boot in four gains in every metric."""
    budget: float = 1800

    def __str__(self) -> str:
        parts = [f"bias {self.bias:.1%}", f"jitter {self.jitter:.0%}", self.drift and "drift"]
        return ", ".join(filter(None, [*parts, self.outliers and "outliers", self.luck and "lucky boots"]))


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seconds: float


def run_once(rig: SimulatedRig, truths: list[float], rng: np.random.Generator) -> Outcome:
    """`truths` has the true ratio of each metric."""
    race = Race({str(n): Track(n) for n in range(len(truths))}, Terms(family=len(truths)), rig.budget)
    level = clock = 0.0
    while not race.is_over:
        common = 0.0
        for sign in boot_order(race.pairs, (-1, 1)):
            level += rng.normal(-0.005, 0.01) * rig.drift
            common += sign * (level + (math.log(rng.uniform(0.5, 0.8)) if rng.random() < 0.05 * rig.outliers else 0))
            common += rig.luck and sign * rig.luck * (rng.random() < 0.25)
        logs, spent = {}, {}
        for n in race.requests:
            noise = rng.normal(0, rig.jitter, (2, 500)) - 0.4 * (rng.random((2, 500)) < 0.05)
            bias = rng.normal(0, rig.bias * math.sqrt(2))
            drawn, count = (math.log(truths[n]) + common + bias + noise[1] - noise[0]).tolist(), 1
            while not race.has_enough(
                n, count, 0 if race.pairs else typical(drawn[:count])[1], 2 * count * rig.request, 2 * rig.boot
            ):
                count += 1
            logs[str(n)], spent[n] = drawn[:count], 2 * count * rig.request
        clock += (seconds := 2 * rig.boot + sum(spent.values()))
        race.add(logs, spent, seconds)
    found = {track.ratio.verdict for track in race.tracks.values()}
    return Outcome(next((each for each in (Speed.SLOWER, Speed.INCONCLUSIVE) if each in found), "pass"), clock)


def simulate(rig: SimulatedRig, truths: list[float], runs: int, seed: int) -> list[Outcome]:
    rng = np.random.default_rng(seed)
    return [run_once(rig, truths, rng) for _ in range(runs)]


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
    tables = {table.__name__: table for table in (verdicts, trends)}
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
