"""The smoke run's wall time against that of a bare script that makes the same boots and requests.

python benchmarks/smoke_wall.py [--pairs N]
"""

import argparse
import statistics
import sys

from measuring import HERE, PYTEST, REPOSITORY, cost_of, meets, scratch, taping

from pytest_rig.judge.ratio import boot_order


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=6)
    args = parser.parse_args()
    with scratch() as folder:
        smoke = [*PYTEST, "-p", "rig", "rigtests", "-m", "smoke", "--rig=local", "--rig-seed=1", f"--rig-out={folder}"]
        sides = {"harness": smoke, "bare": [sys.executable, HERE / "bare.py", folder / "tape"]}
        cost_of([*smoke, "-p", "tape"], REPOSITORY, taping(folder / "tape"), sample=False)
        ratios = []
        for pair in range(args.pairs):
            wall = {side: cost_of(sides[side], REPOSITORY, sample=False).wall for side in boot_order(pair, list(sides))}
            ratios.append(wall["harness"] / wall["bare"])
            print(f"harness {wall['harness']:.2f} s, bare {wall['bare']:.2f} s: {ratios[-1]:.3f}", flush=True)
    return not meets("wall time, median of the pairs", statistics.median(ratios), 1.05)


if __name__ == "__main__":
    sys.exit(main())
