"""Move production back to the build that it ran before the last `upgrade --switch`.

That build's files must be as they were when it was the baseline. Exits with 1 if production could not be moved.
"""

from __future__ import annotations

import argparse

from pytest_rig.cli.moving import interrupt_on_termination, move_production, note, one_rig
from pytest_rig.cli.rig_options import add_rig_options, duration
from pytest_rig.report.digest import printable
from pytest_rig.tools.upgrade import log
from pytest_rig.tools.upgrade.preparing import rollback_of
from pytest_rig.tools.upgrade.steps import Steps
from pytest_rig.tools.upgrade.switching import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument("--wait", type=duration, default=0, metavar="DURATION", help="queue this long for a busy rig")


def run(args: argparse.Namespace) -> int:
    interrupt_on_termination()
    rig = one_rig(args)
    switch, ending = move_production(rig, rollback_of, args.wait)
    has_moved = ending.outcome is not Outcome.WENT_BACK
    outcome = log.ROLLED_BACK if has_moved else "rollback failed"
    note(rig, log.Entry(rig=rig.name, old=switch.old.name, new=switch.new.name, key=switch.old.key, outcome=outcome))
    for label, text in Steps(rig).after_switch(switch, ending):
        print(printable(f"{label:<10} {text}"))
    return 0 if has_moved and not ending.alarm else 1
