"""`--rig-resume`: an earlier pass stands only where nothing that it rested on has changed."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, RigFault, Verdict
from pytest_rig.hosts.identity import file_identities
from pytest_rig.plan.launch import Request, fingerprint, resolve
from pytest_rig.record.folder import folder_of, read_record
from pytest_rig.record.model import BootRecord, LaunchRecord, TestRecord
from pytest_rig.record.sources import Sources
from pytest_rig.runtime.session import RigSession

_NO_BEARING = {"cells", "variants", "description", "extends", "production", "notify", "timeouts", "known_failures"}


def basis(rig: RigConfig, seed: int, files: Mapping[str, str | None], launches: Iterable[LaunchRecord]) -> str:
    """Of the seed, the test's files, the rig's sizes, bars and expectations, and the launches that the test used."""
    used = [
        [
            resolve(rig, Request(each.variant, each.cell)).key,
            rig.variants.get(each.variant),
            rig.cells.get(each.cell or ""),
        ]
        for each in launches
    ]
    settings = [rig.model_dump(exclude=_NO_BEARING), used]
    variables = {name: os.environ.get(name) for name in re.findall(r"\$\{(\w+)", str(settings))}
    return fingerprint([version("pytest-rig"), seed, files, settings, variables])


class PreviousRun:
    def __init__(self, run: Path) -> None:
        self.folder, self.record = folder_of(run).resolve(), read_record(run)
        self._passes = {test.id: test for test in self.record.tests if test.verdict is Verdict.PASS and test.basis}

    def carry(self, test_id: str, file: Path, seed: int, sources: Sources, session: RigSession) -> TestRecord | None:
        """A test that booted nothing, or whose binaries are not known, is always run again."""
        test = self._passes.get(test_id)
        if test is None or test.rig not in self.record.rigs:
            return None
        boots = test.rested_on or [self.record.rigs[test.rig].launches[number - 1] for number in test.boots]
        try:
            if not boots or basis(session.config, seed, sources.around(file), test.launches) != test.basis:
                return None
        except InputError:
            return None
        if not sources.are_unchanged(test.sources):
            return None
        session.inspect()
        if not all(self._unchanged(boot, session) for boot in boots):
            return None
        origin = test.carried_from or str(self.folder)
        steps = [step.model_copy(update={"attachments": []}) for step in test.steps]
        notes = list(dict.fromkeys([f"carried over from {origin}", *test.notes]))
        changes = {"carried_from": origin, "rested_on": boots, "steps": steps, "notes": notes}
        return test.model_copy(update=changes | {"attachments": [], "boots": []})

    @staticmethod
    def _unchanged(boot: BootRecord, session: RigSession) -> bool:
        if not boot.files or not boot.model:
            return False
        files: dict[str | None, dict[str, str | None]] = collections.defaultdict(dict)
        for loaded in boot.files.values():
            files[loaded["host"]] |= loaded["sha256"]
        hosts, inputs = session.hosts, [boot.model, *boot.inputs]
        try:
            found = file_identities(hosts.links[session.config.server.host], [each["path"] for each in inputs])
            return found == inputs and all(
                None not in digests.values()
                and hosts.links[host].agent.digests(paths=list(digests)) == list(digests.values())
                for host, digests in files.items()
            )
        except (RigFault, KeyError):
            return False
