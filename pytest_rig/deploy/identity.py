"""What a launch really ran: the executables and llama.cpp libraries that its processes loaded, and the model."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from pytest_rig.deploy.process import Process
from pytest_rig.deploy.site import Site
from pytest_rig.llama.programs import is_own_library


@dataclass(frozen=True)
class Identity:
    process: str
    host: str | None
    machine: str
    executable: str
    files: dict[str, str | None]
    """SHA-256 by path, a wrapper script's too. None: it was replaced or removed while in use."""
    env: dict[str, str] = field(repr=False)

    @property
    def libraries(self) -> dict[str, str | None]:
        """By name, without version: libggml-rpc."""
        names = {posixpath.basename(path): digest for path, digest in self.files.items()}
        return {name.partition(".so")[0]: digest for name, digest in names.items() if is_own_library(name)}

    @property
    def code(self) -> dict[str, str | None]:
        return self.libraries | {"executable": self.files[self.executable]}


def identify(process: Process, launcher: str) -> Identity:
    """From the running process, so that neither a wrapper nor a library path can hide a stale file."""
    facts = process.link.call("describe", key=process.key)
    libraries = [path for path in facts["mapped"] if is_own_library(posixpath.basename(path))]
    aliases = process.link.call("aliases", paths=libraries, folder=posixpath.dirname(launcher))
    paths = list(dict.fromkeys([facts["exe"], launcher, *aliases, *libraries]))
    files = dict(zip(paths, process.link.call("digests", paths=paths), strict=True))
    return Identity(process.name, process.link.host, process.link.facts["machine"], facts["exe"], files, facts["env"])


def model_identity(site: Site, host: str | None, path: str) -> dict[str, object]:
    link, paths = site.links[host], [site.path(host, path)]
    (digest,), (facts,) = link.call("digests", paths=paths, sampled=True), link.call("inspect", paths=paths)
    return {"path": paths[0], "size": facts["size"], "mtime": facts["mtime"], "sampled_sha256": digest}
