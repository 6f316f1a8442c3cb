"""What the installed plugin costs `pytest --co` in a project that does not use it.

python benchmarks/collect_cost.py [--pairs N]
"""

import argparse
import statistics
import sys
from importlib.metadata import entry_points

from measuring import cost_of, meets, scratch

from pytest_rig.stats.ratio import boot_order


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=60)
    args = parser.parse_args()
    # With no other plugin and a single test, so that nothing hides our share.
    others = [f"-pno:{plugin.name}" for plugin in entry_points(group="pytest11") if plugin.name != "rig"]
    collect = [sys.executable, "-m", "pytest", "--co", "-q", *others]
    sides = {"with": collect, "without": [*collect, "-pno:rig"]}
    with scratch() as folder:
        (folder / "test_it.py").write_text("def test_it():\n    assert 1 + 1 == 2\n")
        pairs = [
            {side: cost_of(sides[side], folder, sample=False).wall for side in boot_order(pair, list(sides))}
            for pair in range(args.pairs + 1)
        ][1:]
    for side in sides:
        print(f"{side} the plugin: {statistics.median(pair[side] for pair in pairs) * 1000:.0f} ms")
    return not meets("wall time, median of the pairs", statistics.median(p["with"] / p["without"] for p in pairs), 1.03)


if __name__ == "__main__":
    sys.exit(main())
