"""The cache of base files, in which llama-perplexity stores the reference's logits.

A base file stays on the server's host. Its name is a digest of everything that the logits depend on.
"""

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
"""How many base files stay, the last used ones. Each takes two bytes a word of the vocabulary for each scored token."""

_BETWEEN_PATHS = re.compile(r",|:(?![\\/])")
"""Splits a flag's value, such as `a.gguf:0.5,b.gguf`, but not after a Windows drive letter."""


class BaseFile:
    """One reference's entry in the cache. The tool writes to `draft`, and `keep` moves that to `path`."""

    def __init__(self, deployment: Deployment, workload: object) -> None:
        """`deployment` is the reference's, with its workers up. `workload` stands for the text and how it is read."""
        self._hosts = deployment.hosts
        self._launch = deployment.launch
        self._host = self._launch.server.host
        self._link = self._hosts.links[self._host]
        folder = "~/.cache/pytest-rig/quality" if self._host else str(cache_dir() / "quality")
        self._folder = self._link.path(folder)

        nonce = secrets.token_hex(4)
        # If some of the code is unknown, the nonce makes a name that no later run will look for.
        self._key = fingerprint([workload, self._dependencies(deployment) or nonce])
        self.path = posixpath.join(self._folder, f"{self._key}.kld")
        self.draft = posixpath.join(self._folder, f"{self._key}.{nonce}.partial")

    def _dependencies(self, deployment: Deployment) -> object:
        """All that the logits depend on but the text: flags, files, GPUs and code. None if some code is unknown."""
        hosts, launch = self._hosts, self._launch
        if any(worker.attached for worker in launch.workers):
            return None
        digests_by_process = [self._tool_digests()]
        for worker in launch.workers:
            digests_by_process.append(list(deployment.identity(worker.name).files.values()))
        if not all(digests and all(digests) for digests in digests_by_process):
            return None
        code = [sorted(map(str, digests)) for digests in digests_by_process]

        model = file_identities(self._link, list(files_of(hosts, launch)))
        other_files = self._link.agent.inspect(paths=self._possible_paths())
        gpus = []
        for process in launch.owned:
            gpus.append([gpu["uuid"] for gpu in hosts.devices.gpus_of(process.config)])
        return [launch.shape, model, other_files, gpus, code]

    def _possible_paths(self) -> list[str]:
        """Every value of the launch's flags, taken as a path: a flag may name a further file, such as an adapter."""
        paths = []
        for flag in self._launch.server.flags:
            for word in _BETWEEN_PATHS.split(flag.value):
                if word:
                    paths.append(path_of(self._hosts, self._host, word))
        return paths

    def _tool_digests(self) -> list[str | None]:
        """Digests of the program and the llama.cpp libraries that the tool really loads. Empty if they are unknown.

        The dynamic linker is asked, because a wrapper script can hide nothing from it.
        """
        server = self._launch.server
        programs = self._hosts.programs
        if server.image:
            return [str(programs.launcher(server).contents(""))]
        binding = programs.binding(server, perplexity.PROGRAM)
        linker_log = programs.ask(server, binding, ["--help"], LD_DEBUG="libs").output
        executables = re.findall(r"initialize program: (/.+)", linker_log)
        if not executables:
            return []
        libraries = re.findall(r"calling init: (.+)", linker_log)
        own_libraries = [path for path in libraries if is_own_library(posixpath.basename(path))]
        paths = sorted({binding.program, *executables, *own_libraries})
        return list(self._link.agent.digests(paths=paths))

    @contextlib.contextmanager
    def _agent(self) -> Iterator[Service]:
        """The host's agent. If it cannot use a file, the error says that this is about the cache."""
        try:
            yield self._link.agent
        except RigFault as fault:
            if fault.finding.cause is not Cause.RIG_UNFIT:
                raise
            message = f"the base file cannot be kept in {self._folder}"
            raise unfit(Cause.RIG_UNFIT, message, lines=[fault.finding.message]) from None

    def _size(self, path: str) -> int | None:
        """The size of a file on the server's host, or None if it is missing."""
        (facts,) = self._link.agent.inspect(paths=[path])
        return facts["size"] if facts else None

    def scores(self) -> Scores | None:
        """The reference's cached scores. None unless its base file is there and has the size that it was saved with."""
        with contextlib.suppress(ValueError, KeyError, TypeError), self._agent() as agent:
            entry = json.loads(agent.kept(self._folder, self._key))
            if entry["size"] == self._size(self.path):
                return Scores(**entry["scores"])
        return None

    def keep(self, scores: Scores) -> None:
        """Makes the draft the base file, stores its size and scores beside it, and drops the oldest entries."""
        entry = {"size": self._size(self.draft), "scores": dataclasses.asdict(scores)}
        with self._agent() as agent:
            agent.keep(self._folder, self._key, self.draft, json.dumps(entry), KEPT)

    def discard(self) -> None:
        """Removes the base file, its scores and the draft."""
        scores_path = posixpath.join(self._folder, f"{self._key}.json")
        with self._agent() as agent:
            for path in (scores_path, self.path, self.draft):
                agent.remove_claimed(path)
