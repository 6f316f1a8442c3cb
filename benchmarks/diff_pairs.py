"""gate_diff between pairs of builds: what it finds, and how long it takes.

    python benchmarks/diff_pairs.py OLD NEW [NEWER...]     each build against the one before it
    python benchmarks/diff_pairs.py BIN --equal            a build against itself
    python benchmarks/diff_pairs.py BIN --rounding         against itself with -fa off, and with -ub 128, in a wrapper
    python benchmarks/diff_pairs.py BIN --planted NAME...  against itself with the variable FAULT set to each name
    python benchmarks/diff_pairs.py --source TREE          the routes and fields of a source tree that are never sent

A build is a folder or `builtin`. Requests that end both builds are printed with their curl lines.
"""

import argparse
import itertools
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tomlkit

from pytest_rig import open_rig, provision, reply_differences, sampled_differences
from pytest_rig.checks.diff.findings import OWN_FAULTS

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from declared import never_sent

ROUNDINGS = ("-fa off", "-ub 128")


def wrapped(folder, binaries, flags):
    """A folder whose llama-server gets more flags, behind our back."""
    real = provision.builtin_bin() if binaries == "builtin" else Path(binaries)
    script = folder / flags.replace(" ", "") / "llama-server"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(str(real / "llama-server"))} "$@" {flags}\n')
    script.chmod(0o755)
    return str(script.parent)


def run(folder, title, baseline, candidate, args):
    """Prints what both checks find, and returns how many findings they have."""
    variants = {"baseline": baseline, "candidate": candidate}
    rig = {"model": args.model, "args": f"-t 1 {args.args}", "floor": "256 MiB", "predict": False, "variants": variants}
    rig |= {"server": {"gpu": args.gpu}, "env": {"LD_LIBRARY_PATH": "${LD_LIBRARY_PATH:-}"}}
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"d": rig}}))
    count = 0
    for check in (sampled_differences, reply_differences)[: 1 if args.sample_only else 2]:
        start, cpu = time.monotonic(), sum(os.times()[:4])
        with open_rig("d", folder / "rigs.toml") as held:
            result = check(held)
        cost = f"{time.monotonic() - start:.0f} s, {sum(os.times()[:4]) - cpu:.0f} s of CPU"
        metrics = ", ".join(f"{name} {metric.value:g}" for name, metric in result.metrics.items())
        print(f"{title}: {check.__name__}: {len(result.findings)} findings in {cost}; {metrics}")
        for finding in result.findings:
            print(f"  {finding.key}: {finding if args.verbose else finding.message}")
        for change in result.changes:
            print(f"  change: {change}")
        print(result.texts.get(OWN_FAULTS, ""), flush=True)
        count += len(result.findings)
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="*")
    parser.add_argument("--equal", action="store_true")
    parser.add_argument("--rounding", action="store_true")
    parser.add_argument("--planted", nargs="+", default=[], metavar="NAME")
    parser.add_argument("--source", type=Path, metavar="TREE")
    parser.add_argument("--model", default="builtin:tiny")
    parser.add_argument("--args", default="--jinja -c 8192", help="the launch's flags")
    parser.add_argument("--gpu", action="append", default=[])
    parser.add_argument("--sample-only", action="store_true", help="only the sample on the real model")
    parser.add_argument("--verbose", action="store_true", help="with each finding's request and replies")
    args = parser.parse_args()

    wrong = 0
    if args.source:
        missing = never_sent(args.source)
        print(f"declared in {args.source} and never sent: {', '.join(missing) or 'nothing'}")
        wrong += len(missing)
    with tempfile.TemporaryDirectory(prefix="rig-diff-") as scratch:
        folder = Path(scratch)
        os.environ["PYTEST_RIG_STATE_DIR"] = str(folder / "state")
        builds = [{"bin": build if build == "builtin" else str(Path(build).resolve())} for build in args.builds]
        counts = []
        for old, new in itertools.pairwise(builds):
            counts.append(run(folder, f"{old['bin']} to {new['bin']}", old, new, args))
        if counts:
            print(f"blocking findings of neighbouring builds: {counts}, median {statistics.median(counts):g}")
        if args.equal:
            wrong += run(folder, "equal builds", builds[0], builds[0], args)
        for flags in ROUNDINGS if args.rounding else ():
            wrong += run(folder, flags, builds[0], {"bin": wrapped(folder, builds[0]["bin"], flags)}, args)
        for name in args.planted:
            wrong += not run(folder, name, builds[0], builds[0] | {"env": {"FAULT": name}}, args)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
