"""Locks that let only one run use a GPU, a rig or a production service. Each is a file that names its last holder.

The kernel drops a lock when the last process that holds it dies.

There is one for each GPU, or for the rig's name on a host with no GPU. Production's goes by its host and port, however
the address is spelt. They hold between users.

Runs that wait for a lock are not served in their order of arrival.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from urllib.parse import quote

from . import journal, system
from .threads import wait_until
from .wire import Json, Refusal


def _open(key: str) -> int:
    """Open the lock file of a key, and make it if need be."""
    return system.open_shared(os.path.join(journal.state_dir(), f"{quote(key, safe='')}.lock"))


def _holder(descriptor: int) -> Json:
    """Return what the lock file says of its last holder, or {} if that is not valid.

    Any user can write the file, so nothing in it is trusted: it is shown, and its token is checked before use.
    """
    with contextlib.suppress(ValueError):
        holder = json.loads(system.read_at(descriptor, 4096, 0))
        if isinstance(holder, dict) and re.fullmatch(r"[0-9a-f]{16}", str(holder.get("token"))):
            return holder
    return {}


def describe(holder: Json) -> str:
    """Name a lock's holder for the user: who, which rig and process, and since when."""
    if not holder:
        return "an unknown run"
    fields = {key: holder.get(key, "?") for key in ("user", "rig", "pid", "machine", "since")}
    return "{user} (rig {rig}, pid {pid} on {machine}) since {since}".format_map(fields)


def _is_unfinished(holder: Json) -> bool:
    """Tell whether the holder's journal is still there, which means that its clean-up is not complete."""
    return bool(holder) and os.path.exists(journal.path_of(holder["token"]))


def status(key: str) -> Json:
    """Return a lock's `key`, its `state` ("free", "held" or "unfinished") and its `holder` in words."""
    descriptor = _open(key)
    try:
        is_free = system.try_lock(descriptor, shared=True)
        holder = _holder(descriptor)
    finally:
        system.unlock_and_close(descriptor)
    if not is_free:
        return {"key": key, "state": "held", "holder": describe(holder)}
    if _is_unfinished(holder):
        return {"key": key, "state": "unfinished", "holder": describe(holder)}
    return {"key": key, "state": "free", "holder": ""}


class Locks:
    """The locks that this agent holds."""

    def __init__(self) -> None:
        self.descriptors: dict[str, int] = {}

    def take(self, keys: list[str], run: str) -> list[Json]:
        """Take all these locks for the run with the id `run`, or take none and raise Refusal.

        Returns their earlier holders that left a clean-up unfinished.
        """
        try:
            for key in sorted(keys):
                descriptor = _open(key)
                # Try for a moment, since `status` holds a lock for an instant.
                if wait_until(functools.partial(system.try_lock, descriptor), 0.05):
                    self.descriptors[key] = descriptor
                    continue
                holder = _holder(descriptor)
                os.close(descriptor)
                if holder.get("run") != run:  # else this host is in the rig under two names
                    raise Refusal("rig-busy", f"{key} is held by {describe(holder)}")
        except BaseException:
            self.release()
            raise
        earlier_holders = [_holder(descriptor) for descriptor in self.descriptors.values()]
        return [holder for holder in earlier_holders if _is_unfinished(holder)]

    def sign(self, holder: Json) -> None:
        """Write the holder, and the time, into every lock file that we hold."""
        record = json.dumps({**holder, "since": time.strftime("%Y-%m-%d %H:%M:%S %Z")}).encode()
        for descriptor in self.descriptors.values():
            system.write_at(descriptor, record, 0)
            os.ftruncate(descriptor, len(record))
            os.fsync(descriptor)

    def release(self) -> None:
        """Give up every lock. The files keep the holder's name."""
        while self.descriptors:
            _, descriptor = self.descriptors.popitem()
            system.unlock_and_close(descriptor)
