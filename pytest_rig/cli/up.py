"""Hold a launch under the floor and the lock, for work by hand.

Production is stopped as for a run. Ctrl-C, SIGTERM or a fault ends the launch and gives the rig back.

The server's URL goes to stdout. The status is 0 after a signal, and 1 after a breached floor or a dead process. A
worker that freezes is not noticed, since no request is being watched.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time
from pathlib import Path

from pytest_rig.agent.secrets import Secrets
from pytest_rig.cli.rig_options import add_rig_options, duration, rigs_of
from pytest_rig.config.rig import CANDIDATE
from pytest_rig.core.outcomes import InputError, RigFault
from pytest_rig.plan.launch import Request, resolve
from pytest_rig.report.digest import printable
from pytest_rig.runtime import watch
from pytest_rig.runtime.rig import Rig
from pytest_rig.runtime.standalone import hold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", default=CANDIDATE, help="the variant to launch; default: candidate")
    parser.add_argument("--cell", help="the cell to launch")
    parser.add_argument("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the logs; default: a new folder in rig-runs/up/")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep the rig from being given back
        print(printable(text), file=sys.stderr, flush=True)


def _serve(rig: Rig, request: Request) -> None:
    """Boot the launch, print its URL, and watch it until an interrupt or a fault."""
    deployment = rig.serve(rig.resolve(request)).deployment
    for name, process in deployment.processes.items():
        line = f"{name}: pid {process.pid}"
        if name in deployment.endpoints:
            line += f", {deployment.endpoints[name]}"
        _say(line)
    for note in (*rig.session.lease.notes, *deployment.notes, f"logs: {deployment.folder}"):
        _say(note)
    _say("ready; Ctrl-C gives the rig back")
    print(deployment.client.url, flush=True)
    while True:
        watch.check(deployment)
        time.sleep(0.1)


def _treat_signals_as_ctrl_c() -> None:
    """Make SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt. Under nohup, SIGHUP stays ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def run(args: argparse.Namespace) -> int:
    """Hold one rig's launch. Returns 1 if it ended with a fault."""
    rig, *others = rigs_of(args)
    if others:
        raise InputError("`up` holds one rig; name only one in --rig")
    if rig.server.attached:
        raise InputError(f"{rig.where('server.url')}: the server is attached, so there is nothing to start")
    request = Request(args.variant, args.cell)
    resolve(rig, request)  # a mistake in rigs.toml is reported before a folder is made
    _treat_signals_as_ctrl_c()
    secrets = Secrets()
    secrets.learn(rig.model_dump())
    reported: set[str] = set()

    def report(fault: RigFault) -> None:
        """Print a fault once. `hold` raises it again when it gives the rig back."""
        if str(fault) not in reported:
            reported.add(str(fault))
            _say(secrets.hide(str(fault)))

    try:
        with hold(rig, request, args.out, wait=args.wait, say=_say) as held:
            try:
                _serve(held, request)
            except RigFault as fault:
                report(fault)  # now, and not after the restore
            except KeyboardInterrupt:
                _say("giving the rig back")
    except RigFault as fault:
        report(fault)
    return 1 if reported else 0
