"""Boots against distinct launches, gate by gate, in a whole run.

    python benchmarks/boots.py [RUN]

With no RUN, it first runs the whole suite on `local`.
"""

import argparse
import sys
from pathlib import Path

from measuring import PYTEST, REPOSITORY, cost_of, scratch

from pytest_rig.record.folder import read_record


def repeats(record):
    """Prints the table, and returns how many boots were one too many. A boot belongs to the first test that used it."""
    print("| rig | gate | distinct launches | boots | fresh boots besides |\n|---|---|---|---|---|")
    excess = 0
    for name, rig in record.rigs.items():
        counted = set()
        for gate in rig.gates:
            tests = record.tests_of(name, gate)
            numbers = {number for test in tests for number in test.boots} - counted
            counted |= numbers
            boots = [rig.launches[number - 1] for number in numbers]
            shared = [boot.key for boot in boots if not boot.fresh]
            distinct = {launch.key for test in tests for launch in test.launches}
            excess += len(shared) - len(set(shared))
            print(f"| {name} | {gate} | {len(distinct)} | {len(shared)} | {len(numbers) - len(shared)} |")
        print(f"| {name} | the baseline, asked about a failure | | | {rig.boots - len(counted)} |")
    return excess


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, metavar="RUN")
    args = parser.parse_args()
    with scratch() as folder:
        if not args.run:
            cost_of([*PYTEST, "-p", "rig", "rigtests", "--rig=local", f"--rig-out={folder}"], REPOSITORY, sample=False)
        record = read_record(args.run or folder)
    excess = repeats(record)
    print(f"{record.verdict} in {record.seconds:.0f} s; {excess} boots repeated a launch within a gate")
    return bool(excess)


if __name__ == "__main__":
    sys.exit(main())
