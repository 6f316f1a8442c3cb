"""The memory and CPU time of the commands that go over many runs, with 60 runs and with ten times as many.

    python benchmarks/many_runs.py [COMMAND...]

The records are generated, with 40 tests of 12 metrics each, and need no llama.cpp.
"""

import argparse
import json
import random
import shutil
import sys

from measuring import TINY_RIG, cost_of, meets, project, scratch

RUN_COUNTS = (60, 600)
TESTS = 40
METRICS = ["prefill_rate", "decode_rate", *(f"counter[{number}]" for number in range(10))]
COMMANDS = {
    "index": ["history", "--rebuild", "--last=1"],
    "history": ["history"],
    "history-json": ["history", "--all", "--json"],
    "trend": ["history", "--plot=trend.png"],
    "plan": ["plan", "--rig=bench"],
    "prune": ["prune", "--keep=0"],
}
"""In the order in which they run. The last one removes the runs."""


def generated_test(number, rng):
    metrics = {name: {"value": round(rng.gauss(100, 1), 3), "unit": "t/s"} for name in METRICS}
    bars = [{"metric": name, "bar": "at least 1", "gating": True, "holds": True} | metrics[name] for name in METRICS]
    return {
        "id": f"rigtests/test_it.py::test_it[rig=bench-{number}]",
        "rig": "bench",
        "verdict": "pass",
        "seconds": 1.0,
        "metrics": metrics,
        "steps": [{"title": "Work", "judged": True, "metrics": metrics, "bars": bars}],
    }


def write_runs(runs, count):
    rng = random.Random(1)
    for number in range(count):
        record = {"format": 1, "verdict": "pass", "seed": number, "started": 1.7e9 + number * 86400}
        record |= {"rigs": {"bench": {}}, "tests": [generated_test(test, rng) for test in range(TESTS)]}
        (runs / f"run-{number}").mkdir(parents=True)
        (runs / f"run-{number}/run.json").write_text(json.dumps(record))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=", ".join(COMMANDS))
    chosen = parser.parse_args().commands or COMMANDS
    costs = {name: [] for name in COMMANDS if name in chosen}
    with scratch() as folder:
        project(folder, TINY_RIG, f"@pytest.mark.parametrize('n', range({TESTS}))\ndef test_it(llama_server, n): pass")
        (folder / "rigtests").mkdir()
        (folder / "test_it.py").rename(folder / "rigtests/test_it.py")
        for count in RUN_COUNTS:
            write_runs(folder / "rig-runs", count)
            for name in costs:
                cost = cost_of([sys.executable, "-m", "pytest_rig.cli", *COMMANDS[name]], folder)
                costs[name].append(cost)
                print(f"{name}, {count} runs: {cost}", flush=True)
            shutil.rmtree(folder / "rig-runs")
    met = [meets(f"{name}'s memory", many.mib / few.mib, 1.25) for name, (few, many) in costs.items()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
