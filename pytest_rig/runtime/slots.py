"""A server's slots: saving and erasing them."""

from __future__ import annotations

import base64
import posixpath
import time
import uuid
from dataclasses import dataclass

from pytest_rig.config.rig import SERVER
from pytest_rig.core.outcomes import RequestFailed
from pytest_rig.hosts.link import Link
from pytest_rig.llama.state_file import version_of
from pytest_rig.runtime import watch
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.inputs import path_of

_PATIENCE_WITH_AN_ERASE = 3
"""Seconds. ik_llama.cpp sometimes loses its answer, and our tidying up must not fail a test."""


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
        """After a prompt of this length and one token of reply, which ik_llama.cpp counts too."""
        return self.tokens in (prompt, prompt + 1)

    def digest(self) -> str:
        return str(self.link.agent.digests(paths=[self.path])[0])

    def _piece(self, offset: int, size: int) -> bytes:
        return base64.b64decode(self.link.agent.read_bytes(path=self.path, offset=offset, size=size))

    def read(self) -> bytes:
        data = bytearray()
        while piece := self._piece(len(data), 1 << 22):
            data += piece
        return bytes(data)

    def version(self) -> int | None:
        return version_of(self._piece(0, 8))

    def remove(self) -> None:
        self.link.agent.remove_claimed(prefix=self.path)


def save_state(deployment: Deployment, slot: int) -> SavedState:
    """In the launch's own folder for such files, if it names one."""
    plan, link = deployment.launch.server, deployment.processes[SERVER].link
    folder = path_of(deployment.hosts, plan.host, plan.settings.value("--slot-save-path") or link.facts["scratch"])
    name = f"pytest-rig-{uuid.uuid4().hex}.state"
    link.agent.claim(prefix=posixpath.join(folder, name))
    saved = watch.supervise(
        deployment, lambda: deployment.client.call(f"/slots/{slot}?action=save", {"filename": name})
    )
    return SavedState(link, name, saved["n_saved"], folder)


def erase_slot(deployment: Deployment, slot: int) -> None:
    client, asked = deployment.client, time.monotonic()
    try:
        path = f"/slots/{slot}?action=erase"
        watch.supervise(deployment, lambda: client.call(path, {}, timeout=_PATIENCE_WITH_AN_ERASE))
    except RequestFailed as error:
        if error.status or time.monotonic() - asked < _PATIENCE_WITH_AN_ERASE:
            raise
        watch.supervise(deployment, lambda: client.call("/slots"))  # which waits in the same queue: has it stalled?
        deployment.notes.append("the server never answered a request to erase a slot, though it goes on working")


def erase_slots(deployment: Deployment, first: int = 0) -> bool:
    """False if the server cannot. Its host-side prompt cache stays, so this never makes a request cold."""
    try:
        for slot in range(first, deployment.slots):
            erase_slot(deployment, slot)
    except RequestFailed:
        return False
    return True
