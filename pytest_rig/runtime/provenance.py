"""What a run's boots have really run, so that a change in mid-run is noticed and two builds can be told apart."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, Finding, unfit
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import file_identities
from pytest_rig.plan.launch import Launch, fingerprint, resolve
from pytest_rig.runtime.changes import BuildFacts, upgrade
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.inputs import files_of


class Provenance:
    def __init__(self, hosts: Hosts, expected: Sequence[Launch]) -> None:
        self._hosts = hosts
        self._folders = {launch.server.bin for launch in expected if launch.variant in (BASELINE, CANDIDATE)}
        self._builds: dict[str, BuildFacts] = {}
        self._alike: dict[str, set[str]] = {}
        self._inputs: dict[str, Json] = {}
        self._files: dict[tuple[str | None, str], str | None] = {}

    @property
    def twins(self) -> list[list[str]]:
        """Pairs of variants that booted with the same code, argv and environment."""
        pairs = {pair for variants in self._alike.values() for pair in itertools.combinations(sorted(variants), 2)}
        return [list(pair) for pair in sorted(pairs)]

    @property
    def upgrade(self) -> Json:
        """Empty until both builds have booted."""
        return upgrade(self._builds[BASELINE], self._builds[CANDIDATE]) if len(self._builds) == 2 else {}

    def note(self, deployment: Deployment) -> None:
        """Of a server that has just become ready."""
        launch, found = deployment.launch, deployment.identities.values()
        if code := {each.process: sorted(map(str, set(each.files.values()))) for each in found}:
            self._alike.setdefault(fingerprint([launch.shape, code]), set()).add(launch.variant)
        for identity in found:
            for path, digest in identity.files.items():
                if self._files.setdefault((identity.host, path), digest) != digest:
                    raise unfit(Cause.WRONG_BUILD, f"{path} has changed since this run began", identity.process)
        is_first = launch.variant in {BASELINE, CANDIDATE} - self._builds.keys() and not launch.request.overrides
        if is_first and len(self._folders | {launch.server.bin}) > 1:
            self._builds[launch.variant] = BuildFacts.of(deployment)

    def inputs_of(self, launch: Launch) -> list[Json]:
        if launch.server.attached:
            return []
        return file_identities(self._hosts.links[launch.server.host], list(files_of(self._hosts, launch)))

    def changed_inputs(self, launch: Launch) -> list[Finding]:
        """The rig's files that are not what they were at first. A test may do as it likes with those that it adds."""
        plain = resolve(launch.rig, dataclasses.replace(launch.request, overrides=()))
        return [
            Finding(Cause.BAD_MODEL, f"{each['path']} has changed since this run began", SERVER)
            for each in self.inputs_of(plain)
            if self._inputs.setdefault(each["path"], each) != each
        ]
