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
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.llama import programs
from pytest_rig.plan import commands
from pytest_rig.plan.launch import Launch, ProcessPlan, Request, resolve, variants_of
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import read_record
from pytest_rig.record.model import TestRecord
from pytest_rig.report.digest import duration

_RUNS_READ = 20
_RAN_TO_THE_END = (Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.KNOWN_FAILURE, Verdict.SKIPPED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", help="only this variant")
    parser.add_argument("--cell", help="only this cell")
    parser.add_argument("-m", dest="markers", metavar="EXPRESSION", help="count the boots of these tests only")
    parser.add_argument("--gate", "--rig-gate", metavar="NAME", help="count those of this gate and all that it needs")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="earlier runs, for the time; default: rig-runs")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _placeholder_binding(process: ProcessPlan) -> commands.Binding:
    """A binding in which what only the host could say stands in angle brackets."""
    is_local = process.host is None
    names = programs.WORKER if process.flags.worker else programs.SERVER
    present = [name for name in names if is_local and Path(process.bin, name).exists()]
    name = (present or names)[0]
    subcommand = None
    if getattr(process.config, "program", None) == "llama serve":
        name, subcommand = "llama", "serve"

    address = commands.LOOPBACK
    if process.is_away_from_server:
        address = commands.remote_address(process) or f"<address of {process.name}>"

    gpu_env = {}
    if process.config.gpu or not process.config.memory:
        uuids = [gpu if gpu.startswith("GPU-") else f"<UUID of {gpu}>" for gpu in process.config.gpu]
        if process.config.gpu == ("all",):
            uuids = ["<all cards, in CUDA's order>"]
        gpu_env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)

    return commands.Binding(
        program=f"<{name} in {process.image}>" if process.image else posixpath.join(process.bin, name),
        address=address,
        port=str(commands.fixed_port(process) or f"<port of {process.name}>"),
        scratch="<scratch>",
        subcommand=subcommand,
        gpu_env=gpu_env,
        home=str(Path.home()) if is_local else "~",
    )


def _describe_launch(launch: Launch) -> dict[str, Any]:
    """A launch's variant, cell and commands, with secrets masked. The workers come first."""
    found = []
    endpoints = {}
    for worker in launch.workers:
        if worker.attached:
            endpoints[worker.name] = worker.endpoint
        else:
            binding = _placeholder_binding(worker)
            endpoints[worker.name] = f"{binding.address}:{binding.port}"
            found.append(commands.worker_command(worker, binding))
    if not launch.server.attached:
        found.append(commands.server_command(launch, _placeholder_binding(launch.server), endpoints))
    secrets = Secrets()
    secrets.learn(launch.rig.model_dump())
    processes = [dataclasses.asdict(command.masked(secrets)) for command in found]
    described = {"variant": launch.variant, "cell": launch.cell, "processes": processes}
    if launch.missing_download:
        described["missing_download"] = launch.missing_download
    return described


def _collect_tests(rig: RigConfig, args: argparse.Namespace) -> list[dict[str, Any]] | None:
    """Have pytest collect rigtests/, and return its manifest's entries. None where there is no such folder."""
    tests = rig.file.parent / "rigtests"
    if not tests.is_dir():
        return None
    argv = [sys.executable, "-m", "pytest", str(tests), "--collect-only", "-q", "-p", "no:cacheprovider"]
    argv += [f"--rig={rig.name}", f"--rig-config={rig.file}"]
    for variant in (BASELINE, CANDIDATE):
        if path := getattr(args, variant):
            argv.append(f"--rig-{variant}={path}")
    if args.gate:
        argv.append(f"--rig-gate={args.gate}")
    if args.markers:
        argv += ["-m", args.markers]
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "manifest.json")
        done = subprocess.run([*argv, f"--rig-manifest={manifest}"], capture_output=True, text=True)
        if done.returncode not in (0, 5):  # 5: no test was selected
            raise InputError(done.stderr.strip().removeprefix("ERROR: ") or f"{tests}: {done.stdout[-2000:]}")
        return list(json.loads(manifest.read_text(encoding="utf-8"))["selected"])


def _earlier_seconds(rig: RigConfig, runs: Path) -> dict[str, list[float]]:
    """How long each test took in the last runs, where it ran to its end. By test name."""
    seconds = collections.defaultdict(list)
    records = sorted(runs.glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime)
    for path in records[-_RUNS_READ:]:
        with contextlib.suppress(InputError):
            for test in read_record(path).tests_of(rig.name):
                if test.verdict in _RAN_TO_THE_END and not test.carried_from:
                    seconds[test.name].append(test.seconds)
    return seconds


def _expected_time(rig: RigConfig, entries: list[dict[str, Any]], runs: Path) -> dict[str, Any]:
    """The sum of each test's median time in earlier runs, and how many tests have no such time."""
    earlier = _earlier_seconds(rig, runs)
    entries = [entry for entry in entries if not entry["skipped"]]
    known = []
    for entry in entries:
        test = TestRecord.model_validate(entry["test"])
        if entry.get("seconds"):  # the rig says how long it runs, as for a soak
            known.append(entry["seconds"])
        elif test.name in earlier:
            known.append(median(earlier[test.name]))
    return {
        "seconds": round(sum(known), 1) if known else None,
        "tests": len(entries),
        "never_run": len(entries) - len(known),
    }


def _expected_boots(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The boots that these tests cause, in order, each with the ids of the tests that use it."""
    shared = [entry for entry in entries if entry["shares_boots"] and entry["boots"]]
    if not any(len(entry["boots"]) > 1 for entry in shared):  # there is no baseline
        shared = []
    boots: list[dict[str, Any]] = []
    if shared:
        sides = {boot["variant"]: boot for entry in shared for boot in entry["boots"]}
        old, new = sides[BASELINE], sides[CANDIDATE]
        boots += [_shared_boot(old, shared), _shared_boot(new, shared)]
    for entry in entries:
        if shared and entry["shares_boots"]:
            if entry is shared[0]:
                boots += [_shared_boot(new, shared), _shared_boot(old, shared)]
            continue
        live = boots[-1] if boots and not entry["fresh"] else None
        live_key = live["key"] if live else None
        # A test that needs several launches begins with the one that is alive.
        for wanted in sorted(entry["boots"], key=lambda boot: boot["key"] != live_key):
            reusable = []
            if entry["any_boot"]:
                reusable = [boot for boot in boots if boot["key"] == wanted["key"]]
            elif live and wanted["key"] == live_key:
                reusable = [live]
            if reusable:
                reusable[-1]["tests"].append(entry["test"]["id"])
            else:
                boots.append(wanted | {"tests": [entry["test"]["id"]]})
    return boots


def _shared_boot(launch: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Any]:
    return launch | {"tests": [entry["test"]["id"] for entry in entries]}


def _plan(rig: RigConfig, args: argparse.Namespace) -> dict[str, Any]:
    """All that is printed about one rig, as JSON."""
    variants = [args.variant] if args.variant else variants_of(rig)
    cells = [args.cell] if args.cell else [None, *rig.cells]
    launches = [resolve(rig, Request(variant, cell)) for cell in cells for variant in variants]
    pairs_in_first_cell = itertools.combinations(launches[: len(variants)], 2)
    entries = _collect_tests(rig, args)
    return {
        "rig": rig.name,
        "launches": [_describe_launch(launch) for launch in launches],
        "twins": [[one.variant, other.variant] for one, other in pairs_in_first_cell if one.is_twin_of(other)],
        "boots": None if entries is None else _expected_boots(entries),
        "time": None if entries is None else _expected_time(rig, entries, args.runs or rig.file.parent / RUNS),
    }


def _label(launch: dict[str, Any]) -> str:
    return f"{launch['variant']}, cell {launch['cell']}" if launch["cell"] else str(launch["variant"])


def _show(plan: dict[str, Any]) -> None:
    """Print a plan as commands under shell comments."""
    print(f"# rig {plan['rig']}")
    for launch in plan["launches"]:
        print(f"\n## {_label(launch)}")
        if "missing_download" in launch:
            print(f"# {launch['missing_download']}")
        for process in launch["processes"]:
            command = commands.Command(**process)
            print(f"# {command.process}, on {command.host or 'this machine'}\n{command}")
    for one, other in plan["twins"]:
        print(f"\n# A/A: {one} and {other} have the same binaries, arguments and environment")
    if plan["boots"] is not None:
        _show_boots(plan["boots"])
        _show_time(plan["time"])


def _show_boots(boots: list[dict[str, Any]]) -> None:
    print(f"\n## {len(boots)} boots, besides those of tests that choose their launches as they go")
    for number, boot in enumerate(boots, 1):
        functions = dict.fromkeys(test_id.rpartition("::")[2].partition("[")[0] for test_id in boot["tests"])
        print(f"# {number:>2}. {_label(boot)}: {', '.join(functions)}")


def _show_time(time: dict[str, Any]) -> None:
    if time["seconds"] is None:
        print("\n## no earlier run tells how long it takes")
        return
    line = f"about {duration(time['seconds'])}, going by earlier runs"
    if time["never_run"]:
        line += f", and {time['never_run']} of the {time['tests']} tests have not run yet"
    print(f"\n## {line}")


def run(args: argparse.Namespace) -> int:
    plans = [_plan(rig, args) for rig in rigs_of(args, fetch=False)]
    if args.json:
        print(json.dumps(plans[0] if len(plans) == 1 else plans, indent=2))
    else:
        for plan in plans:
            _show(plan)
    return 0
