"""What a search has found, and what its boots have not shown."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_rig.config.units import MIB, show_size
from pytest_rig.hosts.devices import Device
from pytest_rig.stats.ratio import Ratio
from pytest_rig.tools.tune.change import Change
from pytest_rig.tools.tune.ledger import Trial
from pytest_rig.tools.tune.trials import Trials


@dataclass
class Answer:
    """A search keeps it true as it goes, since it may be cut short at any moment."""

    summary: str = "No launch has been shown to fit."
    change: Change | None = None
    """None: there is no answer. An empty one: today's launch is the answer."""
    trial: Trial | None = None
    """The boot that shows its memory."""
    binds: str | None = None
    """What limits the context: a device, `model`, `option`, or the cause of a failure."""
    ratio: Ratio | None = None
    notes: list[str] = field(default_factory=list)

    def note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def shortage(trials: Trials, trial: Trial) -> str:
    """Says which device a trial left without its headroom, and by how much."""
    device, spare = min(trials.spare(trial).items(), key=lambda item: item[1])
    return f"{device} lacks {show_size(-spare * MIB)} for its headroom"


def disturbances(trials: Trials) -> list[str]:
    """A note for each trial that did not fit at first, and did when it was repeated."""
    repeats = {trial.key: trial for trial in trials.all if trial.is_repeat}
    notes = []
    for trial in trials.all:
        if trial.key in repeats and not trials.fits(trial) and trials.fits(repeats[trial.key]):
            once = f"{trial.change} ended in {trials.outcome(trial)} once, and fitted when it was repeated"
            notes.append(f"{once}; if other programs come and go here, give more --headroom")
    return notes


def cautions(trials: Trials, trial: Trial) -> list[str]:
    """Notes on the boot that is the answer: a floor that was nearly reached, and a prompt cache that can outgrow it."""
    memory = trials.memory
    notes = []
    for device, floor in memory.floors.items():
        above_floor = trial.least_free[device] - floor
        if device in memory.room and above_floor < memory.headroom / 2:
            notes.append(f"with other programs' use, {device} came within {show_size(above_floor * MIB)} of its floor")

    launch = trials.plan(trial.change)
    option = trials.rig.session.abilities(launch).options.get("--cache-ram")
    if option is None:
        return notes
    limit = launch.server.settings.value("--cache-ram") or option.default or ""
    safe = int(trial.host_cache_mib + trials.spare(trial).get(Device(launch.server.host).name, 0.0))
    if re.fullmatch(r"-?\d+", limit) and not 0 <= int(limit) <= safe:  # a negative limit is none
        notes.append(f"more conversations will grow the host's prompt cache past the headroom; add --cache-ram {safe}")
    return notes
