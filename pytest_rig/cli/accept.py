"""Accept findings of a release, and decide it again from its record.

Each is accepted at its size, and for that pair of builds only. With no KEY, all that are a trade are accepted: a loss
of speed or quality, a cost, a changed reply. A crash or corrupt output must be named by its key.
"""

from __future__ import annotations

import argparse
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_rig.config.fields import suggest
from pytest_rig.config.load import nearest_config
from pytest_rig.core.outcomes import InputError
from pytest_rig.decision.acceptance import Accepted, apply_accepted, can_be_accepted, is_a_trade, pair_of_builds
from pytest_rig.decision.accepted_file import FILE_NAME, add_accepted
from pytest_rig.decision.account import decide_again
from pytest_rig.decision.release import decide, unexcused
from pytest_rig.record.contents import RECORD
from pytest_rig.record.folder import folder_of, read_record, try_lock, write_atomically
from pytest_rig.record.model import BootRecord, RunRecord
from pytest_rig.report import terminal, write_reports
from pytest_rig.report.digest import first_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the folder of a run of gate_release")
    parser.add_argument("keys", nargs="*", default=[], metavar="KEY", help="accept only the findings with these keys")
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"the rigs.toml beside which {FILE_NAME} is kept")


def run(args: argparse.Namespace) -> int:
    """Returns 0 if the verdict is now "deploy"."""
    config = args.config or nearest_config()
    if not config.is_file():
        raise InputError(f"{config}: does not exist; run this beside rigs.toml, or name that with --config")
    folder = folder_of(args.folder)
    read_record(args.folder)  # so that a folder which holds no run gets its own message
    with try_lock(folder) as is_locked:
        if not is_locked:
            raise InputError(f"{folder}: this run is still going on")
        record = read_record(args.folder)
        entries = _chosen(record, args.keys)
        file = config.with_name(FILE_NAME)
        add_accepted(file, entries)

        for test in record.tests:
            apply_accepted(test, entries, _boots(record, test.rig))
        decide_again(record)
        write_atomically(folder / RECORD, record.model_dump_json(indent=1) + "\n")
        if unwritten := write_reports(record, folder):
            raise InputError("; ".join(unwritten))

    for key, message in dict.fromkeys((entry.key, first_line(entry.message)) for entry in entries):
        print(printable(f"accepted {key}: {message}"))
    print(f"kept in {file}\n")
    print(terminal.summary(record, folder, width=shutil.get_terminal_size().columns, colour=False), end="")
    return 0 if record.succeeded else 1


def _boots(record: RunRecord, rig: str) -> list[BootRecord]:
    """The boots on which the rig's results rest. A resumed run may have booted a side only in the run before it."""
    carried = [boot for test in record.tests_of(rig) for boot in test.rested_on]
    return [*record.rigs[rig].launches, *carried]


def _chosen(record: RunRecord, keys: Sequence[str]) -> list[Accepted]:
    """The entries for the findings that the user means. Raises InputError if there is none."""
    releases = [name for name, rig in record.rigs.items() if rig.release]
    if not releases:
        raise InputError("this run has no verdict on deploying; make one with --rig-gate=gate_release")

    chosen = []
    others = []
    for rig in releases:
        for test in decide(record, rig).worse:
            builds = pair_of_builds(_boots(record, rig), on_stand_in=test.stand_in)
            for finding in filter(can_be_accepted, unexcused(test)):
                if not finding.key or builds is None:
                    raise InputError("this run does not say which builds had which findings; run it again")
                is_wanted = finding.key in keys if keys else is_a_trade(finding)
                if is_wanted:
                    facts = finding.model_dump(include={"cause", "process", "key", "size", "message"})
                    chosen.append(Accepted(rig=rig, builds=builds, test=test.name, **facts))
                else:
                    others.append(finding.key)

    known = [*(entry.key for entry in chosen), *others]
    if not known:
        raise InputError("this run has no finding that blocks the release and can be accepted")
    for key in keys:
        if key not in known:
            raise InputError(f"no finding that blocks the release has the key {key!r}; {suggest(key, known, 'keys')}")
    if not chosen:
        named = shlex.join(dict.fromkeys(others))
        raise InputError(f"what blocks is a crash or a wrong result; to accept that, name its key: {named}")
    return chosen
