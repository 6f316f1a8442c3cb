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

_WORDS = {
    "free": "free",
    "held": "held by {holder}",
    "unfinished": "left unfinished by {holder}; that user must run `pytest-rig recover`",
    "unknown": "unknown: {holder}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument("--json", action="store_true")


def _locks(rig: RigConfig) -> list[Json]:
    with hosts_of(rig) as hosts:
        try:
            raise_problems(connect(hosts))
            answers = {host: link.agent.status(keys=lock_keys(hosts, host)) for host, link in hosts.links.items()}
        except RigFault as fault:
            return [{"host": None, "key": "", "state": "unknown", "holder": fault.finding.message}]
    return [{"host": host, **lock} for host, locks in answers.items() for lock in locks]


def run(args: argparse.Namespace) -> int:
    found = {rig.name: _locks(rig) for rig in rigs_of(args, default_local=True)}
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        for name, lock in ((name, lock) for name, locks in found.items() for lock in locks):
            what = " ".join(
                filter(None, [name, lock["key"] and f"({lock['key']})", lock["host"] and f"on {lock['host']}"])
            )
            print(printable(f"{what}: {_WORDS[lock['state']].format_map(lock)}"))
    return int(bool(args.rig) and any(lock["state"] == "unknown" for locks in found.values() for lock in locks))
