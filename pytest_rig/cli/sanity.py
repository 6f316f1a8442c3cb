"""Run the production sanity check against a server's URL.

It sends a cold request, the same again, and a unique probe. Nothing is started, stopped, locked or erased.
"""

from __future__ import annotations

import argparse
import math
import os
import secrets
import tempfile
from pathlib import Path

from pytest_rig.checks.cache.sanity import sanity
from pytest_rig.config.bars import near
from pytest_rig.config.rig import RigConfig, ServerProcess
from pytest_rig.core.outcomes import InputError, Verdict, worst
from pytest_rig.hosts import Hosts
from pytest_rig.judge.bars import rule
from pytest_rig.judge.results import Result
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.report.digest import printable
from pytest_rig.runtime.boot import attach
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.server import Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server; its key is read from LLAMA_API_KEY")
    parser.add_argument("--reference", type=float, metavar="T/S", help="the probe's usual prefill rate")
    parser.add_argument(
        "--below", type=float, default=20, metavar="PERCENT", help="how far under that it may be; default: 20"
    )


def run(args: argparse.Namespace) -> int:
    """Check the server, and print its metrics, findings and verdict. Returns 1 unless it passes."""
    if not args.url.startswith(("http://", "https://")):
        raise InputError(f"{args.url!r} is not a URL; write it like http://127.0.0.1:8080")
    is_reference_valid = args.reference is None or 0 < args.reference < math.inf
    if not is_reference_valid or not 0 <= args.below <= 100:
        raise InputError("--reference is a rate above 0, and --below a percentage from 0 to 100")

    result = _check_server(args.url)
    bars = {}
    if args.reference is not None:
        bars["probe_prefill_rate"] = near(args.reference, below=args.below / 100)
    _, findings = rule(result, bars, {})
    verdict = worst([Verdict.PASS, *(finding.verdict for finding in findings)])

    for name, metric in result.metrics.items():
        print(printable(f"{name:<20}{metric.value:>10.4g} {metric.unit}"))
    for finding in findings:
        print(printable(str(finding)))
    print(f"verdict: {verdict}")
    return 0 if verdict is Verdict.PASS else 1


def _check_server(url: str) -> Result:
    """Run the sanity check on a rig that has nothing but this attached server. No log of it is kept."""
    rig = RigConfig(server=ServerProcess(url=url, api_key=os.environ.get("LLAMA_API_KEY")))
    launch = resolve(rig, Request())
    with tempfile.TemporaryDirectory() as scratch:
        deployment = attach(Hosts(rig, Path(scratch)), launch)
        context = TestContext("sanity", secrets.randbits(32), Path(scratch), 0)
        return sanity(Server(deployment, launch, context, set()))
