"""run.json. Keys are only ever added, and a reader keeps those that it does not know."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from pytest_rig.config.gates import REQUIRED_IN_OLD_RECORDS
from pytest_rig.core.outcomes import Cause, Finding, Release, Verdict
from pytest_rig.core.reproduction import Reproduction

FORMAT = 1


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow")


class MetricRecord(_Record):
    value: float | None
    """None for a value that JSON cannot hold."""
    unit: str = ""


class BarRecord(MetricRecord):
    metric: str
    bar: str
    gating: bool
    holds: bool


class FindingRecord(_Record):
    verdict: Verdict
    cause: str | None = None
    process: str | None = None
    message: str = ""
    lines: list[str] = []
    variant: str | None = None
    """The one that could not run the rig's own launch."""
    key: str = ""
    """Which fault it is, within its cause and process. Empty in the records of release 0.1.0."""
    size: float | None = None
    """How bad it is. None where nobody has said: for a plain `assert`, or a finding that was given no key."""
    reproduction: Reproduction | None = None
    """The requests that show it, if its check has named them."""

    @classmethod
    def of(cls, finding: Finding) -> FindingRecord:
        has_size = finding.key is not None and finding.cause is not Cause.ASSERTION and math.isfinite(finding.size)
        return cls(
            verdict=finding.verdict,
            cause=finding.cause,
            process=finding.process,
            message=finding.message,
            lines=list(finding.lines),
            variant=finding.variant,
            key=finding.key or finding.cause or finding.verdict,
            size=finding.size if has_size else None,
            reproduction=finding.reproduction,
        )

    def __str__(self) -> str:
        where = f" [{self.process}]" if self.process else ""
        head = f"{self.cause or self.verdict}{where}: {self.message}"
        return "\n".join([head, *(f"    {line}" for line in self.lines)])


class Attachment(_Record):
    title: str
    path: str
    """Relative to the run folder."""
    kind: str = "text"
    """text, log, file, or table (a JSON list of rows, which `title` names: turns, memory, sweep...)."""
    start: int = 0
    end: int | None = None
    """For a log: the bytes that were written during the test."""


class Step(_Record):
    """A scenario's or a check's result."""

    title: str
    judged: bool = False
    seconds: float = 0.0
    metrics: dict[str, MetricRecord] = {}
    bars: list[BarRecord] = []
    findings: list[FindingRecord] = []
    notes: list[str] = []
    changes: list[str] = []
    """How the candidate differs from the baseline without being worse."""
    attachments: list[Attachment] = []


class LaunchRecord(_Record):
    variant: str
    cell: str | None = None
    key: str = ""
    shape: str = ""
    """Equal for launches that differ at most in their binaries."""


class BootRecord(LaunchRecord):
    rehearsal: bool = False
    """It ran a generated model on the CPU, and not the rig's own launch."""
    fresh: bool = False
    """Its test needed a boot of its own, so no running launch would have done."""
    seconds: float = 0.0
    commands: list[dict[str, Any]] = []
    """process, host, argv and env of each."""
    files: dict[str, dict[str, Any]] = {}
    """By process: its host, and the sha256 by path of what it loaded."""
    model: dict[str, Any] = {}
    inputs: list[dict[str, Any]] = []
    """Like `model`, for the launch's other files: further shards, a template, a projector."""
    build: str | None = None
    """As the server gives it, with the commit."""


class SkippedBy(StrEnum):
    LAUNCH = "launch"
    """The rig, the launch or the model lacks what the test needs."""
    TEST = "test"
    """The test's own condition: `pytest.skip` or `skipif`."""
    MARKER = "marker"
    """A `skip` marker, which switches a test off whether it applies or not."""
    REHEARSAL = "rehearsal"
    """The same test decides elsewhere: for one on the stand-in, on the real launch; and the other way round."""


class TestRecord(_Record):
    __test__ = False

    id: str
    rig: str
    verdict: Verdict = Verdict.NOT_RUN
    cause: str | None = None
    process: str | None = None
    message: str = ""
    metrics: dict[str, MetricRecord] = {}
    selector: str | None = None
    """What selects it from the folder in which pytest ran, where that is not its id."""
    description: str = ""
    gates: list[str] = []
    cell: str | None = None
    started: float | None = None
    """Seconds since the epoch."""
    seconds: float = 0.0
    findings: list[FindingRecord] = []
    notes: list[str] = []
    steps: list[Step] = []
    attachments: list[Attachment] = []
    launches: list[LaunchRecord] = []
    boots: list[int] = []
    """Numbers, from 1, in the rig's `launches`."""
    tokens: int = 0
    """How many it had generated."""
    used_production: bool = False
    stand_in: bool = False
    """It ran in the rehearsal: on a generated model and the CPU, and not on the rig's own launch."""
    pre_existing: bool = False
    """The baseline has all of its findings too."""
    baseline_findings: list[FindingRecord] = []
    """Those of the same test on the baseline, if it was run there."""
    accepted_findings: list[FindingRecord] = []
    """Those that `pytest-rig accept` has accepted of this test, for this pair of builds."""
    cut_short: bool = False
    """A fault ended it early, so some of what it checks is unknown."""
    skipped_by: SkippedBy | None = None
    carried_from: str | None = None
    rested_on: list[BootRecord] = []
    """For a pass that was carried over: the earlier run's boots."""
    basis: str | None = None
    """A digest of the test's source, launches and bars, for `--rig-resume`."""
    basis_parts: dict[str, str] = {}
    """A short digest of each thing in `basis` by name, so that `--rig-resume` can say which one has changed."""
    sources: dict[str, str | None] = {}
    """Digests of the user's modules that were loaded when it passed."""

    @model_validator(mode="after")
    def _fill_in_baseline_findings(self) -> Self:
        """A record of release 0.1.0 says only that the baseline had the same findings."""
        if self.pre_existing and "baseline_findings" not in self.model_fields_set:
            self.baseline_findings = list(self.findings)
        return self

    @property
    def name(self) -> str:
        return self.id.rpartition("::")[2]


class GateRecord(_Record):
    title: str
    required: bool = False
    """A release of this rig needs a result from it."""
    ran: int = 0
    """Tests that reached a verdict of their own."""
    total: int = 0
    unread: int = 0
    """How many of the total are files that could not be collected, and may hold tests of this gate."""
    unmeasured: list[str] = []
    """The bars on its tests that nothing measured."""


class BarOutcome(StrEnum):
    HELD = "held"
    MISSED = "missed"
    NEVER_MEASURED = "never-measured"
    NOT_RUN = "not-run"
    """Tests that might measure it did not run to their end."""


class ConfiguredBar(_Record):
    key: str
    """Within the rig's table, such as cells.d.bars.recall."""
    metric: str
    bar: str
    gating: bool = True
    cell: str | None = None
    of_production: bool = False
    outcome: BarOutcome = BarOutcome.NOT_RUN


class UnreadFile(_Record):
    path: str
    why: str
    on_purpose: bool = False


class RigRecord(_Record):
    verdict: Verdict = Verdict.NOT_RUN
    release: Release | None = None
    """The verdict on deploying, if the run was a release."""
    lacks_baseline: bool = False
    differences: list[str] = []
    """How the candidate's launch differs from the baseline's, apart from its binaries."""
    gates: dict[str, Verdict] = {}
    boots: int = 0
    gate_details: dict[str, GateRecord] = {}
    not_selected: list[str] = []
    bars: list[ConfiguredBar] = []
    unmatched_events: list[str] = []
    """Those of `logs.events` that have no sample, and matched no line of this run."""
    lost: list[str] = []
    """Logs that lack lines, as the disk was full."""
    notes: list[str] = []
    twins: list[list[str]] = []
    """Pairs of variants with the same binaries, argv and environment: A/A."""
    upgrade: dict[str, Any] = {}
    """Where two different builds ran: the `baseline`'s and `candidate`'s commits, and the `changes` for an owner."""
    hosts: dict[str, dict[str, Any]] = {}
    launches: list[BootRecord] = []
    production: dict[str, Any] = {}
    downtime: float | None = None
    """Seconds for which production was stopped or, on a rig without one, for which the rig's own launch was in use."""
    least_downtime: float | None = None
    """The fewest seconds in which a release can be decided on this launch, by its measured boot and rates."""
    depth: int | None = None
    """The most tokens that a slot of the candidate's own launch held during the run."""
    first_bad: str | None = None
    """The first release or commit that has the regression, if a bisection has found it."""
    last_good: str | None = None
    """The newest one before it."""

    @model_validator(mode="after")
    def _fill_in_required_gates(self) -> Self:
        """Without this, an old release that lacked a gate would no longer say why it was not shown."""
        for marker, gate in self.gate_details.items():
            if "required" not in gate.model_fields_set:
                gate.required = marker in REQUIRED_IN_OLD_RECORDS
        return self


class RunRecord(_Record):
    format: int = FORMAT
    verdict: Verdict = Verdict.INTERRUPTED
    seed: int = 0
    version: str = ""
    command: list[str] = []
    started: float = 0.0
    seconds: float = 0.0
    strict: bool = False
    notes: list[str] = []
    rigs: dict[str, RigRecord] = {}
    unread: list[UnreadFile] = []
    """Files of the suite that pytest did not collect."""
    tests: list[TestRecord] = []

    @property
    def succeeded(self) -> bool:
        """Whether pytest exits with 0: all that was asked for is decided, and holds."""
        is_held_back = any(rig.release not in (None, Release.DEPLOY) for rig in self.rigs.values())
        return self.verdict is Verdict.PASS and not is_held_back

    def tests_of(self, rig: str, gate: str | None = None) -> list[TestRecord]:
        return [test for test in self.tests if test.rig == rig and (gate is None or gate in test.gates)]
