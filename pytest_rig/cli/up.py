"""Hold a launch under the floor and the lock, for work by hand.

Production is stopped as for a run. Ctrl-C, SIGTERM or a fault ends the launch and gives the rig back.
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

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser, binaries=True)
    parser.add_argument("--variant", default=CANDIDATE, help="default: candidate")
    parser.add_argument("--cell")
    parser.add_argument("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the logs; default: a new folder in rig-runs/up/")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep the rig from being given back
        print(printable(text), file=sys.stderr, flush=True)


def _serve(rig: Rig, request: Request) -> None:
    """Ends only by an interrupt or a fault."""
    deployment = rig.serve(rig.resolve(request)).deployment
    for name, process in deployment.processes.items():
        _say(f"{name}: pid {process.pid}" + (f", {deployment.endpoints[name]}" if name in deployment.endpoints else ""))
    for note in (*rig.session.lease.notes, *deployment.notes, f"logs: {deployment.folder}"):
        _say(note)
    _say("ready; Ctrl-C gives the rig back")
    print(deployment.client.url, flush=True)
    while True:
        watch.check(deployment)
        time.sleep(0.1)


def run(args: argparse.Namespace) -> int:
    rig, *others = rigs_of(args)
    if others:
        raise InputError("`up` holds one rig; name only one in --rig")
    if rig.server.attached:
        raise InputError(f"{rig.where('server.url')}: the server is attached, so there is nothing to start")
    request = Request(args.variant, args.cell)
    resolve(rig, request)
    for number in _ENDINGS:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup means what it says
            signal.signal(number, signal.default_int_handler)
    secrets, said = Secrets(), set[str]()
    secrets.learn(rig.model_dump())

    def report(fault: RigFault) -> None:
        if str(fault) not in said:
            said.add(str(fault))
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
    return int(bool(said))
