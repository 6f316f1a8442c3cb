"""gate_perf on real boots where the truth is known, beside release 0.1.0 and beside llama-bench with a t-test.

    python benchmarks/ab_real.py --rig=local  --loss 0.15 --same 20 --slower 5
    python benchmarks/ab_real.py --rig=1xgpu  --loss 0.10 --same 10 --slower 3

Both sides are the rig's baseline. benchmarks/slower.c plants the loss. The release needs this repository's history, or
its files in --release. Times are of the gate's test, boots included.
"""

import argparse
import collections
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import tomlkit
from measuring import HERE, REPOSITORY, scratch
from scipy.stats import ttest_ind

from pytest_rig import open_rig
from pytest_rig.checks.common.tools import run_tool
from pytest_rig.llama import bench
from pytest_rig.plan.commands import model_flags

RELEASE = "91da2ea"


def write_rigs(folder, name, loss, budget):
    """The rigs `same` and `slower`."""
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "slower.c", "-o", folder / "slower.so", "-ldl"], check=True)
    rig = tomlkit.parse((REPOSITORY / "rigs.toml").read_text()).unwrap()["rigs"][name]
    rig["perf"] |= {"budget": budget} if budget else {}
    baseline = rig["variants"]["baseline"]
    old, new = (baseline | {"env": {"LD_PRELOAD": f"{folder}/slower.so", "LOSS": share}} for share in (0, loss))
    rigs = {
        "same": rig | {"variants": rig["variants"] | {"candidate": baseline}},
        "slower": rig | {"variants": rig["variants"] | {"baseline": old, "candidate": new}},
    }
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": rigs}))
    rig["perf"].pop("one_core", None)
    rig["perf"]["pairs"] = 200  # the release gives up after 16, with most of the budget left
    (folder / "released.toml").write_text(tomlkit.dumps({"rigs": rigs}))
    (folder / "pytest.ini").write_text("[pytest]\n")
    shutil.copy(REPOSITORY / "rigtests/test_gate_perf.py", folder)


def by_gate(folder, rig, code=None):
    """`code` is a folder with another version of the package."""
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
    path = os.pathsep.join(filter(None, [code and str(code), os.environ.get("PYTHONPATH")]))
    shutil.rmtree(folder / "run", ignore_errors=True)
    argv += ["test_gate_perf.py", f"--rig={rig}", f"--rig-out={folder}/run"]
    argv += ["--rig-config=released.toml"] * bool(code)
    subprocess.run(argv, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    record = json.loads((folder / "run/run.json").read_text())
    (test,) = record["tests"]
    figures = {name: each["value"] for name, each in test["metrics"].items() if name.startswith(("speed_", "pairs"))}
    booting = sum(launch["seconds"] for launch in record["rigs"][rig]["launches"])
    said = " ".join(f"{value:.3g}" for value in figures.values()) + f"; {booting:.0f} s in boots; {test['notes']}"
    return test["cause"] or test["verdict"], test["seconds"], f"{said} {test['message'][:200]}"


def by_llama_bench(folder, name):
    """One run for each build, with its five repeats; slower if Welch's test says so at 5% for any row."""
    with open_rig(name, folder / "rigs.toml") as rig:
        start, rates, perf = time.monotonic(), [], rig.config.perf
        for variant in ("baseline", "candidate"):
            launch = rig.plan(variant, next(iter(perf.gated_cells.values())))
            abilities = rig.session.hosts.programs.abilities(launch.server, bench.PROGRAM)
            with rig.workers_only(launch) as deployment:
                words = bench.translate(model_flags(launch, deployment.endpoints), abilities)[0]
                log = run_tool(deployment, bench.PROGRAM, words + bench.request(perf.prefill, perf.generated, [0], 5))
            rates.append([timing.rates for timing in bench.timings_in(log.lines())])
        tests = [ttest_ind(new, old, equal_var=False) for old, new in zip(*rates, strict=True)]
        is_slower = any(test.pvalue < 0.05 and test.statistic < 0 for test in tests)
        return "slower" if is_slower else "pass", time.monotonic() - start, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rig", default="local")
    parser.add_argument("--loss", type=float, default=0.15)
    parser.add_argument("--same", type=int, default=20, help="runs on two equal builds")
    parser.add_argument("--slower", type=int, default=5, help="runs with the planted loss")
    parser.add_argument("--release-runs", type=int, default=1, help="of each kind")
    parser.add_argument("--bench-runs", type=int, default=10, help="of each kind")
    parser.add_argument("--release", type=Path, metavar="DIR")
    parser.add_argument("--budget", help="instead of the rig's")
    args, rows, wrong = parser.parse_args(), [], 0
    with scratch() as folder:
        write_rigs(folder, args.rig, args.loss, args.budget)
        if args.release_runs and not args.release:
            (folder / "release").mkdir()
            subprocess.run(f"git archive {RELEASE} | tar x -C {folder}/release", shell=True, cwd=REPOSITORY, check=True)
        for rig, count in (("same", args.same), ("slower", args.slower)):
            judges = {
                "gate_perf": (count, by_gate, ()),
                "release 0.1.0": (args.release_runs, by_gate, (args.release or folder / "release",)),
                "llama-bench": (args.bench_runs, by_llama_bench, ()),
            }
            for judge, (runs, run, more) in judges.items():
                found = []
                for _ in range(runs * bool(count)):
                    found.append(run(folder, rig, *more))
                    print(f"{judge}, {rig}: {found[-1][0]} in {found[-1][1]:.0f} s {found[-1][2]}", flush=True)
                if found:
                    verdicts, times = collections.Counter(each[0] for each in found), [each[1] for each in found]
                    rows.append(f"| {judge} | {rig} | {dict(verdicts)} | {median(times):.0f} s | {max(times):.0f} s |")
                    if judge == "gate_perf":
                        wrong += verdicts["pass"] < 0.8 * runs if rig == "same" else verdicts["pass"]
    print("\n| Judge | Candidate | Verdicts | Median | Longest |", *rows, sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
