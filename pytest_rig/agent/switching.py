"""One host's part in moving production to another build. Until the switch is kept, every way of ending undoes it.

These kinds of journal entry tell how far it has got:

    switching   it is being prepared. `link` is None on a host that only runs production's commands, and `others` is
                the longest that the rig's other hosts may take to undo their part unasked, in seconds
    moving      the link may have moved, here or on another host
    alone       the other hosts have undone their part, so there is no need to wait for them
    switched    it was kept or undone, and nothing is left to do
"""

from __future__ import annotations

import time

from . import links, production
from .journal import Journal
from .wire import Json, Refusal

SECONDS_FOR_A_START = 5
"""How long a host that undoes its part unasked leaves its link alone.

A `start` may be under way on another host, and would bring up the new server with this host's old worker.
"""


def prepare(journal: Journal, link: str | None, target: str, trusted: Json, others: float) -> None:
    """Do all that needs room on a disk, while production is still up."""
    try:
        journal.commit("switching", link=link, others=others)
        if link:
            links.prepare(link, target, trusted)
    except OSError as error:
        raise Refusal("rig-unfit", f"the switch cannot be prepared: {error}") from None


def move(journal: Journal) -> None:
    """Make the link lead to the new build."""
    link = _require_open(journal)["link"]
    journal.commit("moving")
    if link:
        links.move(link)


def keep(journal: Journal) -> None:
    """Make the switch final on this host."""
    link = _require_open(journal)["link"]
    if link:
        links.keep(link)
    journal.note("switched")


def undo(journal: Journal) -> None:
    """Undo a switch that was not kept. Production is left stopped, for `production.restore` to start."""
    entry = _open_switch(journal)
    if entry is None:
        return
    link = entry["link"]
    may_have_moved = journal.of("switching", "moving")[-1]["kind"] == "moving"
    was_kept = link and not links.is_pending(link)
    if may_have_moved and not was_kept:
        others_undone_at = time.monotonic() + (0 if journal.of("alone") else entry["others"])
        if production.owes_restore(journal):
            production.stop_again(journal)
            # `start` would otherwise bring up the old server with another host's new worker.
            time.sleep(max(0, others_undone_at - time.monotonic()))
        elif others_undone_at > time.monotonic():
            time.sleep(SECONDS_FOR_A_START)
    if link:
        links.undo(link, may_have_moved=may_have_moved)
    journal.note("switched")


def _open_switch(journal: Journal) -> Json | None:
    entries = journal.of("switching", "switched")
    if entries and entries[-1]["kind"] == "switching":
        return entries[-1]
    return None


def _require_open(journal: Journal) -> Json:
    entry = _open_switch(journal)
    if entry is None:
        raise Refusal("host-lost", "the switch has been undone on this host")
    return entry
