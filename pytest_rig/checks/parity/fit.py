"""Whether `--fit` gives the candidate as much as the reference. If not, it hides that more memory is needed."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_rig.core.outcomes import Cause
from pytest_rig.judge.results import Result
from pytest_rig.runtime.server import Server

_LEAST_FITTED_SHARE = 0.9
"""What `--fit` chooses varies a little with free memory, so the candidate may get a tenth less."""


@dataclass(frozen=True)
class Fit:
    """How much of the model and the context one boot got."""

    context: int
    offloaded_layers: int
    lines: tuple[str, ...] = ()
    """The log lines in which `--fit` says what it changed. Empty if it changed nothing."""
    chosen: tuple[str, ...] = ("-c", "-ngl")
    """The flags that the launch leaves to `--fit`."""

    @classmethod
    def of(cls, server: Server) -> Fit:
        reading = server.log.reading
        offloaded = int(reading.settings.get("offloaded", 0))
        return cls(server.context, offloaded, tuple(reading.fitted), tuple(server.launch.server.left_to_fit))


def check_fit(result: Result, name: str, old: Fit | None, new: Fit | None, cause: Cause) -> None:
    """Adds a finding if `--fit` gave the launch of this name clearly less context or fewer layers than `old`."""
    if old is None or new is None or not new.lines:
        return
    share = 1.0
    if "-c" in new.chosen:
        share = new.context / old.context
    if "-ngl" in new.chosen and old.offloaded_layers:
        share = min(share, new.offloaded_layers / old.offloaded_layers)
    if share >= _LEAST_FITTED_SHARE:
        return
    message = (
        f"--fit left {name} with {new.context} tokens and {new.offloaded_layers} offloaded layers, "
        f"against {old.context} and {old.offloaded_layers}"
    )
    result.find(cause, message, lines=new.lines, key="fit-gave-less", size=1 - share)
