"""gate_release on a slow rig: real servers, paced by benchmarks/paced.c, with a production server to stop and start.

    python benchmarks/slow_rig.py --bin DIR [--runs N] [--jobs N] [--scale N] [--keep DIR] [CASE...] [-- OPTION...]

A boot takes 60 s, prefill runs at 600 tokens a second and decode at 25, with `-np 2 -c 65536`. Two servers do not fit
side by side. Only the launch's own model is paced. --bin must be an optimised build whose server calls `llama_decode`
in a shared libllama, as conda-forge's do. A run takes about 20 minutes, and little CPU. Options after `--` go to
pytest.

--scale divides every duration, the budget too. The harness's own costs stay as they are, and beyond about 4 the CPU
sets the pace at depth, so it is for trying things and gives no figures.
"""

import argparse
import collections
import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomlkit
from measuring import HERE, REPOSITORY, scratch

from pytest_rig.provision import tiny
from pytest_rig.provision.shape import Shape
from pytest_rig.provision.writer import write_gguf

ARGS = "-np 2 -c 65536 -t 1 --jinja"
BUDGET = 900
MOST_BOOTS = 6
CASES = {
    "equal": ({}, "deploy"),
    "prefill": ({"PACED_PREFILL_LOSS": "0.2"}, "do-not-deploy"),
    "deep-decode": ({"PACED_DEEP": "16000", "PACED_DEEP_LOSS": "0.2"}, "do-not-deploy"),
}
"""What each case changes in the candidate's pace, and the verdict that it should get."""


class NarrowModel(tiny._RandomModel):
    """`builtin:tiny` with one layer and one narrow head, which leaves the CPU mostly idle even 30,000 tokens deep."""

    HEAD = 8

    def __init__(self):
        super().__init__(Shape("tiny", layers=1))
        self.head_size = self.HEAD
        self.heads = self.kv_heads = 1

    def write(self, path):
        header = self.header()
        header.add_key_length(self.HEAD)
        header.add_value_length(self.HEAD)
        write_gguf(path, header, list(self.tensors()), "the slow rig's model")

    def _attention(self, block):
        for part in "qkv":
            yield self._matrix(f"{block}.attn_{part}", self.HEAD, self.width, gain=2 if part == "q" else 1)
        yield self._into_residual(f"{block}.attn_output", self.HEAD, 1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Production:
    """A paced server on loopback, with the scripts that stop and start it."""

    def __init__(self, folder, binaries, pace):
        port = free_port()
        self.health = f"http://127.0.0.1:{port}/health"
        settings = [f"{name}={value}" for name, value in (pace | {"PACED_NAME": "production"}).items()]
        server = [f"{binaries}/llama-server", "-m", pace["PACED_MODEL"], *ARGS.split(), "--port", str(port)]
        pid, log, card = (shlex.quote(str(folder / name)) for name in ("production.pid", "production.log", "card"))
        self.start = f"setsid {shlex.join(['env', *settings, *server])} >>{log} 2>&1 </dev/null & echo $! >{pid}"
        # The lock on the card is free once the server has gone.
        self.stop = f"if [ -e {pid} ]; then kill -9 $(cat {pid}); rm {pid}; flock {card} true; fi"

    def wait_until_up(self, seconds):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + seconds
        while True:
            try:
                return opener.open(self.health, timeout=5).close()
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)


def run(case, folder, shared, options):
    """Runs one release. Returns its row of the table, and whether it met the goal."""
    folder.mkdir(parents=True)
    loss, expected = CASES[case]
    pace = {
        "LD_PRELOAD": str(shared / "paced.so"),
        "PACED_MODEL": str(shared / "model.gguf"),
        "PACED_CARD": str(folder / "card"),
        "PACED_BOOT": str(60 / options.scale),
        "PACED_PREFILL": str(600 * options.scale),
        "PACED_DECODE": str(25 * options.scale),
    }
    production = Production(folder, options.bin, pace)
    rig = {
        "model": pace["PACED_MODEL"],
        "args": ARGS,
        "build": {"same_binaries": True},
        "production": {"health": production.health, "stop": production.stop, "start": production.start},
        "variants": {
            "baseline": {"bin": str(options.bin), "env": pace},
            "candidate": {"bin": str(options.bin), "env": pace | loss},
        },
    }
    if options.scale != 1:  # a deadline keeps this much back
        rig["timeouts"] = {"restore": f"{60 / options.scale + 15:.0f} s", "stop": "3 s"}
    (folder / "rigs.toml").write_text(tomlkit.dumps({"rigs": {"slow": rig}}))
    argv = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "rig", "-p", "no:cacheprovider"]
    argv += ["rigtests", "--rig-gate=gate_release", "--rig=slow", f"--rig-config={folder}/rigs.toml"]
    argv += [f"--rig-out={folder}/run", *options.pytest]
    if options.scale != 1:
        argv.append(f"--rig-deadline={BUDGET / options.scale:.0f}s")

    subprocess.run(production.start, shell=True, check=True)
    try:
        production.wait_until_up(60 / options.scale + 60)
        env = os.environ | {"PYTEST_RIG_STATE_DIR": f"{folder}/state"}
        with (folder / "pytest.log").open("w") as log:
            subprocess.run(argv, cwd=REPOSITORY, env=env, stdout=log, stderr=log)
    finally:
        subprocess.run(production.stop, shell=True, check=True)
    return report(case, folder, expected, BUDGET / options.scale)


def report(case, folder, expected, budget):
    """Prints what a run found. Returns its row of the table, and whether it met the goal."""
    if not (folder / "run/run.json").exists():
        print((folder / "pytest.log").read_text()[-2000:], flush=True)
        return f"| {case} | no record | | | |", False
    record = json.loads((folder / "run/run.json").read_text())
    rig = record["rigs"].get("slow", {})
    loads = collections.Counter((folder / "card").read_text().split())
    boots = loads.total() - loads["production"]
    lines = [f"{folder.name}: {rig.get('release')}; the model was loaded by {dict(loads)}"]
    causes = set()
    for test in record["tests"]:
        if test["verdict"] in ("fail", "error", "inconclusive"):
            lines.append(f"    {test['verdict']}: {test['id']}: {test['message'][:400]}")
            causes.add(test["cause"])
        figures = {name: metric["value"] for name, metric in test["metrics"].items()}
        for name, ratio in figures.items():
            if name.startswith("speed_ratio["):
                low, high = (figures.get(name.replace("[", f"_{end}["), float("nan")) for end in ("low", "high"))
                lines.append(f"    {name} {ratio:.3f}x ({low:.2f} to {high:.2f})")
    print(*dict.fromkeys(lines), sep="\n", flush=True)

    downtime = rig.get("downtime") or float("nan")
    is_right = rig.get("release") == expected and (expected == "deploy" or "slower" in causes)
    row = f"| {case} | {rig.get('release')} | {downtime:.0f} s | {boots} | {rig.get('depth')} |"
    return row, is_right and downtime <= budget and boots <= MOST_BOOTS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--bin", type=Path, required=True, metavar="DIR")
    parser.add_argument("--runs", type=int, default=1, help="of the equal builds; each loss gets one")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the runs")
    words = sys.argv[1:]
    own = words[: words.index("--")] if "--" in words else words
    options = parser.parse_args(own)
    options.pytest = words[len(own) + 1 :]
    options.bin = options.bin.resolve()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"no case is called {unknown[0]}")

    with scratch() as shared, ThreadPoolExecutor(options.jobs) as pool:
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", HERE / "paced.c", "-o", shared / "paced.so", "-ldl"], check=True
        )
        NarrowModel().write(shared / "model.gguf")
        jobs = []
        for case in options.cases or CASES:
            for number in range(options.runs if case == "equal" else 1):
                folder = (options.keep or shared).resolve() / f"{case}-{number + 1}"
                jobs.append(pool.submit(run, case, folder, shared, options))
        outcomes = [job.result() for job in jobs]
    print("\n| Case | Verdict | Downtime | Boots | Depth |", "|---|---|---|---|---|", sep="\n")
    for row, has_met_the_goal in outcomes:
        print(row if has_met_the_goal else f"{row} MISSED")
    return not all(has_met_the_goal for _, has_met_the_goal in outcomes)


if __name__ == "__main__":
    sys.exit(main())
