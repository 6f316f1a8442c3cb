"""Run the production sanity check against a server's URL.

Three requests: a cold one, the same again, and a unique probe. Nothing is started, stopped, locked or erased.
"""

from __future__ import annotations

import argparse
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
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.report.digest import printable
from pytest_rig.runtime.boot import attach
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.server import Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a key, if it needs one, is read from LLAMA_API_KEY")
    parser.add_argument("--reference", type=float, metavar="T/S", help="the probe's usual prefill rate")
    parser.add_argument("--below", type=float, default=20, metavar="PERCENT", help="how far under it may be (20)")


def run(args: argparse.Namespace) -> int:
    if not args.url.startswith(("http://", "https://")):
        raise InputError(f"{args.url!r} is not a URL; write it like http://127.0.0.1:8080")
    if not 0 <= args.below <= 100 or (args.reference is not None and not 0 < args.reference < float("inf")):
        raise InputError("--reference is a rate above 0, and --below a percentage from 0 to 100")
    rig = RigConfig(server=ServerProcess(url=args.url, api_key=os.environ.get("LLAMA_API_KEY")))
    with tempfile.TemporaryDirectory() as folder:
        hosts, launch = Hosts(rig, Path(folder)), resolve(rig, Request())
        deployment = attach(hosts, launch)
        result = sanity(Server(deployment, launch, TestContext("sanity", secrets.randbits(32), Path(folder), 0), set()))
    bars = {"probe_prefill_rate": near(args.reference, below=args.below / 100)} if args.reference else {}
    _, findings = rule(result, bars, {})
    lines = [f"{name:<20}{metric.value:>10.4g} {metric.unit}" for name, metric in result.metrics.items()]
    verdict = worst([Verdict.PASS, *(finding.verdict for finding in findings)])
    print(printable("\n".join([*lines, *map(str, findings), f"verdict: {verdict}"])))
    return int(verdict is not Verdict.PASS)
