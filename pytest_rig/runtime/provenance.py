"""Remembers what a run's boots really ran, so that a build or a model that changes during the run is noticed.

Behind a wrapper script that clears its environment, or on a host without glibc, a replaced build shows only if its
commit differs.
"""

from __future__ import annotations

import dataclasses
import itertools
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_rig.agent.wire import Json
from pytest_rig.config.rig import BASELINE, CANDIDATE, SERVER
from pytest_rig.core.outcomes import Cause, DeadlineReached, Finding, RigFault
from pytest_rig.hosts import Hosts
from pytest_rig.hosts.identity import Identity, file_identities
from pytest_rig.plan.launch import Launch, ProcessPlan, fingerprint, resolve
from pytest_rig.runtime.changes import BuildFacts, upgrade
from pytest_rig.runtime.deployment import Deployment
from pytest_rig.runtime.inputs import files_of, path_of
from pytest_rig.runtime.targets import Target, current_target, first_target


@dataclass
class _Program:
    """What this run knows of one program: the server or the worker of one `bin`, on one host, in one environment."""

    plan: ProcessPlan
    target: Target | None
    """The build that it led to at first, if it is a wrapper, an image or the like."""
    files: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The SHA-256 by path of the files that the run's results rest on."""


class Provenance:
    """The builds and the input files of one rig's run, each as it was when the run first met it."""

    def __init__(self, hosts: Hosts, expected: Sequence[Launch]) -> None:
        self._hosts = hosts
        self._compared_bins = {launch.server.bin for launch in expected if launch.variant in (BASELINE, CANDIDATE)}
        self._build_facts: dict[str, BuildFacts] = {}
        self._variants_by_code: dict[str, set[str]] = {}
        self._inputs: dict[str, Json] = {}
        """By path, on the server's host."""
        self._programs: dict[str, _Program] = {}
        """Those of the rig's own launches, by `_program_key`."""
        self._first_boots: dict[str, Identity] = {}
        """By `_program_key`. These include the programs that a test runs in an environment of its own."""
        self._digests: dict[tuple[str | None, str], str | None] = {}
        """Of every file that a boot has loaded, by host and path."""
        self._has_looked_again = False

    @property
    def twins(self) -> list[list[str]]:
        """The pairs of variants that booted with the same code, argv and environment."""
        pairs: set[tuple[str, str]] = set()
        for variants in self._variants_by_code.values():
            pairs.update(itertools.combinations(sorted(variants), 2))
        return [list(pair) for pair in sorted(pairs)]

    @property
    def upgrade(self) -> Json:
        """What changes between the baseline's build and the candidate's. Empty until both have booted."""
        if len(self._build_facts) < 2:
            return {}
        return upgrade(self._build_facts[BASELINE], self._build_facts[CANDIDATE])

    def inputs_of(self, launch: Launch) -> list[Json]:
        """Return the identity of each file that a launch reads, as it is now. The model comes first."""
        if launch.server.attached:
            return []
        host = launch.server.host
        other_models = [path_of(self._hosts, host, path) for path in launch.server.more_files]  # a router's
        paths = dict.fromkeys([*files_of(self._hosts, launch), *other_models])
        return file_identities(self._hosts.links[host], list(paths))

    def changed_inputs(self, launch: Launch) -> list[Finding]:
        """Return a finding for each of the rig's input files that is not what it was when the run first met it.

        Files that a test adds to its launch are left out, since the test may do with them as it likes.
        """
        return self._changed_among(self.inputs_of(_without_overrides(launch)))

    def targets_of(self, launch: Launch) -> dict[str, Target]:
        """Return the build that each wrapper or image of a launch led to when the run first met it, by process."""
        targets = {}
        for plan in _without_overrides(launch).owned:
            if target := self._program(plan).target:
                targets[plan.name] = target
        return targets

    def before_boot(self, deployment: Deployment) -> None:
        """Note what a deployment is about to read and run. Raises a RigFault if an input file has changed."""
        deployment.inputs = self.inputs_of(deployment.launch)
        if changed := self.changed_inputs(deployment.launch):
            raise RigFault(*changed)
        self.targets_of(deployment.launch)

    def note(self, deployment: Deployment) -> None:
        """Note what a deployment that has just become ready runs. Raises a RigFault if its build has changed."""
        launch = deployment.launch
        code = {name: sorted(map(str, set(each.files.values()))) for name, each in deployment.identities.items()}
        if code:
            self._variants_by_code.setdefault(fingerprint([launch.shape, code]), set()).add(launch.variant)

        for plan in launch.owned:
            if identity := deployment.identities.get(plan.name):
                self._require_the_same_build(plan, identity)
                self._watch_files(plan, identity)

        if launch.variant in (BASELINE, CANDIDATE) and not launch.request.overrides:
            self._compared_bins.add(launch.server.bin)
            # The facts cost a saved slot, so they are collected only once, and only where there are two builds.
            # Those of a stand-in serve only until the rig's own launch has booted.
            known = self._build_facts.get(launch.variant)
            is_wanted = known is None or (known.of_stand_in and not launch.rig.is_stand_in)
            if len(self._compared_bins) > 1 and is_wanted:
                self._build_facts[launch.variant] = BuildFacts.of(deployment)

    def adopt(self, launch: Launch, files: Mapping[str, Mapping[str, str | None]]) -> None:
        """Treat an earlier run's boot, whose pass is carried over, as one of this run: it must not change either.

        `files` has the SHA-256 by path of what each process loaded, by the process's name.
        """
        self.changed_inputs(launch)
        for plan in launch.owned:
            for path, digest in files.get(plan.name, {}).items():
                self._program(plan).files.setdefault(path, digest)

    def look_again(self) -> list[Finding]:
        """Return a finding for everything that the run's results rest on and that is no longer what it was.

        This is for the end of a run: a verdict is about the files that were tested, and others may be in their place
        by now. It raises no RigFault, so that it cannot keep the rig from being given back. Only the first call
        looks, since the hosts are closed after it.
        """
        if self._has_looked_again:
            return []
        self._has_looked_again = True
        alarm = self._hosts.alarm
        if alarm.finding or alarm.past_deadline:
            return []  # the run has already failed for that, and nothing can be started on the hosts
        findings = []
        try:
            if self._inputs:
                link = self._hosts.links[self._hosts.rig.server.host]
                findings += self._changed_among(file_identities(link, list(self._inputs)))
            for program in self._programs.values():
                findings += self._changes_of(program)
        except RigFault as fault:
            message = f"the build could not be checked again at the end of the run: {fault.finding.message}"
            findings.append(dataclasses.replace(fault.finding, message=message, blameless=True))
        except DeadlineReached:
            message = "no time was left to check the build again at the end of the run"
            findings.append(Finding(Cause.NOT_MEASURED, message))
        return list({finding.message: finding for finding in findings}.values())  # programs share their libraries

    def _program(self, plan: ProcessPlan) -> _Program:
        """Return what the run knows of a process's program, and look at the program if this is the first time."""
        key = _program_key(plan)
        if key not in self._programs:
            self._programs[key] = _Program(plan, first_target(self._hosts, plan))
        return self._programs[key]

    def _changed_among(self, inputs: Sequence[Json]) -> list[Finding]:
        findings = []
        for identity in inputs:
            if self._inputs.setdefault(identity["path"], identity) != identity:
                findings.append(Finding(Cause.BAD_MODEL, _has_changed(identity["path"]), SERVER))
        return findings

    def _require_the_same_build(self, plan: ProcessPlan, identity: Identity) -> None:
        """Raise a RigFault unless a process runs the code that its program ran at its first boot."""
        for path, digest in identity.files.items():
            # Linux adds this to the path of a file that was replaced after the process had opened it.
            was_replaced = path.endswith(" (deleted)") and not path.startswith("/memfd:")
            if was_replaced or self._digests.setdefault((identity.host, path), digest) != digest:
                raise RigFault(_wrong_build(_has_changed(path.removesuffix(" (deleted)")), plan))

        # Behind a wrapper another build has other paths, so the files are compared by name too.
        first = self._first_boots.setdefault(_program_key(plan), identity)
        for name, digest in identity.code.items():
            if first.code.get(name, digest) != digest:
                message = f"{_leads_elsewhere(plan)}: it ran {first.executable}, and now runs {identity.executable}"
                raise RigFault(_wrong_build(f"{message}, whose {name} differs", plan))

    def _watch_files(self, plan: ProcessPlan, identity: Identity) -> None:
        """Add the files that a process has loaded to those that `look_again` checks."""
        program = self._programs.get(_program_key(plan))
        if program is None or identity.image:
            return  # a test's own environment may lead to the test's own files, and a container's files go with it
        files = dict(identity.files)
        if program.target and (folder := identity.env.get("PWD")):
            # A wrapper may change into a linked folder and use relative paths, which its target cannot show.
            paths = [posixpath.join(folder, posixpath.basename(path)) for path in identity.files]
            digests = self._hosts.links[plan.host].agent.digests(paths=paths)
            for path, digest in zip(paths, digests, strict=True):
                if digest and digest in identity.files.values():
                    files[path] = digest
        program.files = files | program.files

    def _changes_of(self, program: _Program) -> list[Finding]:
        """Return a finding if one of a program's files has changed, or if the program leads to another build now."""
        plan = program.plan
        digests = self._hosts.links[plan.host].agent.digests(paths=list(program.files))
        for (path, before), now in zip(program.files.items(), digests, strict=True):
            may_be_temporary = now is None and program.target is not None  # a wrapper may unpack its build each time
            if now != before and not may_be_temporary:
                return [_wrong_build(_has_changed(path), plan)]
        if program.target and current_target(self._hosts, plan) != program.target:
            return [_wrong_build(_leads_elsewhere(plan), plan)]
        return []


def _without_overrides(launch: Launch) -> Launch:
    """Return the launch as rigs.toml has it, without what a test has added."""
    return resolve(launch.rig, dataclasses.replace(launch.request, overrides=()))


def _program_key(plan: ProcessPlan) -> str:
    """Return a key that is equal for processes that must run the same build."""
    return fingerprint([plan.host, plan.bin, plan.flags.worker, plan.env])


def _has_changed(path: str) -> str:
    return f"{path} has changed since this run began"


def _leads_elsewhere(plan: ProcessPlan) -> str:
    return f"the build that {plan.bin} leads to has changed since this run began"


def _wrong_build(message: str, plan: ProcessPlan) -> Finding:
    return Finding(Cause.WRONG_BUILD, message, plan.name, blameless=True)
