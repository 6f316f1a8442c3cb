"""`--rig-resume`: an earlier pass is carried over only if nothing that it rested on has changed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from pytest_rig.config.rig import RigConfig
from pytest_rig.core.outcomes import InputError, RigFault, Verdict
from pytest_rig.hosts.identity import file_identities
from pytest_rig.plan.launch import Launch, Request, fingerprint, resolve
from pytest_rig.record.folder import folder_of, read_record
from pytest_rig.record.model import BootRecord, LaunchRecord, TestRecord
from pytest_rig.record.sources import Sources
from pytest_rig.runtime.session import RigSession

NOT_CARRIED = "not carried over: "
"""The start of the note that says why an earlier pass was run again."""

_NO_BEARING = {"cells", "variants", "description", "extends", "production", "notify", "timeouts", "known_failures"}
"""Keys of a rig on which no pass rests. Of its cells and variants, a pass rests only on those that it used."""

_MOST_NAMED = 3

Parts = dict[str, object]
"""The things that a pass rests on, each under the name by which a message calls it."""


def set_basis(test: TestRecord, file: Path, seed: int, sources: Sources, session: RigSession) -> None:
    """Write into the record of a test that has passed what its pass rests on. `file` is the test's own file."""
    launches = [session.boots[number - 1].launch for number in test.boots]
    with contextlib.suppress(RigFault):  # a host is lost, so the pass gets no basis and is never carried over
        parts = _settings(session.config, seed, sources.around(file), test.launches) | _targets(session, launches)
        test.basis = fingerprint(parts)
        test.basis_parts = _hints(parts)
        test.sources = sources.imported(file)


class PreviousRun:
    """The run that `--rig-resume` names."""

    def __init__(self, run: Path) -> None:
        self.folder = folder_of(run).resolve()
        self.record = read_record(run)
        self.refusals: dict[str, str] = {}
        """By test id, the note that says why `carry` did not carry an earlier pass over."""
        self._passes = {test.id: test for test in self.record.tests if test.verdict is Verdict.PASS}

    def carry(self, test_id: str, file: Path, seed: int, sources: Sources, session: RigSession) -> TestRecord | None:
        """Return the record of a test's earlier pass if it still stands. Otherwise return None, and see `refusals`."""
        test = self._passes.get(test_id)
        if test is None or test.rig not in self.record.rigs:
            if not any(each.rig == session.config.name for each in self._passes.values()):
                self.refusals[test_id] = f"{NOT_CARRIED}{self.folder} has no pass on rig {session.config.name}"
            return None

        boots = test.rested_on or [self.record.rigs[test.rig].launches[number - 1] for number in test.boots]
        try:
            reason = _why_never_carried(test, boots) or _what_has_changed(test, boots, file, seed, sources, session)
        except InputError as error:
            reason = f"its launch is no longer in the rig ({error})"
        if reason:
            self.refusals[test_id] = NOT_CARRIED + reason
            return None

        for boot in boots:
            files = {process: loaded["sha256"] for process, loaded in boot.files.items()}
            session.provenance.adopt(_launch_of(session.config, boot), files)
        return self._carried(test, boots)

    def _carried(self, test: TestRecord, boots: Sequence[BootRecord]) -> TestRecord:
        """Return an earlier pass as this run records it. Its attachments stay in the folder of the earlier run."""
        origin = test.carried_from or str(self.folder)
        notes = [note for note in test.notes if not note.startswith(NOT_CARRIED)]
        changes = {
            "carried_from": origin,
            "rested_on": list(boots),
            "boots": [],
            "notes": list(dict.fromkeys([f"carried over from {origin}", *notes])),
            "steps": [step.model_copy(update={"attachments": []}) for step in test.steps],
            "attachments": [],
        }
        return test.model_copy(update=changes)


def _why_never_carried(test: TestRecord, boots: Sequence[BootRecord]) -> str | None:
    """Return why a pass cannot be carried over even if nothing has changed, or None if it can."""
    if not boots or not all(boot.files and boot.model for boot in boots):
        return "a test that booted no server of ours, or ran a tool in its place, is always run again"
    if not test.basis:
        return "the pass rests on something that cannot be checked for changes, such as production or a git tree"
    for boot in boots:
        if any("image" in loaded for loaded in boot.files.values()):
            return "a test that ran in a container is always run again"
    return None


def _what_has_changed(
    test: TestRecord, boots: Sequence[BootRecord], file: Path, seed: int, sources: Sources, session: RigSession
) -> str | None:
    """Return what has changed under an earlier pass, in words for the user, or None if nothing has."""
    launches = [_launch_of(session.config, boot) for boot in boots]
    parts = _settings(session.config, seed, sources.around(file), test.launches)
    session.inspect()
    try:
        parts |= _targets(session, launches)
        changed_files = [path for boot in boots for path in _changed_files(boot, session)]
    except RigFault as fault:
        return f"its files could not be checked ({fault.finding.message})"

    changed_parts = []
    if fingerprint(parts) != test.basis:
        changed_parts = _changed_parts(test.basis_parts, _hints(parts))
    if changed := [*changed_parts, *sources.changed(test.sources), *changed_files]:
        return _have_changed(list(dict.fromkeys(changed)))

    for launch in launches:
        if not all(target.is_certain for target in session.provenance.targets_of(launch).values()):
            return f"a wrapper script of {launch.variant} does not show which files it would run now"
    return None


def _launch_of(rig: RigConfig, launch: LaunchRecord) -> Launch:
    return resolve(rig, Request(launch.variant, launch.cell))


def _settings(rig: RigConfig, seed: int, files: Mapping[str, str | None], launches: Iterable[LaunchRecord]) -> Parts:
    """Return what a pass rests on and this machine knows: the seed, the test's files, the rig and its launches."""
    tables = rig.model_dump(exclude=_NO_BEARING)
    parts: Parts = {f"the rig's `{key}`": value for key, value in tables.items()}
    for each in launches:
        launch = _launch_of(rig, each)
        parts[f"the launch of {launch}"] = launch.key
        parts[f"the rig's `variants.{each.variant}`"] = rig.variants.get(each.variant)
        if each.cell:
            parts[f"the rig's `cells.{each.cell}`"] = rig.cells.get(each.cell)
    for name in re.findall(r"\$\{(\w+)", str(parts)):
        parts[f"the variable ${name}"] = os.environ.get(name)
    return {"the version of pytest-rig": version("pytest-rig"), "the seed": seed, **files, **parts}


def _targets(session: RigSession, launches: Iterable[Launch]) -> Parts:
    """Return the build that each wrapper script of these launches leads to."""
    parts: Parts = {}
    for launch in launches:
        for process, target in session.provenance.targets_of(launch).items():
            parts[f"the build that {process} runs for {launch}"] = [sorted(target.digests), target.commit]
    return parts


def _hints(parts: Parts) -> dict[str, str]:
    """Return a very short digest of each part: enough to name the one that changed, too little to give a key away."""
    return {name: fingerprint(value)[:4] for name, value in parts.items()}


def _changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names of the parts that differ, for a basis that is known to have changed."""
    if not before:
        return ["the version of pytest-rig"]  # an earlier one, which recorded no parts
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return changed or ["a setting"]


def _changed_files(boot: BootRecord, session: RigSession) -> list[str]:
    """Return the paths of a boot's input files and binaries that are not what they were."""
    links = session.hosts.links
    inputs = [boot.model, *boot.inputs]
    inputs_now = file_identities(links[session.config.server.host], [each["path"] for each in inputs])
    changed = [before["path"] for before, now in zip(inputs, inputs_now, strict=True) if before != now]

    for process, loaded in boot.files.items():
        if loaded["host"] not in links:
            changed.append(f"the host of {process}")
            continue
        digests_now = links[loaded["host"]].agent.digests(paths=list(loaded["sha256"]))
        for (path, before), now in zip(loaded["sha256"].items(), digests_now, strict=True):
            if before is None or before != now:
                changed.append(path)
    return changed


def _have_changed(names: Sequence[str]) -> str:
    """Return a sentence that says that these things have changed, and names the first few."""
    if len(names) == 1:
        return f"{names[0]} has changed"
    if len(names) > _MOST_NAMED:
        return f"{', '.join(names[:_MOST_NAMED])} and {len(names) - _MOST_NAMED} more have changed"
    return f"{', '.join(names[:-1])} and {names[-1]} have changed"
