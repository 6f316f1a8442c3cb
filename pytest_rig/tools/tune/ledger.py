"""What each boot of a search showed, kept on disk so that an interrupted search can go on."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.hosts.log import Appender
from pytest_rig.plan.launch import Launch, fingerprint
from pytest_rig.report.files import json_lines
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.session import RigSession
from pytest_rig.tools.tune.change import Change

# The kinds of trial: every slot filled, a mix of prefill and decode timed, and the answers compared with today's.
FILL = "fill"
TIME = "time"
ANSWERS = "answers"


@dataclass
class Trial:
    """One piece of work on one changed launch, and what came of it. Memory is in MiB, by device."""

    kind: str
    change: Change
    label: str = ""
    """Tells one sample of a launch from another."""
    is_repeat: bool = False
    """It repeats the trial of the same kind, change and label, and replaces that."""
    boots: int = 0
    seconds: float = 0.0
    failure: str | None = None
    """The cause, if it failed."""
    message: str = ""
    logs: str = ""
    prefill_rate: float | None = None
    decode_rate: float | None = None
    takes: dict[str, float] = field(default_factory=dict)
    least_free: dict[str, float] = field(default_factory=dict)
    kv_mib: float = 0.0
    compute_mib: float = 0.0
    host_cache_mib: float = 0.0
    devices: int = 0
    """How many the server's log lists."""
    trained: int = 0
    """The context that the model is trained for, as this launch stretches it."""
    files: str = ""
    """The `files_fingerprint` of its launch when it ran."""
    loaded: list[Json] = field(default_factory=list)
    """The `loaded_files` of its processes."""

    @property
    def key(self) -> tuple[str, Change, str]:
        """Equal for a trial and its repeat."""
        return self.kind, self.change, self.label


class Ledger:
    """A file with one trial on each line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = Appender(path)

    def read(self) -> list[Trial]:
        """The trials in the file. A line that was cut off, or that another version wrote, is left out."""
        trials = []
        for row in json_lines(self._path if self._path.exists() else None):
            with contextlib.suppress(TypeError, KeyError):
                change = Change(tuple(row["change"]["args"]), tuple(row["change"]["worker_args"]))
                trials.append(Trial(**{**row, "change": change}))
        return trials

    def add(self, trial: Trial) -> None:
        self._file.write("\n" + json.dumps(dataclasses.asdict(trial)))  # the last line may have been cut off


def files_fingerprint(session: RigSession, launch: Launch) -> str:
    """Of the model and the other files that a launch would read now, and of the builds that it would run.

    It needs no boot, so it also covers a trial whose server never became ready.
    """
    programs = session.hosts.programs
    builds = [programs.launcher(plan).contents(programs.locate(plan)) for plan in launch.owned]
    behind_wrappers = [[sorted(each.digests), each.commit] for each in session.provenance.targets_of(launch).values()]
    return fingerprint([session.provenance.inputs_of(launch), builds, behind_wrappers])


def is_build_identifiable(session: RigSession, launch: Launch) -> bool:
    """False if a wrapper script hides which files it runs, so that a change of build could go unnoticed."""
    return all(target.is_certain for target in session.provenance.targets_of(launch).values())


def loaded_files(deployment: Deployment) -> list[Json]:
    """The host, path and SHA-256 of each executable and llama.cpp library that a deployment has loaded.

    A container's files are left out: they go with it, and its image is in `files_fingerprint`.
    """
    files = []
    for identity in deployment.identities.values():
        if not identity.image:
            files += [{"host": identity.host, "path": path, "sha256": sha} for path, sha in identity.files.items()]
    return files


def are_unchanged(session: RigSession, loaded: list[Json]) -> bool:
    """Whether each of these `loaded_files` still has the same content."""
    for file in loaded:
        link = session.hosts.links.get(file["host"])
        if link is None or file["sha256"] is None or link.agent.digests(paths=[file["path"]]) != [file["sha256"]]:
            return False
    return True
