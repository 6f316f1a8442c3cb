"""gate_release with no settings, on pairs of builds that really differ, or on a changed launch.

    python benchmarks/upgrades.py OLD_BIN NEW_BIN [NEWER_BIN...] [--model MODEL] [--args FLAGS] [--workers N] [--gpu N]
                                  [--short] [--go-on] [--jobs N] [--keep DIR] [-- PYTEST_OPTION...]

Each build is tested against the one before it. It prints the verdict, every finding that blocks, and what stayed
undecided. Each finding's reproduce/*.sh is then run against both builds, with nothing but curl and standard tools.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomlkit
from reproduce import plain_tools, try_script

from pytest_rig import provision, read_record
from pytest_rig.decision.release import decide, unexcused

ROOT = Path(__file__).parent.parent
LONG_GATES = "gate_soak or gate_perf or gate_promote"
REAL_LAUNCH_ONLY = ["-m", "not rehearsed or rehearsed(repeat=True)", "-k", "not rehearsal"]


def rig_of(args, old, new):
    rig = {"model": args.model, "args": args.args, "variants": {"baseline": {"bin": old}, "candidate": {"bin": new}}}
    card = {"gpu": args.gpu} if args.gpu else {}
    rig["server"] = card
    rig["workers"] = [{"name": f"worker{number + 1}", **card} for number in range(args.workers)]
    if args.workers:
        rig["args"] += " -ngl 99"
        rig["worker_args"] = "-t 1"
    return rig


def run(folder, rig, options):
    folder.mkdir(parents=True)
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"r": rig}}))
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
    argv += ["rigtests", "--rig-gate=gate_release", "--rig=r", f"--rig-config={folder}/rigs.toml"]
    env = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}
    with (folder / "pytest.log").open("w") as log:
        subprocess.run([*argv, f"--rig-out={folder}/run", *options], cwd=ROOT, env=env, stdout=log, stderr=log)
    if not (folder / "run/run.json").exists():
        sys.exit((folder / "pytest.log").read_text())
    return read_record(folder / "run")


def show(record):
    decision = decide(record, "r")
    for test in decision.worse:
        for finding in unexcused(test):
            print(f"  blocks: {test.name}: {finding.cause} {finding.key}: {finding.message[:400]}")
    for test in decision.undecided:
        if test.verdict != "blocked":
            print(f"  undecided: {test.name}: {test.message[:400]}")
    changes = [change for test in record.tests for step in test.steps for change in step.changes]
    for change in dict.fromkeys(changes):
        print(f"  changes: {change}")
    for test in record.tests:
        for name, metric in test.metrics.items():
            if name in ("logprob_difference[deep]", "rounding[deep]", "key_distance", "kld"):
                print(f"  {name}: {metric.value:.4f}")
            if name.startswith("speed_ratio["):
                low, high = (test.metrics.get(name.replace("[", f"_{end}[")) for end in ("low", "high"))
                print(
                    f"  {name}: {metric.value:.2f}"
                    + (f" ({low.value:.2f} to {high.value:.2f})" if low and high else "")
                )
    return not decision.worse


def try_pair(folder, rig, options, goes_on):
    """Returns the record and the seconds of each run."""
    start = time.monotonic()
    record = run(folder, rig, options)
    runs = [(record, time.monotonic() - start)]
    if goes_on and not record.rigs["r"].downtime:
        start = time.monotonic()
        record = run(folder / "real", rig, [*options, *REAL_LAUNCH_ONLY])
        runs.append((record, time.monotonic() - start))
    return runs


def show_scripts(folder, old, new, model):
    """Prints whether each script of a pair's runs tells the two builds apart."""
    tools = plain_tools(folder / "tools")
    if model.startswith("builtin:"):
        model = provision.builtin_model(model.removeprefix("builtin:"))
    for script in sorted(folder.glob("**/reproduce/*.sh")):
        with contextlib.suppress(FileExistsError):
            script.with_name(Path(model).name).symlink_to(Path(model).absolute())
        bad, line = try_script(script, new, True, tools)
        good, _ = try_script(script, old, False, tools)
        print(f"  {'shown' if (bad, good) == (1, 0) else f'NOT SHOWN ({bad}, {good})'} by {script.name}: {line}")


def main():
    ours = list(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
    options = sys.argv[len(ours) + 2 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="+", type=os.path.abspath, metavar="BIN")
    parser.add_argument("--model", default="builtin:smollm2")
    parser.add_argument("--args", default="-c 8192", metavar="FLAGS", help="of both sides")
    parser.add_argument("--workers", type=int, default=0, metavar="N")
    parser.add_argument("--gpu", metavar="N")
    parser.add_argument("--short", action="store_true", help="leave out the soak and the speeds")
    parser.add_argument("--go-on", action="store_true", help="test the real launch even if the rehearsal refuses")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="pairs at once; they disturb measured speeds")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the runs' folders")
    args = parser.parse_args(ours)
    if args.short:
        options += ["-m", f"not ({LONG_GATES})"]

    nothing_blocks = True
    pairs = list(itertools.pairwise(args.builds))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        folder = Path(args.keep or scratch).resolve()
        jobs = [
            pool.submit(try_pair, folder / f"pair-{number}", rig_of(args, old, new), options, args.go_on)
            for number, (old, new) in enumerate(pairs, 1)
        ]
        for number, ((old, new), job) in enumerate(zip(pairs, jobs, strict=True), 1):
            for record, seconds in job.result():
                facts = record.rigs["r"]
                print(f"{old} to {new}: {facts.release}, {seconds:.0f} s, downtime {facts.downtime:.0f} s")
                nothing_blocks &= show(record)
            show_scripts(folder / f"pair-{number}", old, new, args.model)
            sys.stdout.flush()
    return not nothing_blocks


if __name__ == "__main__":
    sys.exit(main())
