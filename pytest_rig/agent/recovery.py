"""Undoes what a journal records. The agent, its guardian and a later run all end a run through this."""

from __future__ import annotations

import functools
import shutil

from . import files, health, locks, production, switching, system
from .journal import Journal
from .threads import side_by_side
from .wire import Json, Refusal


def clean_up(journal: Journal) -> None:
    """End the journal's processes and containers, remove its files, undo its switch, and restore production.

    That order frees the memory that production needs. Production is restored even if something would not end.
    Raises Refusal if production is not back, or if a container or a process is left.
    """
    survivors = []
    if journal.is_from_this_boot:
        survivors = system.kill_children(journal.token, journal.of("starting", "process"))
    removed = {entry["name"] for entry in journal.of("removed")}
    containers = [entry for entry in journal.of("container") if entry["name"] not in removed]
    if containers:
        gone = side_by_side(system.remove_container, containers)
        containers = [entry for entry, is_gone in zip(containers, gone) if not is_gone]
        if survivors:  # the engine may have ended those that we could not
            survivors = system.kill_children(journal.token, journal.of("starting", "process"))
    for entry in journal.of("claim"):
        files.remove_all(entry["prefix"])
    for entry in journal.of("scratch"):
        shutil.rmtree(entry["path"], ignore_errors=True)
    try:
        switching.undo(journal)
    except OSError as error:
        raise Refusal("restore-failed", f"the link cannot be moved back: {error}") from None
    finally:
        production.restore(journal)
    if containers:
        names = ", ".join(entry["name"] for entry in containers)
        raise Refusal("restore-failed", f"{containers[0]['engine']} did not remove {names}; is it running?")
    if survivors:
        raise Refusal("restore-failed", f"our processes {survivors} outlived SIGKILL; the GPU driver may be stuck")


def finish(journal: Journal) -> None:
    """Clean up and close the journal. If the clean-up fails, the journal stays on disk for a later run."""
    finished = False
    try:
        clean_up(journal)
        finished = True
    finally:
        journal.close(finished=finished)


def finish_abandoned_journals() -> None:
    """Clean up after this user's dead agents, but for those that owe a restore: that needs their own rig's locks."""
    for token in list(Journal.tokens()):
        journal = Journal.adopt(token)
        if journal is None:
            continue
        if production.owes_restore(journal):
            journal.close(finished=False)
        else:
            finish(journal)


def guard(journal: Journal, patience: float) -> system.Guardian:
    """Start the guardian: a process that finishes this journal if we die, or freeze for `patience` seconds."""
    return system.Guardian(functools.partial(_take_over, journal.token), journal.descriptor, patience)


def _take_over(token: str, descriptor: int) -> None:
    """Finish the agent's journal. This runs in the guardian."""
    finish(Journal(token, descriptor).reread())


def recover(holder: Json, spec: Json | None, *, forget: bool) -> str:
    """Finish the run of a lock's earlier holder, and return a sentence that says what was done.

    `spec` is the same rig's production as rigs.toml now has it. With `forget`, production is not restored.
    Raises Refusal if the run was another user's, or if its clean-up fails again.
    """
    journal = Journal.adopt(holder["token"])
    who = locks.describe(holder)
    if journal is None:
        raise Refusal("rig-busy", f"the run of {who} was cut short; that user must run `pytest-rig recover`")
    owed_restore = production.owes_restore(journal)
    journal.note("alone")  # the other hosts' agents of that run have ended too
    commands_used = ""
    if forget:
        journal.note("restored")
    elif owed_restore:
        commands_used = _choose_commands(journal, spec)
    try:
        finish(journal)
    except Refusal as refusal:
        message = str(refusal)
        if commands_used:
            message += f"\nthis was tried{commands_used}"
        raise Refusal(refusal.cause, message) from None
    if not owed_restore:
        return f"cleaned up after the run of {who}"
    if forget:
        return f"forgot the restore owed by the run of {who}"
    return f"restored production after the run of {who}{commands_used}"


def _choose_commands(journal: Journal, spec: Json | None) -> str:
    """Decide between the journal's production commands and today's, and return a clause that says which are used.

    Today's win if they come from the same folder or are for the same service, since the user may have fixed them.
    Otherwise they are another project's, and its `start` need not undo the `stop` that ran.
    """
    old = production.spec_of(journal)
    if spec and (spec["cwd"] == old["cwd"] or health.place_of(spec["health"]) == health.place_of(old["health"])):
        journal.note("amended", spec=spec)
        if spec["start"] == old["start"] and spec["health"] == old["health"]:
            return ""
        return ", with `start` and `health` as rigs.toml now has them"
    return f", with the `start` that the rigs.toml in {old['cwd']} had then"
