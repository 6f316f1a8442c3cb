"""gate_release against regressions that are planted in llama.cpp's source, in the shapes of public bug reports.

    python benchmarks/regressions.py --work DIR [--bin DIR] [--set NAME] [--only NAME...] [--jobs N] [--keep DIR]
    python benchmarks/regressions.py --bin DIR --same 20 --deadline 6min [--args FLAGS]

They are listed in regressions.toml. One is caught if the word is do-not-deploy, and a test that the baseline does not
fail too gives a fitting cause. With --same no fault is switched on, the launch is llama-server's default, and the word
should be deploy.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit
from planting import Edit, planted_build

from pytest_rig.core.outcomes import Cause

ROOT = Path(__file__).parent.parent
WITH_A_FAULT = "--jinja -t 1 -c 16384"


@dataclass
class Regression:
    name: str
    area: str
    set: str
    report: str
    symptom: str
    edits: list[dict[str, str]]
    causes: list[str] = field(default_factory=list)
    model: str = "builtin:tiny"
    args: str = ""
    workers: int = 0

    def __post_init__(self):
        self.causes = [Cause(cause) for cause in self.causes]


@dataclass
class Outcome:
    word: str
    tests: list[dict]
    seconds: float
    output: str
    downtime: float = 0.0

    def new_faults(self):
        """Each cause, with its test."""
        return [
            (cause, test["id"].rpartition("::")[2])
            for test in self.tests
            if test["verdict"] in ("fail", "error") and not test["pre_existing"]
            for cause in [test["cause"], *(finding["cause"] for finding in test["findings"])]
        ]


def regressions(name="regressions.toml"):
    listed = tomlkit.parse(Path(__file__).with_name(name).read_text()).unwrap()["regressions"]
    return [Regression(**each) for each in listed]


def edit_of(name, file, at, before="", instead=r"\g<0>", after=""):
    return Edit(name, file, re.escape(at), f"{before} {instead} {after}")


def rig_of(binaries, fault, args, model=None, gpu=None):
    card = {"gpu": gpu} if gpu else {}
    rig = {"model": model or "builtin:tiny", "args": args, "server": card, "build": {"same_binaries": True}}
    rig["variants"] = {variant: {"bin": str(binaries)} for variant in ("baseline", "candidate")}
    if fault:
        rig["variants"]["candidate"]["env"] = {"FAULT": fault.name}
        rig |= {"model": fault.model, "args": f"{rig['args']} {fault.args}".strip()}
    if fault and fault.workers:
        workers = [{"name": f"worker{n + 1}", **card} for n in range(fault.workers)]
        rig |= {"args": f"{rig['args']} -ngl 99", "worker_args": "-t 1", "workers": workers}
    return rig


def run(folder, rig, more=()):
    folder.mkdir(parents=True)
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"r": rig}}))
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
    argv += ["rigtests", "--rig-gate=gate_release", "--rig=r", *more, f"--rig-config={folder}/rigs.toml"]
    env, start = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}, time.monotonic()
    with (folder / "pytest.log").open("w") as log:
        subprocess.run([*argv, f"--rig-out={folder}/run"], cwd=ROOT, env=env, stdout=log, stderr=log)
    seconds, output = time.monotonic() - start, (folder / "pytest.log").read_text()[-2000:]
    if not (folder / "run/run.json").exists():
        return Outcome("no-record", [], seconds, output)
    record = json.loads((folder / "run/run.json").read_text())
    facts = record["rigs"].get("r", {})
    return Outcome(facts.get("release") or "no-word", record["tests"], seconds, output, facts.get("downtime") or 0.0)


def explain(outcome):
    undecided = [test for test in outcome.tests if test["verdict"] not in ("pass", "skipped", "not-run", "blocked")]
    for test in undecided:
        also = " (the baseline's too)" * test["pre_existing"]
        print(f"    {test['verdict']}{also}: {test['id']}: {test['message'][:900]}", flush=True)
    if not undecided and outcome.word != "deploy":
        print(outcome.output, flush=True)


def score(chosen, outcomes):
    caught = collections.defaultdict(list)
    without_downtime = 0
    for fault, outcome in zip(chosen, outcomes, strict=True):
        found = outcome.new_faults()
        fitting = [(cause, test) for cause, test in found if cause in (fault.causes or [cause])]
        caught[fault.set].append(is_caught := outcome.word == "do-not-deploy" and bool(fitting))
        cause, test = (fitting or found or [("no cause", "no test")])[0]
        said = f"{outcome.word}, {cause}, {test}, {outcome.seconds:.0f} s, downtime {outcome.downtime:.0f} s"
        without_downtime += is_caught and not outcome.downtime
        print(f"{'caught' if is_caught else 'MISSED'}: {fault.name} ({fault.set}, {fault.area}): {said}", flush=True)
        if not is_caught or not fault.causes:
            explain(outcome)
    for name, each in caught.items():
        print(f"{name}: {sum(each)} of {len(each)} caught")
    print(f"{without_downtime} were caught with no downtime")
    return all(map(all, caught.values()))


def tally(outcomes):
    words, times = collections.Counter(), []
    for outcome in outcomes:
        words[outcome.word] += 1
        times.append(outcome.seconds)
        print(
            f"run {len(times)}: {outcome.word}, {outcome.seconds:.0f} s, downtime {outcome.downtime:.0f} s", flush=True
        )
        if outcome.word != "deploy":
            explain(outcome)
    totals = ", ".join(f"{word} in {count}" for word, count in words.most_common())
    print(f"Of {len(times)} runs: {totals}; the longest took {max(times):.0f} s")
    return set(words) == {"deploy"}


def main():
    every = regressions("regressions_blind.toml" if "--blind" in sys.argv else "regressions.toml")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, metavar="DIR", help="for the edited tree and its build")
    parser.add_argument("--bin", type=Path, metavar="DIR", help="binaries that were built from the edited tree")
    parser.add_argument("--blind", action="store_true", help="take regressions_blind.toml; give it its own --work")
    parser.add_argument("--set", choices=sorted({each.set for each in every}))
    parser.add_argument("--only", nargs="+", choices=[each.name for each in every], metavar="NAME")
    parser.add_argument("--same", type=int, default=0, metavar="N", help="runs of the default launch with no fault")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once; they disturb measured speeds")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the runs' folders")
    parser.add_argument("--short", action="store_true", help="leave out the long gates, so that a miss is quick")
    parser.add_argument("--first", action="store_true", help="end a run at its first failure, even one that is a trade")
    parser.add_argument("--area", nargs="+", choices=sorted({each.area for each in every}))
    parser.add_argument("--deadline", metavar="DURATION", help="of each run; by default, none")
    parser.add_argument("--gpu", metavar="N", help="for builds that can use one")
    parser.add_argument("--model", help="with --same; by default builtin:tiny")
    parser.add_argument("--args", metavar="FLAGS", help=f"of the server; with a fault, by default {WITH_A_FAULT!r}")
    args = parser.parse_args()
    flags = ("" if args.same else WITH_A_FAULT) if args.args is None else args.args
    chosen = [each for each in every if args.set in (None, each.set) and each.name in (args.only or [each.name])]
    chosen = [each for each in chosen if each.area in (args.area or [each.area])]
    runs = {f"same-{n + 1}": None for n in range(args.same)} or {each.name: each for each in chosen}
    if not (args.work or args.bin):
        parser.error("give --work or --bin")
    if not runs:
        parser.error(f"--only names no regression of the set {args.set}")
    if args.keep and (taken := [name for name in runs if (args.keep / name).exists()]):
        parser.error(f"{args.keep} already holds a run of {taken[0]}")
    edits = [edit_of(each.name, **edit) for each in every for edit in each.edits]
    binaries = (args.bin or planted_build(args.work, edits)).resolve()
    more = ["-m", "not (gate_release or gate_soak or gate_perf or gate_promote)"] * args.short
    if args.first:
        more.append("--exitfirst")
    if args.deadline:
        more.append(f"--rig-deadline={args.deadline}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        folder = Path(args.keep or scratch).resolve()
        rigs = {name: rig_of(binaries, fault, flags, args.model, args.gpu) for name, fault in runs.items()}
        outcomes = pool.map(lambda name: run(folder / name, rigs[name], more), runs)
        return not (tally(outcomes) if args.same else score(chosen, outcomes))


if __name__ == "__main__":
    sys.exit(main())
