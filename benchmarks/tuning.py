"""Whether `pytest-rig tune` finds what slow searches find, and claims no gain where there is none.

    python benchmarks/tuning.py [--runs N] [--real N] [context] [card] [split] [simulated] [planted] [equal]
    python benchmarks/tuning.py gpu --bin ~/llama-cuda

`card` and `split` run real workers on stand-in cards, whose free memory follows the workers' own. There the slow
searches raise the floor by the headroom, and see whether a full context breaches it. `gpu` does the same on the
first NVIDIA card, with a floor that leaves 4 GiB of it.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pynvml
import pytest
from measuring import HERE, PYTEST, REPOSITORY, scratch

from pytest_rig import open_rig, provision
from pytest_rig.agent.linux.memory import HostMemory
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Cause, RigFault
from pytest_rig.plan.commands import Command, environment, model_flags
from pytest_rig.stats.ratio import Speed, Terms
from pytest_rig.tools.tune.fastest import MOST_PAIRS, confirm, screen
from pytest_rig.tools.tune.work import fill

sys.path.insert(0, str(REPOSITORY / "tests"))
from faults import FakeCards
from support import wrapper_bin

FILLING = """
from pytest_rig.tools.tune.work import fill

def test_it(llama_server):
    fill(llama_server)
"""


def write_rig(folder, model, args, bin="builtin", floor=256, cards=(), more=""):
    workers = ", ".join(f'{{ name = "w{n}", gpu = "{card}" }}' for n, card in enumerate(cards))
    (folder / "rigs.toml").write_text(
        f'format = 1\n[rigs.r]\nmodel = "builtin:{model}"\nargs = "{args} -t 1"\nworker_args = "-t 1"\n'
        f'floor = "{floor} MiB"\nworkers = [{workers}]\nvariants.candidate.bin = "{bin}"\n{more}'
    )


def tune(folder, *options):
    argv = [sys.executable, "-m", "pytest_rig.cli", "tune", "--rig=r", "--json", *options]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr + done.stdout)
    return json.loads(done.stdout)


def under_floor(floor):
    """For a stand-in card: whether a full context stays clear of this floor."""

    def fits(rig, args):
        try:
            fill(rig.serve(rig.plan(args=args, floor=f"{floor} MiB"), fresh=True))
        except RigFault as fault:
            if fault.finding.cause is not Cause.FLOOR_BREACHED:
                raise
            rig.session.expect_the_fault()
            return False
        finally:
            rig.session.stop_live()
        return True

    return fits


def within_room(room):
    """For the host, whose free memory lags by hundreds of MiB: whether the kernel's peak for the server is in it."""

    def fits(rig, args):
        with rig.launch(args=args, floor="256 MiB") as server:
            fill(server)
            status = Path(f"/proc/{server.pid}/status").read_text()
        peak, files = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) / 1024 for name in ("VmHWM", "RssFile"))
        return peak - files <= room

    return fits


def scan(rig, args, start, fits):
    """The last context that fits, from `start` upwards in steps of 1%; and the boots."""
    last, context, boots = 0, start, 1
    while fits(rig, [*args, "-c", context]):
        last, context, boots = context, context + math.ceil(context / 100 / 256) * 256, boots + 1
    return last, boots


def leaving(*rooms):
    """Margins for llama-fit-params on CPU devices, which all report the host's total as free."""
    return ",".join(str(HostMemory().read()[1] // MIB - room) for room in rooms)


def fit_params(rig, margins, fits, unset=("-c",)):
    launch, tool, programs = rig.plan(unset=list(unset)), ("llama-fit-params",), rig.session.hosts.programs
    with rig.workers_only(launch, loads_model=False) as deployment:
        binding, flags = programs.binding(launch.server, tool), model_flags(launch, deployment.endpoints)
        argv = [binding.program, *flags.without(["-kvu"]).argv, "-fitt", margins, "-fitc", "256"]
        command = Command("fit", None, argv, environment(launch.server, binding))
        said = next(line for line in programs.run(launch.server, command, 60).output.splitlines() if line[:3] == "-c ")
    print(f"  llama-fit-params: {said}, which {'fits' if fits(rig, said.split()) else 'does not fit'} when filled")


def context_on(folder, device, headroom, describe, judge, margins=leaving):
    """`describe(args)` writes the rig, `judge(room)` says what fits, and `margins(room)` are llama-fit-params'."""
    describe("")
    found = tune(folder, "--for=context", f"--headroom={headroom}MiB")
    context, room = found["context"], found["devices"][device]["room_mib"]
    print(f"  tune: {found['args']} in {found['boots']} boots; {found['binds']} binds, with a room of {room} MiB")
    describe(" ".join(found["args"]))
    (folder / "test_it.py").write_text(FILLING)
    run = subprocess.run([*PYTEST, "-p", "rig", "test_it.py", "--rig=r"], cwd=folder, capture_output=True)
    print(f"  a run that fills it, under the same floor: {'fails' if run.returncode else 'passes'}")
    with open_rig("r", folder / "rigs.toml") as rig:
        slow, _ = scan(rig, [], int(context * 0.98) // 256 * 256, judge(room))
        print(f"  slow scan: -c {slow}; tune's is {context / max(slow, 1):.1%} of it")
        fit_params(rig, margins(room), judge(room))
    return abs(context - slow) <= 0.03 * slow and found["boots"] <= 5 and not run.returncode


def context(folder, options):
    floor = HostMemory().read()[0] // MIB - options.headroom - 600

    def describe(args):
        write_rig(folder, "tiny?layers=1", f"-np 1 -fa off -ub 2048 {args}", floor=floor)

    return context_on(folder, "host", options.headroom, describe, within_room)


def card(folder, options):
    with pytest.MonkeyPatch.context() as patch:
        bin = FakeCards(folder, patch).follow_workers(1024 + 128)
        patch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{REPOSITORY}")

        def describe(args):
            write_rig(folder, "tiny?layers=2", f"-ngl 99 -np 1 -fa off {args}", bin, 1024, ["5060"])

        return context_on(folder, "gpu0", 8, describe, lambda _: under_floor(1024 + 8))


def gpu(folder, options):
    pynvml.nvmlInit()
    floor = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free // MIB - 4096
    more, clear = 'server.gpu = 0\nenv.LD_LIBRARY_PATH = "${LD_LIBRARY_PATH:-}"\n', floor + options.headroom

    def describe(args):
        write_rig(folder, "tiny?width=2048&layers=16", f"-ngl 99 -np 2 -fa on {args}", options.bin, floor, more=more)

    return context_on(folder, "gpu0", options.headroom, describe, lambda _: under_floor(clear), lambda _: str(clear))


def split(folder, options):
    layers = 16
    with pytest.MonkeyPatch.context() as patch:
        bin = FakeCards(folder, patch).follow_workers(1024 + 60, 1024 + 34)
        patch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{REPOSITORY}")
        args = "-ngl 99 -ts 1,1 -np 16 -kvu -fa on -ub 128 -c 1024"
        write_rig(folder, f"tiny?layers={layers}", args, bin, 1024, ["5060", "3060"])
        found = tune(folder, "--for=split", "--headroom=8MiB")
        print(f"  tune: {found['args']} in {found['boots']} boots")
        with open_rig("r", folder / "rigs.toml") as rig:
            splits = [f"{first},{layers + 1 - first}" for first in range(1, layers + 1)]
            scans = {each: scan(rig, ["-ts", each], found["context"], under_floor(1024 + 8)) for each in splits}
            best, boots = max(scans, key=lambda each: scans[each][0]), sum(boots for _, boots in scans.values())
            held = {each: context for each, (context, _) in scans.items() if context}
            print(f"  all {len(splits)} splits, from that context up, in {boots} boots: {held}; the others breach")
            fit_params(rig, leaving(52, 26), under_floor(1024 + 8), ("-c", "-ts", "-ngl"))
    return best in found["args"] and 3 * found["boots"] <= boots


def simulate(speeds, bias, disturbed, rng):
    """Entrant 0 is today's. Returns the one for which a gain is claimed, and the boots."""
    boots, level = 0, 0.0

    def sample(entrant, label):
        nonlocal boots, level
        boots, level = boots + 1, level + rng.normal(-0.005, 0.01) * disturbed
        loss = rng.uniform(0.5, 0.8) if disturbed and rng.random() < 0.05 else 1
        return 1 / (speeds[entrant] * loss * math.exp(level + rng.normal(0, bias)))

    terms = Terms(max_pairs=MOST_PAIRS)
    winner = screen(0, range(1, len(speeds)), sample, terms.margin)
    ratio = winner and confirm(0, winner, sample, terms)
    return winner if ratio and ratio.verdict is Speed.FASTER else None, boots


def simulated(folder, options):
    rng, holds = np.random.default_rng(0), True
    print("| a boot's noise | planted gain | found | boots | gain claimed among equals | boots |")
    for bias, disturbed, gain in (
        (0.01, False, 0.1),
        (0.03, False, 0.1),
        (0.03, True, 0.2),
        (0.12, True, 0.2),
        (0.12, True, 0.5),
    ):
        best, same = (
            [simulate([1, 1, 1, top, 1, 1], bias, disturbed, rng) for _ in range(options.runs)] for top in (1 + gain, 1)
        )
        found, claimed = fmean(each == 3 for each, _ in best), fmean(each is not None for each, _ in same)
        boots = [f"{fmean(count for _, count in runs):.0f}" for runs in (best, same)]
        noise = f"{bias:.0%}{', drift, outliers' * disturbed}"
        print(f"| {noise} | {gain:.0%} | {found:.1%} | {boots[0]} | {claimed:.1%} | {boots[1]} |")
        holds &= claimed <= 0.05 and found >= 0.9
    return holds


def real_runs(folder, options, loss):
    """`--keep` does nothing to these requests. Every value but 2 loses the share `loss` of its speed."""
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", folder / "slower.so", HERE / "slower.c"], check=True)
    slowed = f'case " $* " in *" --keep 2 "*) ;; *) export LOSS={loss} LD_PRELOAD={folder}/slower.so;; esac\n'
    bin = wrapper_bin(folder / "bin", provision.builtin_bin(), slowed * bool(loss) + 'exec "$REAL" "$@"')
    write_rig(folder, "tiny", "-np 1 -c 1024", bin)
    for _ in range(options.real):
        found = tune(folder, "--for=speed", "--try=--keep 1|2|3", "--mix=128:32")
        print(f"  {found['boots']} boots: {found['summary']}", flush=True)
        yield found["args"]


def planted(folder, options):
    return fmean(args == ["--keep", "2"] for args in real_runs(folder, options, options.loss)) >= 0.9


def equal(folder, options):
    return fmean(map(bool, real_runs(folder, options, 0))) <= 0.05


def main():
    parts = {part.__name__: part for part in (context, card, split, simulated, planted, equal, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts)[:-1])
    parser.add_argument("--bin", default="~/llama-cuda", help="a CUDA build, for `gpu`")
    parser.add_argument("--runs", type=int, default=1000, help="simulated, for each figure")
    parser.add_argument("--real", type=int, default=20, help="runs on real boots")
    parser.add_argument(
        "--headroom", type=int, default=128, help="MiB, on the host or a real card; more on a machine that is in use"
    )
    parser.add_argument("--loss", type=float, default=0.5, help="of all values but the planted one")
    options, missed = parser.parse_args(), False
    for name in options.parts:
        with scratch() as folder:
            holds = parts[name](folder, options)
        print(f"{name}: {'met' if holds else 'MISSED'}", flush=True)
        missed |= not holds
    return missed


if __name__ == "__main__":
    sys.exit(main())
