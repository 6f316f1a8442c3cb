"""What a healthy server can take from its cache, given its model, its launch and its build."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_rig.llama.abilities import Abilities
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.reading import Reading


@dataclass(frozen=True)
class Caching:
    """The defaults describe a plain attention model."""

    window: int = 0
    """How many tokens a sliding-window model keeps, if the server drops its older cells; else 0."""
    rolls_back: bool = True
    """A prompt that repeats or edits the last one is reused. If not, only one that goes on from the reply is."""

    @classmethod
    def of(cls, flags: Flags, reading: Reading, abilities: Abilities) -> Caching:
        """Works it out from a server's flags, its log and what its build can do."""
        is_windowed = abilities.drops_cells_past_the_window and "--swa-full" not in flags
        window = int(reading.settings.get("n_swa", 0)) if is_windowed else 0
        has_checkpoints = abilities.has_checkpoints and flags.number("--ctx-checkpoints") != 0
        # Neither recurrent state nor a window can be wound back, unless the server keeps checkpoints of it.
        needs_checkpoints = window > 0 or reading.is_recurrent
        return cls(window, rolls_back=has_checkpoints or not needs_checkpoints)

    def keeps(self, length: int) -> bool:
        """Whether a cached prompt of this many tokens must be reused.

        Without checkpoints, llama.cpp prefills a prompt again until it is longer than the window.
        """
        return self.rolls_back or length > self.window
