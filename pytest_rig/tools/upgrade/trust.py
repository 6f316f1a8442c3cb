"""What is written down about an upgrade: beside production's link, and in the folder of its run."""

from __future__ import annotations

import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_rig.core.outcomes import InputError
from pytest_rig.record.folder import read_bounded, write_atomically

PLAN = "upgrade.json"
"""In the folder of a run that `pytest-rig upgrade` made."""


def host_key(host: str | None) -> str:
    """A host's name in JSON, where this machine's None cannot be a key."""
    return host or ""


def show_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


class Build(BaseModel):
    """A build that production runs, ran, or is to run."""

    name: str
    key: str = ""
    """The target that it came from, such as "release:b7800"."""
    targets: dict[str, str] = {}
    """By `host_key`: what the link leads to when production runs this build."""
    files: dict[str, dict[str, str]] = {}
    """By process: the SHA-256 by path of each file that it loaded in the test."""
    build_info: str | None = None
    """What its server calls itself."""
    boot_seconds: float = 0.0
    run: str = ""
    """The folder of the run that tested it."""


class Switch(BaseModel):
    """A move of production from one build to another. Each host keeps the last one beside its link."""

    id: str
    at: float
    old: Build
    new: Build
    is_rollback: bool = False


class Plan(BaseModel):
    """What `upgrade` set out to test, which a later switch needs and the run's record does not say."""

    rig: str
    old: Build
    new: Build
    old_folder: str | None = None
    """The baseline's programs, unless its processes have folders of their own."""
    new_folder: str | None
    """The candidate's programs on every host, or image:NAME. None if only the launch changes."""
    shape: str
    """That of production's launch in rigs.toml."""
    args: str | None = None
    model: str | None = None
    is_pull_request: bool = False
    by_hand: str | None = None
    """Why the link cannot be moved for the user, if it cannot."""
    needs_root: bool = False
    """The link could be moved, but not by this user."""

    @property
    def can_switch(self) -> bool:
        """Whether moving the link is all that it takes, and we can do that."""
        return bool(self.new.targets) and not (self.by_hand or self.changes_launch or self.is_pull_request)

    @property
    def changes_launch(self) -> bool:
        return self.args is not None or self.model is not None

    def write(self, folder: Path) -> None:
        write_atomically(folder / PLAN, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Plan:
        if not (folder / PLAN).exists():
            fix = "give the candidate's folder as the target, to test it against what production runs"
            raise InputError(f"{folder} is a run that `pytest-rig upgrade` did not make; {fix}")
        try:
            return cls.model_validate_json(read_bounded(folder / PLAN))
        except ValidationError:
            raise InputError(f"{folder / PLAN} is damaged; run the upgrade again") from None
