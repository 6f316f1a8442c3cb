"""Print every process's host, argv and environment, and the boots and the time that a run takes.

It starts nothing and needs no hardware: what only a host can say stands in angle brackets.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import posixpath
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from pytest_rig.agent.secrets import Secrets
from pytest_rig.cli.rig_options import add_rig_options, rigs_of
from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.core.outcomes import InputError, Verdict
from pytest_rig.llama import programs
from pytest_rig.plan import commands
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve, variants_of
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import TestRecord
from pytest_rig.report.digest import duration

_RUNS_READ = 20
_CAME_THROUGH = (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE, Verdict.SKIPPED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", help="only this variant")
    parser.add_argument("--cell", help="only this cell")
    parser.add_argument("-m", dest="markers", metavar="EXPRESSION", help="count the boots of these tests only")
    parser.add_argument("--gate", "--rig-gate", metavar="NAME", help="count those of this gate and all that it needs")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="earlier runs, for the time; default: rig-runs")
    parser.add_argument("--json", action="store_true")


def _binding(rig: RigConfig, process: ProcessPlan) -> commands.Binding:
    config, here = process.config, process.host is None
    names = programs.WORKER if process.flags.worker else programs.SERVER
    name = next((name for name in names if here and Path(process.bin, name).exists()), names[0])
    address = commands.LOOPBACK if process.host == rig.server.host else f"<address of {process.name}>"
    uuids = ",".join(gpu if gpu.startswith("GPU-") else f"<UUID of {gpu}>" for gpu in config.gpu)
    return commands.Binding(
        program=f"<{name} in {process.image}>" if process.image else posixpath.join(process.bin, name),
        address=commands.wanted_address(process) or address,
        port=str(commands.wanted_port(process) or f"<port of {process.name}>"),
        scratch="<scratch>",
        gpu_env={"CUDA_VISIBLE_DEVICES": uuids} if config.gpu or not config.memory else {},
        home=str(Path.home()) if here else "~",
    )


def _commands(launch: Launch) -> list[commands.Command]:
    found, endpoints = [], {}
    for worker in launch.workers:
        binding = None if worker.attached else _binding(launch.rig, worker)
        endpoints[worker.name] = f"{binding.address}:{binding.port}" if binding else worker.endpoint
        found += [commands.worker_command(worker, binding)] if binding else []
    if not launch.server.attached:
        found.append(commands.server_command(launch, _binding(launch.rig, launch.server), endpoints))
    secrets = Secrets()
    return [command.masked(secrets) for command in found]


def _tests(rig: RigConfig, args: argparse.Namespace) -> list[dict[str, Any]] | None:
    """Those in rigtests/, with what their markers say. None where there are no such tests."""
    tests = rig.file.parent / "rigtests"
    if not tests.is_dir():
        return None
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "manifest.json")
        argv = [sys.executable, "-m", "pytest", str(tests), "--collect-only", "-q", "-p", "no:cacheprovider"]
        argv += [f"--rig={rig.name}", f"--rig-config={rig.file}", f"--rig-manifest={manifest}"]
        argv += [f"--rig-{name}={path}" for name in (BASELINE, CANDIDATE) if (path := getattr(args, name))]
        argv += [f"--rig-gate={args.gate}"] if args.gate else []
        done = subprocess.run(argv + (["-m", args.markers] if args.markers else []), capture_output=True, text=True)
        if done.returncode not in (0, 5):
            raise InputError(done.stderr.strip().removeprefix("ERROR: ") or f"{tests}: {done.stdout[-2000:]}")
        return list(json.loads(manifest.read_text(encoding="utf-8"))["selected"])


def _time(rig: RigConfig, entries: list[dict[str, Any]], runs: Path) -> dict[str, Any]:
    """Each test's median in the last runs that it came through. A soak takes as long as it is told to."""
    seconds = collections.defaultdict(list)
    paths = sorted(runs.glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime)
    for path in paths[-_RUNS_READ:]:
        with contextlib.suppress(InputError):
            for test in read_record(path).tests_of(rig.name):
                if test.verdict in _CAME_THROUGH and not test.carried_from:
                    seconds[test.name].append(test.seconds)
    tests = [TestRecord.model_validate(entry["test"]) for entry in entries if not entry["skipped"]]
    seconds |= {test.name: [rig.soak.duration] for test in tests if "gate_soak" in test.gates and rig.soak.duration}
    known = [median(seconds[test.name]) for test in tests if seconds[test.name]]
    return {
        "seconds": round(sum(known), 1) if known else None,
        "tests": len(tests),
        "never_run": len(tests) - len(known),
    }


def _boots(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    boots: list[dict[str, Any]] = []
    for entry in entries:
        live = boots[-1]["key"] if boots and not entry["fresh"] else None
        for boot in sorted(entry["boots"], key=lambda boot: boot["key"] != live):
            usable = reversed(boots) if entry["any_boot"] else boots[-1:] if boot["key"] == live else ()
            if not (used := next((each for each in usable if each["key"] == boot["key"]), None)):
                boots.append(used := boot | {"tests": []})
            used["tests"].append(entry["test"]["id"])
    return boots


def _plan(rig: RigConfig, args: argparse.Namespace) -> dict[str, Any]:
    variants = [args.variant] if args.variant else variants_of(rig)
    cells = [args.cell] if args.cell else [None, *rig.cells]
    launches = [resolve(rig, Request(variant, cell)) for cell in cells for variant in variants]
    pairs, entries = itertools.combinations(launches[: len(variants)], 2), _tests(rig, args)
    return {
        "rig": rig.name,
        "launches": [
            {"variant": each.variant, "cell": each.cell, "processes": list(map(dataclasses.asdict, _commands(each)))}
            for each in launches
        ],
        "twins": [[one.variant, other.variant] for one, other in pairs if one.is_twin_of(other)],
        "boots": None if entries is None else _boots(entries),
        "time": None if entries is None else _time(rig, entries, args.runs or rig.file.parent / "rig-runs"),
    }


def _label(launch: dict[str, Any]) -> str:
    return str(launch["variant"]) + (f", cell {launch['cell']}" if launch["cell"] else "")


def _show(plan: dict[str, Any]) -> None:
    print(f"# rig {plan['rig']}")
    for launch in plan["launches"]:
        print(f"\n## {_label(launch)}")
        for command in (commands.Command(**process) for process in launch["processes"]):
            print(f"# {command.process}, on {command.host or 'this machine'}\n{command}")
    for one, other in plan["twins"]:
        print(f"\n# A/A: {one} and {other} have the same binaries, arguments and environment")
    if plan["boots"] is not None:
        print(f"\n## {len(plan['boots'])} boots, besides those of tests that choose their launches as they go")
        for number, boot in enumerate(plan["boots"], 1):
            names = dict.fromkeys(test.rpartition("::")[2].partition("[")[0] for test in boot["tests"])
            print(f"# {number:>2}. {_label(boot)}: {', '.join(names)}")
        if (time := plan["time"])["seconds"] is None:
            print("\n## no earlier run tells how long it takes")
        else:
            more = f", and {time['never_run']} of the {time['tests']} tests have not run yet" * bool(time["never_run"])
            print(f"\n## about {duration(time['seconds'])}, going by earlier runs{more}")


def run(args: argparse.Namespace) -> int:
    plans = [_plan(rig, args) for rig in rigs_of(args)]
    if args.json:
        print(json.dumps(plans[0] if len(plans) == 1 else plans, indent=2))
    else:
        for plan in plans:
            _show(plan)
    return 0
