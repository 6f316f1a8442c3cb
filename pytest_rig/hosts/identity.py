"""What a launch really ran: the executables and llama.cpp libraries that its processes loaded, and the model."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from pytest_rig.agent.wire import Json
from pytest_rig.hosts.link import Link
from pytest_rig.llama.programs import is_own_library


@dataclass(frozen=True)
class Identity:
    """The code of one running process, as its host's kernel reports it."""

    process: str
    host: str | None
    machine: str
    """The host's architecture, such as x86_64."""
    executable: str
    """The path of the program that really runs, behind any wrapper script or link."""
    files: dict[str, str | None]
    """SHA-256 by path, a wrapper script's too. None stands for a file that was replaced or removed while in use."""
    env: dict[str, str] = field(repr=False)
    image: dict[str, str] | None = None
    """Of a process in a container: the image's name, id and digest."""
    places: dict[str, str] = field(default_factory=dict, repr=False)
    """Of a process in a container: for each of `files`, the path at which the host sees it while the container runs."""

    @property
    def libraries(self) -> dict[str, str | None]:
        """The digests of llama.cpp's libraries, by file name up to any `.so`: libggml-rpc, or ggml-rpc.dll."""
        libraries = {}
        for path, digest in self.files.items():
            name = posixpath.basename(path)
            if is_own_library(name):
                libraries[name.partition(".so")[0]] = digest
        return libraries

    @property
    def code(self) -> dict[str, str | None]:
        """The digests of the libraries and of the `executable`. Equal for copies of one build in different folders."""
        return self.libraries | {"executable": self.files[self.executable]}


def file_identities(link: Link, paths: list[str]) -> list[Json]:
    """Return the path, size, time and sampled hash of each file, such as a model. A missing one has only its path."""
    all_facts = link.agent.inspect(paths=paths)
    digests = link.agent.digests(paths=paths, sampled=True)
    identities = []
    for path, facts, digest in zip(paths, all_facts, digests, strict=True):
        size = facts["size"] if facts else None
        mtime = facts["mtime"] if facts else None
        identities.append({"path": path, "size": size, "mtime": mtime, "sampled_sha256": digest})
    return identities
