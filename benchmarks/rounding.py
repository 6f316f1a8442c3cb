"""Does a release tell rounding from damage? The candidate gets flags that the comparison is not told of.

    python benchmarks/rounding.py [--model MODEL] [--bin DIR] [--other-bin DIR] [--args FLAGS] [--gpu N] [--seeds N]
                                  [--room TOKENS] [--slow-rig] [--only NAME...]

Each launch boots once, and predicts the passages of every seed. A line gives the seeds in which it was refused, and
the range of its difference from the baseline, in multiples of the baseline's rounding. The exit status is 0 if no
harmless launch got a finding, and every harmful one was refused in every seed.

`replaced-token` is judged by the saved slot: the candidate prefills a prompt with one other token in its second half.
Only the keys are compared, as for a fault that leaves the server's own list of tokens right.
"""

import argparse
import dataclasses
import random
import sys
import tempfile
from pathlib import Path

import tomlkit

from pytest_rig import open_rig
from pytest_rig.checks.common import prose
from pytest_rig.checks.parity.cached_tokens import compare_cached_prompts, save_prompt
from pytest_rig.checks.parity.predictions import (
    DEEP,
    SHALLOW,
    collect_predictions,
    deep_in_pieces,
    force_again,
    nudging_flags,
)
from pytest_rig.checks.parity.rounding import compare_predictions
from pytest_rig.checks.parity.workload import USUAL_DEPTH, Workload
from pytest_rig.plan.differences import Differences
from pytest_rig.runtime.allowance import Allowance

HARMLESS = {"ub-128": "-ub 128", "fa-off": "-fa off"}
HARMFUL = {
    "q4_0-kv": "-ctk q4_0 -ctv q4_0",
    "rope-0.95": "--rope-freq-scale 0.95",
    "llama3-template": "--chat-template llama3",
}
AT_THE_LIMIT = {f"rope-{scale}": f"--rope-freq-scale {scale}" for scale in (0.97, 0.98, 0.99)}
"""These show the smallest error that is found, and may go either way."""
OTHER_BUILD = "other-build"
REPLACED_TOKEN = "replaced-token"
SLOW_RIG = Allowance(seconds=35, prefill_rate=600, decode_rate=25)


def collect(rig, variant, flags, seeds, workload):
    with rig.launch(variant, args=flags or ()) as server:
        collected = [collect_predictions(server, random.Random(seed), workload) for seed in seeds]
        for predictions in collected:
            if variant == "baseline" and DEEP in predictions.passages:
                predictions.other_ways[DEEP] = [deep_in_pieces(server, predictions)]
        return collected


def collect_baseline(rig, seeds, workload):
    baseline = collect(rig, "baseline", "", seeds, workload)
    # A release makes this boot whenever it is about to refuse. It can only widen the limits.
    with rig.launch("baseline", args=nudging_flags(baseline[0])) as server:
        for predictions in baseline:
            for case, steps in force_again(server, predictions).items():
                predictions.other_ways[case].append(steps)
    return baseline


def finds_a_replaced_token(rig, variant, seeds, room):
    """Whether the saved slot of `variant` is refused at just that token in every seed."""
    with rig.launch("baseline") as server:
        length = min(USUAL_DEPTH, room, server.slot_context - 2)
        baseline = [save_prompt(server, prose.prompt(server, random.Random(seed), length)) for seed in seeds]
    refused = 0
    with rig.launch(variant) as server:
        for seed, old in zip(seeds, baseline, strict=True):
            rng = random.Random(seed)
            place = rng.randrange(length // 2, length)
            prompt = list(old.prompt)
            prompt[place] = rng.choice(sorted(set(prompt) - {prompt[place]}))
            result = compare_cached_prompts(old, dataclasses.replace(save_prompt(server, prompt), listed=None))
            refused += [(finding.key, finding.size) for finding in result.findings] == [("other-tokens-cached", 1)]
            for finding in result.findings:
                print(f"    replaced at {place}; {finding}", flush=True)
    print(f"{REPLACED_TOKEN}: refused in {refused} of {len(seeds)}", flush=True)
    return refused == len(seeds)


def describe(results, case):
    """The range, over the seeds, of a case's difference in nats and in multiples of rounding."""
    rows = [row for result in results for row in result.tables.get("rounding", ()) if row["case"] == case]
    if not rows:
        return f"{case}: none"
    nats = [row["difference"] for row in rows]
    times = [row["difference"] / row["rounding"] for row in rows if row["rounding"]] or [float("nan")]
    return f"{case}: {min(nats):.3f} to {max(nats):.3f} nats, {min(times):.1f} to {max(times):.1f} times rounding"


def main():
    every = HARMLESS | HARMFUL | AT_THE_LIMIT
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="builtin:smollm2")
    parser.add_argument("--bin", default="builtin", metavar="DIR")
    parser.add_argument("--other-bin", metavar="DIR", help="another build, which should differ only by rounding")
    parser.add_argument("--args", default="-c 8192", metavar="FLAGS", help="of both sides")
    parser.add_argument("--gpu", metavar="N")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--room", type=int, default=8192, metavar="TOKENS", help="use no more of a slot than this")
    parser.add_argument("--slow-rig", action="store_true", help="the shorter passages of a release on a slow rig")
    parser.add_argument("--only", nargs="+", choices=[*every, OTHER_BUILD, REPLACED_TOKEN], metavar="NAME")
    args = parser.parse_args()

    seeds = range(args.first_seed, args.first_seed + args.seeds)
    variants = {"baseline": {"bin": args.bin}, "candidate": {"bin": args.bin}}
    launches = {name: ("candidate", flags) for name, flags in every.items()}
    if args.other_bin:
        variants["other"] = {"bin": args.other_bin}
        launches = {OTHER_BUILD: ("other", ""), **launches}
    table = {"model": args.model, "args": args.args, "variants": variants}
    if args.gpu:
        table["server"] = {"gpu": args.gpu}

    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "rigs.toml")
        config.write_text(tomlkit.dumps({"rigs": {"r": table}}))
        with open_rig("r", config) as rig:
            names = args.only or [*launches, REPLACED_TOKEN]
            if REPLACED_TOKEN in names:
                names.remove(REPLACED_TOKEN)
                variant = "other" if args.other_bin else "candidate"
                is_right = finds_a_replaced_token(rig, variant, seeds, args.room)
            workload = Workload.full(rig.sizes.lengths)
            if args.slow_rig:
                workload = workload.within(SLOW_RIG, at_once=2)
            workload = workload.in_slot(args.room)
            baseline = collect_baseline(rig, seeds, workload) if names else []
            for name in names:
                candidate = collect(rig, *launches[name], seeds, workload)
                results = [
                    compare_predictions(*pair, Differences({})) for pair in zip(baseline, candidate, strict=True)
                ]
                refused = sum(any(finding.cause for finding in result.findings) for result in results)
                findings = [finding for result in results for finding in result.findings]
                figures = "; ".join(describe(results, case) for case in (SHALLOW, DEEP))
                print(f"{name}: refused in {refused} of {args.seeds}; {figures}", flush=True)
                if name in HARMFUL:
                    is_right &= refused == args.seeds
                    findings = findings[:1]
                elif name not in AT_THE_LIMIT:
                    is_right &= not findings
                for finding in findings[:3]:
                    print(f"    {finding}", flush=True)
    return not is_right


if __name__ == "__main__":
    sys.exit(main())
