"""The decode rate that the server reports under the harness, against that under a bare script.

    python benchmarks/decode_rate.py --rig=1xgpu [--config FILE] [--cell CELL] [--pairs N]

A boot is one sample. A second series of bare boots gives the A/A interval. The bare script has no floor and no lock.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from measuring import HERE, PYTEST, REPOSITORY, cost_of, scratch, taping

from pytest_rig.config.load import load_config
from pytest_rig.stats.ratio import Terms, boot_order, judge_ratio
from pytest_rig.stats.sequential import log_ratios

TOKENS = 256
TEST = f"""
import json, pathlib, pytest

@pytest.mark.launch(cell=CELL)
def test_it(llama_server):
    prompt = llama_server.tokenize("The harbour lights came on one by one.")
    replies = [llama_server.complete(prompt, {TOKENS}, ignore_eos=True, cache_prompt=False) for _ in range(6)]
    pathlib.Path("timings").write_text(json.dumps([reply.timings for reply in replies]))
"""


def rate(argv, folder):
    """The median of a boot's answers, less the first."""
    cost_of(argv, folder, sample=False)
    timings = json.loads((folder / "timings").read_text())
    return statistics.median([each["predicted_per_second"] for each in timings if each["predicted_n"] == TOKENS][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rig", required=True)
    parser.add_argument("--config", type=Path, default=REPOSITORY / "rigs.toml")
    parser.add_argument("--cell")
    parser.add_argument("--pairs", type=int, default=12)
    args = parser.parse_args()
    rig = load_config(args.config).rig(args.rig)
    if rig.production or any(process.host or process.attached for process in rig.processes):
        parser.error("the bare script can only repeat a rig that is all on this machine, and has no production")
    with scratch() as folder:
        (folder / "test_it.py").write_text(TEST.replace("CELL", repr(args.cell)))
        harness = [*PYTEST, "-p", "rig", "test_it.py", f"--rig={args.rig}", f"--rig-config={args.config.resolve()}"]
        cost_of([*harness, "-p", "tape"], folder, taping("tape"), sample=False)
        bare = [sys.executable, HERE / "bare.py", "tape", "timings"]
        sides = {"bare": bare, "harness": harness, "bare again": bare}
        rates = {side: [] for side in sides}
        for pair in range(args.pairs):
            for side in boot_order(pair, list(sides)):
                rates[side].append(rate(sides[side], folder))
            print(", ".join(f"{side} {values[-1]:.1f} t/s" for side, values in rates.items()), flush=True)
    logs = (log_ratios(rates["bare"], rates[side]) for side in ("harness", "bare again"))
    ours, noise = (judge_ratio(each, Terms(max_pairs=args.pairs)) for each in logs)
    print(f"harness against bare: {ours}\nbare against bare: {noise}")
    is_met = abs(ours.ratio - 1) <= 0.01 or noise.low <= ours.ratio <= noise.high
    print(f"the goal is within 1%, or inside the A/A interval{'' if is_met else ': MISSED'}")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
