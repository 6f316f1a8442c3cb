"""Say who holds a rig, and whether a restore is unfinished.

Without --rig: the rigs on this machine.
"""

from __future__ import annotations

import argparse
import json

from pytest_rig.agent.wire import Json
from pytest_rig.cli.rig_options import add_rig_options, hosts_of, rigs_of
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import RigFault
from pytest_rig.report.digest import printable
from pytest_rig.runtime.lease import lock_keys
from pytest_rig.runtime.preflight import connect, raise_problems

_STATE_TEXTS = {
    "free": "free",
    "held": "held by {holder}",
    "unfinished": "left unfinished by {holder}; that user must run `pytest-rig recover`",
    "unknown": "unknown: {holder}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument("--json", action="store_true")


def _locks(rig: RigConfig) -> list[Json]:
    """Return the `host`, `key`, `state` and `holder` of each of a rig's locks. If it cannot be asked, one says why."""
    locks = []
    with hosts_of(rig) as hosts:
        try:
            raise_problems(connect(hosts))
            for host, link in hosts.links.items():
                for lock in link.agent.status(keys=lock_keys(hosts, host)):
                    locks.append({"host": host, **lock})
        except RigFault as fault:
            return [{"host": None, "key": "", "state": "unknown", "holder": fault.finding.message}]
    return locks


def _line(rig_name: str, lock: Json) -> str:
    """Return a lock as "RIG (KEY) on HOST: STATE"."""
    subject = rig_name
    if lock["key"]:
        subject += f" ({lock['key']})"
    if lock["host"]:
        subject += f" on {lock['host']}"
    return f"{subject}: {_STATE_TEXTS[lock['state']].format_map(lock)}"


def run(args: argparse.Namespace) -> int:
    """Print the locks. Returns 1 if a rig that --rig names could not be asked."""
    locks_by_rig = {rig.name: _locks(rig) for rig in rigs_of(args, default_local=True)}
    if args.json:
        print(json.dumps(locks_by_rig, indent=2))
    status = 0
    for name, locks in locks_by_rig.items():
        for lock in locks:
            if not args.json:
                print(printable(_line(name, lock)))
            if args.rig and lock["state"] == "unknown":
                status = 1
    return status
