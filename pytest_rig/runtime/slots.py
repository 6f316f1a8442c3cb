"""A server's slots: saving and erasing them."""

from __future__ import annotations

import base64
import posixpath
import sys
import time
import uuid
from dataclasses import dataclass

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.hosts.link import Link
from pytest_rig.llama.state_file import version_of
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment

_PIECE_BYTES = 1 << 22
_ERASE_SECONDS = 3
"""How long to wait for an erase. ik_llama.cpp sometimes loses its answer, and our tidying up must not fail a test."""


@dataclass(frozen=True)
class SavedState:
    """A slot's state, in a file on the server's host. It outlives the server, and goes when the run ends."""

    link: Link
    name: str
    tokens: int
    folder: str

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.name)

    def holds(self, prompt: int) -> bool:
        """Whether it holds a prompt of this length. ik_llama.cpp also counts the one token of reply."""
        return self.tokens in (prompt, prompt + 1)

    def digest(self) -> str:
        return str(self.link.agent.digests(paths=[self.path])[0])

    def read_part(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes from `offset` on."""
        data = bytearray()
        while len(data) < size:
            wanted = min(size - len(data), _PIECE_BYTES)
            piece = base64.b64decode(self.link.agent.read_bytes(path=self.path, offset=offset + len(data), size=wanted))
            if not piece:
                break
            data += piece
        return bytes(data)

    def read(self) -> bytes:
        return self.read_part(0, sys.maxsize)

    def version(self) -> int | None:
        """The version of the file's format, from its header."""
        return version_of(self.read_part(0, 8))

    def remove(self) -> None:
        self.link.agent.remove_claimed(prefix=self.path)


def save_state(deployment: Deployment, slot: int) -> SavedState:
    """Have the server save a slot. Every server of ours is told to put such files in its host's scratch folder."""
    link = deployment.processes[SERVER].link
    name = f"pytest-rig-{uuid.uuid4().hex}.state"
    path = f"/slots/{slot}?action=save"
    saved = watch.supervise(deployment, lambda: deployment.client.call(path, {"filename": name}))
    return SavedState(link, name, saved["n_saved"], link.facts["scratch"])


def erase_slot(deployment: Deployment, slot: int) -> None:
    """Empty one slot. An answer that never comes is only noted, as long as the server goes on working."""
    client = deployment.client
    asked_at = time.monotonic()
    try:
        watch.supervise(deployment, lambda: client.call(f"/slots/{slot}?action=erase", {}, timeout=_ERASE_SECONDS))
    except RequestFailed as error:
        timed_out = not error.status and time.monotonic() - asked_at >= _ERASE_SECONDS
        if not timed_out:
            raise
        # This request waits in the same queue, so it shows whether the server has stalled.
        watch.supervise(deployment, lambda: client.call("/slots"))
        deployment.notes.append("the server never answered a request to erase a slot, though it goes on working")


def erase_slots(deployment: Deployment, first: int = 0) -> bool:
    """Empty the slots from `first` on. Returns False if the server cannot.

    Its host-side prompt cache stays, so this never makes a request cold.
    """
    try:
        for slot in range(first, deployment.slots):
            erase_slot(deployment, slot)
    except RequestFailed:
        return False
    return True
