"""Say who holds a rig, whether a restore is unfinished, and which build is trusted.

Without --rig, it takes the rigs on this machine.
"""

from __future__ import annotations

import argparse
import json
import sys

from pytest_rig.agent.wire import Json
from pytest_rig.cli.rig_options import add_rig_options, hosts_of, rigs_of
from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, Release, RigFault
from pytest_rig.core.runs_folder import RUNS
from pytest_rig.report.digest import printable
from pytest_rig.runtime.lease import lock_keys
from pytest_rig.runtime.preflight import connect, raise_problems
from pytest_rig.tools.upgrade import log
from pytest_rig.tools.upgrade.switching import LinkState, link_states
from pytest_rig.tools.upgrade.trust import host_key, show_time

_STATE_TEXTS = {
    "free": "free",
    "held": "held by {holder}",
    "unfinished": "left unfinished by {holder}; that user must run `pytest-rig recover`",
    "unknown": "unknown: {holder}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _locks(rig: RigConfig) -> list[Json]:
    """Return the `host`, `key`, `state` and `holder` of each of a rig's locks. If it cannot be asked, one says why.

    On a host that has the rig's `upgrade.link`, each also has that host's `build`.
    """
    locks = []
    with hosts_of(rig) as hosts:
        try:
            raise_problems(connect(hosts))
            states = {}
            try:
                states = link_states(hosts)
            except InputError as error:  # the locks can still be shown
                print(printable(f"pytest-rig: {error}"), file=sys.stderr)
            for host, link in hosts.links.items():
                build = {"build": _build(states[host], host)} if host in states else {}
                for lock in link.agent.status(keys=lock_keys(hosts, host)):
                    locks.append({"host": host, **lock, **build})
        except RigFault as fault:
            return [{"host": None, "key": "", "state": "unknown", "holder": fault.finding.message}]
    return locks


def _build(state: LinkState, host: str | None) -> Json:
    """Return where a host's link leads, and which build was last put there."""
    build: Json = {"link": state.path, "target": state.target, "trusted": None, "is_unsettled": bool(state.undone)}
    if last := state.trusted:
        build["trusted"] = {"name": last.new.name, "since": last.at, "run": last.new.run}
        build["is_as_trusted"] = last.new.targets.get(host_key(host)) == state.target
        build["previous"] = None if last.is_rollback else last.old.name
    return build


def _build_text(build: Json) -> str:
    """Return what `_build` has found, in words."""
    if build["target"] is None:
        return f"{build['link']} is no symbolic link"
    if build["is_unsettled"]:
        return "a switch was cut short, so the hosts may be on different builds; run `pytest-rig recover`"
    leads = f"{build['link']} leads to {build['target']}"
    trusted = build["trusted"]
    if trusted is None:
        return f"{leads}; no upgrade has switched it yet"
    text = f"trusts {trusted['name']} since {show_time(trusted['since'])}"
    if not build["is_as_trusted"]:
        return f"{text}, but {leads}, which no upgrade has put there"
    if build["previous"] is None:
        return f"{text}, when it was rolled back"
    return f"{text}; `pytest-rig rollback` returns to {build['previous']}"


def _build_lines(rig: RigConfig, locks: list[Json]) -> list[str]:
    """Return a line for the trusted build, or one for each host if they differ. With no link, the last that passed."""
    texts = {lock["host"]: _build_text(lock["build"]) for lock in locks if "build" in lock}
    if len(set(texts.values())) > 1:
        return [f"{rig.name} on {host or 'this machine'}: {text}" for host, text in texts.items()]
    if texts:
        return [f"{rig.name}: {texts.popitem()[1]}"]
    for entry in reversed(log.entries_in(rig.file.parent / RUNS)):
        if entry.rig == rig.name and entry.key and log.verdict_now(entry) is Release.DEPLOY:
            return [f"{rig.name}: trusts {entry.new}, which passed on {show_time(entry.at)}; deploying it is up to you"]
    return []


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
    rigs = {rig.name: rig for rig in rigs_of(args, default_local=True)}
    locks_by_rig = {name: _locks(rig) for name, rig in rigs.items()}
    if args.json:
        print(json.dumps(locks_by_rig, indent=2))
    status = 0
    for name, locks in locks_by_rig.items():
        for lock in locks:
            if not args.json:
                print(printable(_line(name, lock)))
            if args.rig and lock["state"] == "unknown":
                status = 1
        if not args.json:
            for line in _build_lines(rigs[name], locks):
                print(printable(line))
    return status
