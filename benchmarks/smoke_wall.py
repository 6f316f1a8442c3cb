"""The smoke run's wall time against that of a bare script that makes the same boots and requests.

    python benchmarks/smoke_wall.py [--pairs N]

Most of the noise is the server's, so the time in which no completion is under way is given as well.
"""

import argparse
import json
import statistics
import sys

from measuring import HERE, PYTEST, REPOSITORY, cost_of, meets, scratch, taping

from pytest_rig.stats.ratio import Terms, boot_order, judge_ratio
from pytest_rig.stats.sequential import log_ratios


def seconds_in_completions(path):
    """From a tape, or from the bare script's timings. Those that overlap count once."""
    seconds = counted_until = 0
    for step in sorted(json.loads(path.read_text()), key=lambda step: step["began"]):
        if step.get("url", "").endswith("/completion"):
            seconds += max(0, step["ended"] - max(step["began"], counted_until))
            counted_until = max(step["ended"], counted_until)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=24)
    args = parser.parse_args()
    with scratch() as folder:
        tape, steps = folder / "tape", folder / "steps"
        smoke = [*PYTEST, "-p", "rig", "-p", "tape", "rigtests", "-m", "smoke", "--rig=local", "--rig-seed=1"]
        sides = {"harness": [*smoke, f"--rig-out={folder}"], "bare": [sys.executable, HERE / "bare.py", tape, steps]}
        cost_of(sides["harness"], REPOSITORY, taping(tape), sample=False)
        wall, idle = {side: [] for side in sides}, {side: [] for side in sides}
        for pair in range(args.pairs):
            for side in boot_order(pair, list(sides)):
                wall[side].append(cost_of(sides[side], REPOSITORY, taping(steps), sample=False).wall)
                idle[side].append(wall[side][-1] - seconds_in_completions(steps))
            print(", ".join(f"{side} {wall[side][-1]:.2f} s" for side in sides), flush=True)
    for side in sides:
        whole, outside = statistics.median(wall[side]), statistics.median(idle[side])
        print(f"{side}: a median of {whole:.2f} s, and {outside:.2f} s outside completions")
    ratio = judge_ratio(log_ratios(wall["bare"], wall["harness"]), Terms(max_pairs=args.pairs), higher_is_better=False)
    print(ratio)
    return not meets("wall time", ratio.ratio, 1.05)


if __name__ == "__main__":
    sys.exit(main())
