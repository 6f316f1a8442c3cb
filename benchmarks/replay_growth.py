"""Time and disk of a replay, for 100 short requests and for 1,000. Neither may grow faster than the requests do.

python benchmarks/replay_growth.py [--requests N]
"""

import argparse
import json
import random
import sys

from measuring import cost_of, meets, project, scratch

from pytest_rig.checks.common.prose import sentence

RIG = """
[rigs.bench]
model = "builtin:tiny"
args = "-c 4096 -t 1"
floor = "256 MiB"
replay = {{ file = "requests.jsonl", show = {show} }}
variants = {{ baseline.bin = "builtin", candidate.bin = "builtin" }}
"""
TEST = """
from pytest_rig import replay

def test_it(rig, judge):
    judge(replay(rig))
"""


def measure(folder, count, show):
    """The cost of replaying `count` different requests, and the MiB that the run leaves on disk."""
    folder.mkdir()
    rng = random.Random(0)
    with (folder / "requests.jsonl").open("w") as file:
        for number in range(count):
            messages = [{"role": "user", "content": f"{number}. {sentence(rng)}"}]
            print(json.dumps({"messages": messages, "max_tokens": 4}), file=file)
    command = project(folder, RIG.format(show=json.dumps(show)), TEST)
    cost = cost_of([*command, "--rig-out=run"], folder)
    mib = sum(path.stat().st_size for path in (folder / "run").rglob("*") if path.is_file()) / 1024**2
    print(f"{count} requests, show = {json.dumps(show)}: {cost}; {mib:.2f} MiB on disk", flush=True)
    return cost, mib


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=100, metavar="N", help="the smaller of the two sizes")
    count = parser.parse_args().requests
    goals_met = []
    with scratch() as folder:
        for show in (False, True):
            small, small_mib = measure(folder / f"small-{show}", count, show)
            large, large_mib = measure(folder / f"large-{show}", 10 * count, show)
            goals_met.append(meets("time for ten times the requests", large.wall / small.wall, 10))
            goals_met.append(meets("disk for ten times the requests", large_mib / small_mib, 10))
    return not all(goals_met)


if __name__ == "__main__":
    sys.exit(main())
