"""Whether a cost that has risen matters on this rig. Everything here is pure."""

from __future__ import annotations

from pytest_rig.checks.cost.counts import TRAFFIC, Counter, Counts

_SHARE_OF_THE_ROOM = 0.1
_LOSS_OF_SPEED = 0.05
_MULTIPLIED = 2.0


def why_it_matters(counter: Counter, before: float, after: float, old: Counts, loss: float | None) -> str | None:
    """Why a counter's rise from `before` to `after` should block a release, or None if it should not.

    `old` are the baseline's counts. `loss` is the share of its speed that the counter's phase is predicted to lose.
    """
    if counter.kind in TRAFFIC:
        if loss is not None and loss > _LOSS_OF_SPEED:
            return f"{counter.phase} would lose {loss:.0%} of its speed"
        if after >= _MULTIPLIED * before:
            return "that multiplies the traffic"
    elif counter.kind.endswith("_mib"):
        # Where the room is unknown, any rise may be the one that does not fit.
        room = max(0.0, old.room_mib.get(counter.place, 0.0))
        if after - before > _SHARE_OF_THE_ROOM * room:
            return f"the baseline leaves only {room:,.0f} MiB there before a floor or a ceiling"
    return None
