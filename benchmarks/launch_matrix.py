"""Smoke, gate G and gate_api over ordinary launches of a healthy build. Every pair of settings meets in one.

    python benchmarks/launch_matrix.py --launches 150 --jobs 2
    python benchmarks/launch_matrix.py --launches 150 --diff

With --diff it runs gate_diff instead. The sample runs on every launch. The full set sees only some of a launch's
flags, so each of its rounds runs once for each combination of those.

Whatever is neither a pass, a skip nor one of llama.cpp's own faults (benchmarks/own_faults.py) is a false alarm.
"""

import argparse
import collections
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomlkit
from own_faults import FAULTS

ROOT = Path(__file__).parent.parent
CONTEXT = 16384
SIZES = {"turns": 2, "prompt": 256, "prompts": 1, "generated": 24, "depth": 600, "lengths": [1, 33, 530]}

SETTINGS = {
    "model": ["tiny", "tiny-recall", "tiny-hybrid", "tiny-swa", "tiny-moe"],
    "workers": [0, 1, 2],
    "slots": ["", "-np 1", "-np 2", "-np 4"],
    "unified": ["", "--kv-unified", "--no-kv-unified"],
    "context": ["", f"-c {CONTEXT} -ngl 99"],
    "kv": ["", "-ctk q8_0", "-ctk q8_0 -ctv q8_0", "-ctk q4_0 -ctv q4_0", "-ctk q8_0 -ctv q5_1"],
    "attention": ["", "-fa on", "-fa off"],
    "cache": ["", "--cache-ram 0", "--no-cache-idle-slots", "--cache-reuse 64", "--no-cache-prompt"],
    "checkpoints": ["", "--ctx-checkpoints 0", "--ctx-checkpoints 4", "--swa-full"],
    "speculation": ["", "--spec-type ngram-simple", "--spec-type ngram-mod", "--spec-type draft-simple -md DRAFT"],
    "shift": ["", "--context-shift"],
    "jinja": ["", "--jinja", "--no-jinja"],
    "tensors": ["", r"-ot blk\.0\.ffn_=CPU", "--n-cpu-moe 2", "-cmoe", "-ncffn 1"],
}


def can_boot(launch):
    """llama.cpp refuses a quantised V cache without flash attention."""
    return not ("-ctv" in launch.get("kv", "") and launch.get("attention") == "-fa off")


def pairs_of(launch):
    return set(itertools.combinations(launch.items(), 2))


def launches(count):
    """At least `count` launches in which every pair of settings meets. Each is the best of 100 drawn at random."""
    rng = random.Random(0)
    found = []
    every = itertools.combinations([(name, value) for name, values in SETTINGS.items() for value in values], 2)
    unmet = {pair for pair in every if len(dict(pair)) == 2 and can_boot(dict(pair))}
    while unmet or len(found) < count:
        drawn = ({name: rng.choice(values) for name, values in SETTINGS.items()} for _ in range(100))
        launch = max((each for each in drawn if can_boot(each)), key=lambda each: len(pairs_of(each) & unmet))
        unmet -= pairs_of(launch)
        found.append(launch)
    return found


def arguments(launch):
    return " ".join(value for name, value in launch.items() if value and name not in ("model", "workers"))


def rig_of(launch, binaries, sequences, gpu):
    model = f"{launch['model']}?ctx={CONTEXT}"
    return {
        "model": f"builtin:{model}",
        "args": "-t 1 " + arguments(launch).replace("DRAFT", f"builtin:{model}"),
        "worker_args": "-t 1",
        "floor": "256 MiB",
        "server": {"gpu": gpu},
        "env": {"LD_LIBRARY_PATH": "${LD_LIBRARY_PATH:-}"},
        "workers": [{"name": f"worker{number + 1}", "gpu": gpu} for number in range(launch["workers"])],
        "sizes": SIZES | {"sequences": sequences},
        "build": {"same_binaries": True},
        "variants": {"baseline": {"bin": binaries}, "candidate": {"bin": binaries}},
    }


def run(batch, args):
    """The tests of each launch. One pytest takes a batch of them as rigs, which spares most of its start-up."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep / str(batch[0][0]) if args.keep else Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rigs = {f"m{number}": rig_of(launch, args.bin, args.sequences, args.gpu) for number, launch in batch}
        (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": rigs}))
        argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
        argv += ["rigtests", "-m", args.markers, f"--rig={','.join(rigs)}", f"--rig-seed={batch[0][0]}"]
        argv += [f"--rig-config={folder / 'rigs.toml'}", f"--rig-out={folder / 'run'}"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        env["PYTEST_RIG_STATE_DIR"] = f"{scratch}/state"
        subprocess.run(argv, cwd=ROOT, env=env, capture_output=True)
        tests = json.loads((folder / "run/run.json").read_text())["tests"]
        return [[test for test in tests if test["rig"] == name] for name in rigs]


def outcome(launch, test):
    if test["verdict"] in ("pass", "skipped"):
        return test["verdict"]
    own = (fault.name for fault in FAULTS if fault.explains(launch, test))
    return next((f"llama.cpp's own: {name}" for name in own), "false alarm")


def run_diff(chosen, args):
    """gate_diff between equal builds on each launch, in this process. Returns the number of findings."""
    from pytest_rig import open_rig, reply_differences, sampled_differences
    from pytest_rig.checks.diff.launches import Planner

    seen = set()

    def unseen(plan_rounds):
        def rounds(planner):
            found = []
            for each in plan_rounds(planner):
                flags = sorted(" ".join(map(os.path.basename, flag.words)) for flag in each.candidate.server.flags)
                if tuple(flags) not in seen:
                    seen.add(tuple(flags))
                    found.append(each)
            return found

        return rounds

    Planner.own_rounds, Planner.other_rounds = unseen(Planner.own_rounds), unseen(Planner.other_rounds)
    alarms = 0
    for number, launch in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["PYTEST_RIG_STATE_DIR"] = f"{scratch}/state"
            config = Path(scratch, "rigs.toml")
            config.write_text(tomlkit.dumps({"rigs": {"m": rig_of(launch, args.bin, args.sequences, args.gpu)}}))
            with open_rig("m", config) as rig:
                results = [sampled_differences(rig), reply_differences(rig)]
        requests = " and ".join(f"{result['requests_compared']:g}" for result in results)
        print(f"{number}: {requests} requests: {launch['model']}, {arguments(launch)}", flush=True)
        for finding in itertools.chain.from_iterable(result.findings for result in results):
            alarms += 1
            print(f"    false alarm: {finding}", flush=True)
    print(f"{len(chosen)} launches, {len(seen)} different rounds; {alarms} false alarms")
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", type=int, default=150, help="at least this many; more if the pairs need them")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-m", dest="markers", default="smoke or gate_g or gate_api")
    parser.add_argument("--gpu", action="append", default=[], help="for every process")
    parser.add_argument("--bin", default="builtin")
    parser.add_argument("--sequences", type=int, default=4, help="of gate G's search for leaks")
    parser.add_argument("--diff", action="store_true", help="gate_diff instead of the markers")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each run's folder here")
    args = parser.parse_args()
    chosen = [each for each in enumerate(launches(args.launches), 1) if not args.only or each[0] in args.only]
    if args.diff:
        return bool(run_diff(chosen, args))
    counts = collections.Counter()
    size = min(5, math.ceil(len(chosen) / args.jobs))
    batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = itertools.chain.from_iterable(pool.map(lambda batch: run(batch, args), batches))
        for (number, launch), tests in zip(chosen, results, strict=True):
            title = f"{launch['model']}, {launch['workers']} workers, {arguments(launch)}"
            print(f"{number}: {sum(test['seconds'] for test in tests):.0f} s: {title}", flush=True)
            for test in tests:
                kind = outcome(launch, test)
                counts[kind] += 1
                if kind not in ("pass", "skipped"):
                    print(f"    {kind}: {test['id'].rpartition('::')[2]}: {test['message'][:400]}", flush=True)
    print(f"{len(chosen)} launches; tests: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}")
    print(f"{counts['false alarm']} false alarms")
    return bool(counts["false alarm"]) or not counts["pass"]


if __name__ == "__main__":
    sys.exit(main())
