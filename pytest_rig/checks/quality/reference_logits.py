"""The reference's logits, kept on the server's host under a digest of all that they depend on."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import posixpath
import re
import secrets
from collections.abc import Iterator

from pytest_rig.agent.service import Service
from pytest_rig.core.outcomes import Cause, RigFault, unfit
from pytest_rig.hosts.identity import file_identities
from pytest_rig.llama import perplexity
from pytest_rig.llama.perplexity import Scores
from pytest_rig.llama.programs import is_own_library
from pytest_rig.plan.launch import fingerprint
from pytest_rig.provision import cache_dir
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.inputs import files_of, path_of

KEPT = 4
"""A base takes two bytes a word of the vocabulary for each scored token, so only the last used ones stay."""


class BaseFile:
    def __init__(self, deployment: Deployment, work: object) -> None:
        """`deployment` is the reference's, with its workers up. `work` stands for the text and how it is read."""
        self._hosts, self._launch = deployment.hosts, deployment.launch
        self._host = host = self._launch.server.host
        self._folder = self._hosts.links[host].path(
            "~/.cache/pytest-rig/quality" if host else str(cache_dir() / "quality")
        )
        self._maker = secrets.token_hex(4)
        self._key = fingerprint([work, self._origin(deployment) or self._maker])
        self.path = posixpath.join(self._folder, f"{self._key}.kld")
        self.draft = posixpath.join(self._folder, f"{self._key}.{self._maker}.partial")

    def _origin(self, deployment: Deployment) -> object:
        """None where some of the code is unknown; such a base is never used again."""
        hosts, launch = self._hosts, self._launch
        workers = [deployment.identity(worker.name).files for worker in launch.workers if not worker.attached]
        code = [self._tool_files(), *(list(files.values()) for files in workers)]
        if len(workers) < len(launch.workers) or not all(digests and all(digests) for digests in code):
            return None
        model = file_identities(hosts.links[self._host], list(files_of(hosts, launch)))
        # Flags may name further files, such as an adapter.
        words = [word for flag in launch.server.flags for word in re.split(r",|:(?![\\/])", flag.value) if word]
        paths = [path_of(hosts, self._host, word) for word in words]
        named = hosts.links[self._host].agent.inspect(paths=paths)
        gpus = [[gpu["uuid"] for gpu in hosts.devices.gpus_of(process.config)] for process in launch.owned]
        return [launch.shape, model, named, gpus, [sorted(map(str, digests)) for digests in code]]

    def _tool_files(self) -> list[str | None]:
        """Digests of what the tool really loads, by the dynamic linker's account: a wrapper hides nothing from it."""
        server = self._launch.server
        if server.image:
            return [str(self._hosts.programs.launcher(server).contents(""))]
        binding = self._hosts.programs.binding(server, perplexity.PROGRAM)
        said = self._hosts.programs.ask(server, binding, ["--help"], LD_DEBUG="libs").output
        programs = re.findall(r"initialize program: (/.+)", said)
        libraries = [p for p in re.findall(r"calling init: (.+)", said) if is_own_library(posixpath.basename(p))]
        paths = sorted({binding.program, *programs, *libraries})
        return list(self._hosts.links[self._host].agent.digests(paths=paths)) if programs else []

    @contextlib.contextmanager
    def _agent(self) -> Iterator[Service]:
        try:
            yield self._hosts.links[self._host].agent
        except RigFault as fault:
            if fault.finding.cause is not Cause.RIG_UNFIT:
                raise
            message = f"the base file cannot be kept in {self._folder}"
            raise unfit(Cause.RIG_UNFIT, message, lines=[fault.finding.message]) from None

    def _size(self, path: str) -> int | None:
        (facts,) = self._hosts.links[self._host].agent.inspect(paths=[path])
        return facts["size"] if facts else None

    def scores(self) -> Scores | None:
        """The reference's own, if its base is there and whole."""
        with contextlib.suppress(ValueError, KeyError, TypeError), self._agent() as agent:
            kept = json.loads(agent.kept(self._folder, self._key))
            if kept["size"] == self._size(self.path):
                return Scores(**kept["scores"])
        return None

    def keep(self, scores: Scores) -> None:
        """Makes the draft the base. Its size is kept too, which shows a later loss."""
        facts = {"size": self._size(self.draft), "scores": dataclasses.asdict(scores)}
        with self._agent() as agent:
            agent.keep(self._folder, self._key, self.draft, json.dumps(facts), KEPT)

    def discard(self) -> None:
        with self._agent() as agent:
            for path in (posixpath.join(self._folder, f"{self._key}.json"), self.path, self.draft):
                agent.remove_claimed(path)
