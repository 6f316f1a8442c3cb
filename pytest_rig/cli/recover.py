"""Finish an interrupted run's clean-up: end its processes, settle its switch, and restore production.

Without --rig, it takes the rigs on this machine. With nothing to do, it does nothing.
"""

from __future__ import annotations

import argparse
import sys

from pytest_rig.cli.rig_options import add_rig_options, duration, hosts_of, rigs_of
from pytest_rig.core.outcomes import Cause, InputError, RigFault
from pytest_rig.report.digest import printable
from pytest_rig.tools.upgrade.switching import holding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument(
        "--wait", type=duration, default=5, metavar="DURATION", help="wait this long for a run or clean-up under way"
    )
    parser.add_argument(
        "--forget", action="store_true", help="drop a restore that cannot succeed; production stays down"
    )


def run(args: argparse.Namespace) -> int:
    """Take and release each rig's locks, which finishes what their last holder left. Returns 1 if any rig fails."""
    failed = False
    for rig in rigs_of(args, default_local=True):
        with hosts_of(rig) as hosts:
            try:
                with holding(hosts, args.wait, print, forget=args.forget) as lease:
                    pass
                if lease.problems:
                    raise RigFault(*lease.problems)
            except InputError as error:  # about its link; the other rigs must still be recovered
                print(printable(f"{rig.name}: {error}"), file=sys.stderr)
                failed = True
                continue
            except RigFault as fault:
                # rigs.toml may describe rigs whose GPUs are in other machines. That is an error only if one was named.
                if args.rig or fault.finding.cause is not Cause.FLOOR_UNMEASURABLE:
                    print(printable(hosts.secrets.hide(f"{rig.name}: {fault}")), file=sys.stderr)
                    failed = True
                continue
        done = "; ".join(lease.notes) or "nothing to recover"
        print(printable(f"{rig.name}: {done}"))
    return 1 if failed else 0
