"""Error rates of the A/B verdicts and of the history flags, on simulated boots. Prints docs/statistics.md's tables.

    python benchmarks/ab_simulation.py [--runs N] [--seed N] [TABLE...]

The boots are made up; their order and every verdict come from the functions that gate_perf and `history` call.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from pytest_rig.judge.ratio import DEFAULT_MAX_PAIRS, Ratio, Samples, Speed, boot_order, compare
from pytest_rig.judge.trend import shifts


@dataclass(frozen=True)
class Machine:
    noise: float
    """The standard deviation of one boot's log speed, drawn anew for each metric."""
    drift: bool = False
    """Each boot is 0.5% slower than the one before, on top of a random walk of 1% a boot."""
    outliers: bool = False
    """One boot in 20 loses 20 to 50% in every metric."""
    metrics: int = 1

    def __str__(self) -> str:
        parts = [f"{self.noise:.0%}", self.drift and "drift", self.outliers and "outliers"]
        return ", ".join(filter(None, [*parts, self.metrics > 1 and f"{self.metrics} metrics"]))

    def boots(self, rng: np.random.Generator, runs: int, boots: int) -> np.ndarray:
        """Speeds by run, metric and boot."""
        logs = rng.normal(0, self.noise, (runs, self.metrics, boots))
        if self.drift:
            logs += rng.normal(-0.005, 0.01, (runs, 1, boots)).cumsum(axis=2)
        if self.outliers:
            logs += (rng.random((runs, 1, boots)) < 0.05) * np.log(rng.uniform(0.5, 0.8, (runs, 1, boots)))
        return 100 * np.exp(logs)


@dataclass(frozen=True)
class Outcome:
    first: Ratio
    """The first metric, which alone carries the planted change, where the loop stopped."""
    false_alarm: bool
    """At some look, an unchanged metric was called slower or faster."""
    covered: bool
    """Every interval of every look held the true ratio."""


def simulate(machine: Machine, ratio: float, runs: int, seed: int, budget: int = DEFAULT_MAX_PAIRS) -> list[Outcome]:
    """Run gate_perf's loop `runs` times. The time is up after `budget` pairs."""
    order = np.array([side for pair in range(budget) for side in boot_order(pair, "AB")])
    speeds = machine.boots(np.random.default_rng(seed), runs, len(order))
    truth = [ratio] + [1.0] * (machine.metrics - 1)
    baselines, candidates = speeds[..., order == "A"], speeds[..., order == "B"] * np.array(truth)[:, None]
    return [_loop(old.tolist(), new.tolist(), truth) for old, new in zip(baselines, candidates, strict=True)]


def _loop(baseline: list[list[float]], candidate: list[list[float]], truth: list[float]) -> Outcome:
    budget, false_alarm, covered = len(baseline[0]), False, True
    for pairs in range(1, budget + 1):
        metrics = {str(m): Samples(baseline[m][:pairs], candidate[m][:pairs]) for m in range(len(truth))}
        result = compare(metrics, last=pairs == budget)
        for true, found in zip(truth, result.ratios.values(), strict=True):
            false_alarm |= true == 1 and found.verdict in (Speed.SLOWER, Speed.FASTER)
            covered &= found.low is None or found.low <= true <= found.high
        if result.stop:
            break
    return Outcome(result.ratios["0"], false_alarm, covered)


def share(outcomes: list[Outcome], verdict: Speed, within: int = DEFAULT_MAX_PAIRS) -> float:
    return fmean(each.first.verdict is verdict and each.first.pairs <= within for each in outcomes)


def histories(machine: Machine, shape: np.ndarray, runs: int, seed: int) -> list[list[float]]:
    """Histories whose true level follows `shape`."""
    return (machine.boots(np.random.default_rng(seed), runs, len(shape))[:, 0] * shape).tolist()


def false_alarms(runs: int, seed: int) -> Iterator[Iterable[object]]:
    yield "noise", "false `slower` or `faster`", "coverage", "`equivalent`"
    for noise in (0.03, 0.12):
        for flags in ((False, False, 1), (True, False, 1), (True, True, 1), (False, False, 5), (True, True, 5)):
            outcomes = simulate(machine := Machine(noise, *flags), 1.0, 5 * runs, seed)
            alarms, coverage = fmean(o.false_alarm for o in outcomes), fmean(o.covered for o in outcomes)
            yield machine, f"{alarms:.2%}", f"{coverage:.2%}", f"{share(outcomes, Speed.EQUIVALENT):.0%}"


def power(runs: int, seed: int) -> Iterator[Iterable[object]]:
    looks = (4, 6, 8, 12, 16)
    yield "noise", "loss", *(f"{pairs} pairs" for pairs in looks), "`equivalent`", "coverage"
    machines = [Machine(0.03), Machine(0.03, metrics=5), Machine(0.03, True), Machine(0.03, True, True)]
    for machine in [*machines, Machine(0.12), Machine(0.12, True, True, 5)]:
        for loss in (0.33, 0.10, 0.05):
            outcomes = simulate(machine, 1 - loss, runs * (5 if machine == Machine(0.03) else 1), seed)
            found = (f"{share(outcomes, Speed.SLOWER, pairs):.1%}" for pairs in looks)
            passed, coverage = share(outcomes, Speed.EQUIVALENT), fmean(o.covered for o in outcomes)
            yield machine, f"{loss:.0%}", *found, f"{passed:.2%}", f"{coverage:.1%}"


def small_losses(runs: int, seed: int) -> Iterator[Iterable[object]]:
    yield "noise", "loss", "`equivalent`", "`slower`", "`inconclusive`", "median pairs"
    for machine in (Machine(0.01), Machine(0.03)):
        for loss in (0, 0.02, 0.03, 0.04, 0.05):
            outcomes = simulate(machine, 1 - loss, runs, seed)
            shares = (f"{share(outcomes, v):.1%}" for v in (Speed.EQUIVALENT, Speed.SLOWER, Speed.INCONCLUSIVE))
            yield machine, f"{loss:.0%}", *shares, f"{median(o.first.pairs for o in outcomes):.0f}"


def budgets(runs: int, seed: int) -> Iterator[Iterable[object]]:
    yield "time is up after", "false alarms, 12% noise", "10% loss found, 3% noise", "5% loss found, 3% noise"
    for budget in (2, 4, 8, 12):
        alarms = fmean(o.false_alarm for o in simulate(Machine(0.12), 1.0, 5 * runs, seed, budget))
        found = (share(simulate(Machine(0.03), ratio, runs, seed, budget), Speed.SLOWER) for ratio in (0.9, 0.95))
        yield f"{budget} pairs", f"{alarms:.2%}", *(f"{each:.0%}" for each in found)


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
    tables = {table.__name__: table for table in (false_alarms, power, small_losses, budgets, trends)}
    parser = argparse.ArgumentParser(description="Error rates of the A/B verdicts and of the history flags.")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}; default: all")
    parser.add_argument("--runs", type=int, default=2000, help="runs a row; rare events get five times as many")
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
