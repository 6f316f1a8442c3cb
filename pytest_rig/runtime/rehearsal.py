"""Sets up a release's rehearsal: finds a stand-in for the rig's launch that boots beside production."""

from __future__ import annotations

import base64
import hashlib
import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_rig.config.rig import BASELINE, CANDIDATE, RigConfig
from pytest_rig.config.units import GIB
from pytest_rig.core.outcomes import NotApplicable, RigFault
from pytest_rig.hosts.link import Link
from pytest_rig.llama.gguf_header import ModelTraits, read_traits
from pytest_rig.plan.launch import Launch, Request, has_variant, resolve
from pytest_rig.plan.stand_in import stand_in_rig
from pytest_rig.runtime.context import TestContext
from pytest_rig.runtime.inputs import path_of
from pytest_rig.runtime.session import RigSession

_ROOM = GIB
"""What the stand-in may take of a host's memory, with its prompt cache."""
_PLAIN_MODEL = "tiny"


def find_stand_in(session: RigSession, test: TestContext) -> RigConfig:
    """The rig on which to rehearse. Production is stopped only if a host has no room beside it.

    Raises NotApplicable, with the reason, if there is none. `test` gets the boots that this takes.
    """
    session.lock()
    rig = session.config
    variants = [name for name in (BASELINE, CANDIDATE) if has_variant(rig, name)]
    launches = {name: resolve(rig, Request(name)) for name in variants}
    traits = {name: _traits_of(session, launch) for name, launch in launches.items()}
    if any(each.is_for_embeddings for each in traits.values()):
        raise NotApplicable("the model is one for embeddings or reranking, and the stand-in is one for chats")

    if crowded := _crowded_hosts(session):
        session.lease.notes.append(f"the rehearsal ran with production stopped, as {crowded} had no room beside it")
        session.take()

    reason = ""
    for is_cautious in (False, True):
        models = {name: _upload_model(session, each, is_plain=is_cautious) for name, each in traits.items()}
        stand_in = stand_in_rig(rig, models, only_stock_flags=is_cautious)
        reason = _why_unusable(session, stand_in, variants, test)
        if not reason:
            if is_cautious:
                session.lease.notes.append(
                    "the rehearsal ran with upstream's flags only, and none of a fork's variables"
                )
            return stand_in
    raise NotApplicable(f"the launch does not boot with a generated model on the CPU: {reason}")


def _crowded_hosts(session: RigSession) -> str:
    """The names of the hosts' memories that the stand-in would take under their floor. Empty if there is room."""
    needed = session.config.host_floor + _ROOM
    free = session.lease.watch()
    return ", ".join(name for name in free if name.partition("@")[0] == "host" and free[name] < needed)


def _why_unusable(session: RigSession, stand_in: RigConfig, variants: list[str], test: TestContext) -> str:
    """Boots each variant. Returns why one does not boot, unless that is the candidate's own fault; else nothing."""
    launches: Mapping[str, Launch] = {name: resolve(stand_in, Request(name)) for name in variants}
    for name, launch in launches.items():
        try:
            session.deploy(launch, test)
        except RigFault as fault:
            if session.broken:
                raise
            session.expect_the_fault()
            # A flag or a variable that only the candidate has may need the real model or a card.
            is_same_launch = BASELINE in launches and launches[BASELINE].shape == launch.shape
            if name == BASELINE or not is_same_launch:
                return fault.finding.message
    return ""


def _traits_of(session: RigSession, launch: Launch) -> ModelTraits:
    """Reads the header of the launch's model. Raises NotApplicable if it cannot."""
    host = launch.server.host
    path = path_of(session.hosts, host, launch.model)
    try:
        return read_traits(io.BufferedReader(_FileOnHost(session.hosts.links[host], path), 1 << 20))
    except (ValueError, RigFault) as error:
        raise NotApplicable(f"the chat template cannot be read from {path}: {error}") from None


def _upload_model(session: RigSession, traits: ModelTraits, *, is_plain: bool) -> str:
    """Puts a generated model with these traits on the server's host, and returns its path there."""
    from pytest_rig.provision import rehearsal_model  # it loads NumPy, which is slow

    spec = _PLAIN_MODEL
    if traits.is_recurrent and not is_plain:
        spec = "tiny-hybrid"
    elif traits.has_sliding_window and not is_plain:
        spec = "tiny-swa"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "stand-in.gguf")
        rehearsal_model.write(file, spec, traits.templates, traits.start_token, traits.end_token)
        data = file.read_bytes()
    name = f"stand-in-{hashlib.sha256(data).hexdigest()[:12]}.gguf"
    link = session.hosts.links[session.config.server.host]
    path = f"{link.facts['scratch']}/{name}"
    if link.agent.inspect(paths=[path]) == [None]:  # written again, it would count as changed during the run
        link.upload(name, data)
    return path


class _FileOnHost(io.RawIOBase):
    """A file that is read from its start, through its host's agent."""

    def __init__(self, link: Link, path: str) -> None:
        self._link = link
        self._path = path
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = base64.b64decode(self._link.agent.read_bytes(path=self._path, offset=self._offset, size=len(buffer)))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
