"""Where a rig's hosts keep fetched builds, and how an archive gets there. A host needs no network for it.

That is pytest-rig-builds/ beside production's link, or else ~/.local/share/pytest-rig/builds/. A build's folder appears
whole or not at all, can be read by all users, and is never changed.
"""

from __future__ import annotations

import base64
import contextlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import RigConfig
from pytest_rig.config.variables import expand, expand_path
from pytest_rig.core.outcomes import InputError
from pytest_rig.hosts.link import Link
from pytest_rig.provision.progress import progress

HOME_STORE = "~/.local/share/pytest-rig/builds"
_BESIDE_THE_LINK = "pytest-rig-builds"
_PIECE = 256 << 10
"""Bytes in one request. No heartbeat gets through while it is sent, so it must not take long on a slow link."""


@contextlib.contextmanager
def connected(rig: RigConfig, hosts: Sequence[str | None] | None = None) -> Iterator[list[Link]]:
    """Links to these hosts; by default, to those on which the rig starts processes. Nothing is locked or stopped."""
    if rig.server.attached:
        raise InputError(f"rig {rig.name} attaches to a running server, so no other build can be put on it")
    if hosts is None:
        hosts = list(dict.fromkeys(process.host for process in rig.processes if not process.attached))
    with contextlib.ExitStack() as stack:
        links = []
        for host in hosts:
            links.append(Link.open(rig, host, lambda link, event: None))
            stack.callback(links[-1].close)
        yield links


def stores(rig: RigConfig) -> list[str]:
    """The folders in which the rig's builds may be. Each is the same text on every host, and may start with ~."""
    link = _link_of(rig)
    return [HOME_STORE] if link is None else [posixpath.join(posixpath.dirname(link), _BESIDE_THE_LINK), HOME_STORE]


def choose_store(rig: RigConfig, links: Sequence[Link]) -> str:
    """The folder for a new build: beside production's link, which its user can reach, if every host allows that."""
    production_link = _link_of(rig)
    store = stores(rig)[0]
    if production_link and all(
        link.agent.can_store_beside(link.path(production_link), link.path(store)) for link in links
    ):
        return store
    return HOME_STORE


def install(link: Link, folder: str, archives: Mapping[str, Path], origin: Json) -> None:
    """Have a host unpack archives of this machine, given by name, into `folder`."""
    paths = {name: _send(link, name, path) if link.host else str(path) for name, path in archives.items()}
    link.agent.install_build(link.path(folder), paths, origin)


def _link_of(rig: RigConfig) -> str | None:
    """`upgrade.link`, with a leading ~ left for each host to fill in."""
    if not rig.upgrade.link:
        return None
    path = expand(rig, "upgrade.link", rig.upgrade.link)
    if not path.startswith("~"):
        path = expand_path(rig, "upgrade.link", rig.upgrade.link)
    return path.replace("\\", "/").rstrip("/")


def _send(link: Link, name: str, archive: Path) -> str:
    """Copy a file into the host's scratch folder, which goes however the run ends. Returns its path there."""
    path = link.upload(name, b"")
    size = archive.stat().st_size
    with archive.open("rb") as file, progress(f"Copying {name} to {link.name}") as report:
        for piece in iter(lambda: file.read(_PIECE), b""):
            link.agent.append_bytes(path, base64.b64encode(piece).decode())
            report(file.tell(), size)
    return path
