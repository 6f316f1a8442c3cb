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
    """The value, or null if it is not finite."""
    unit: str = ""
    """Its unit."""


class BarRecord(MetricRecord):
    metric: str
    """The metric's name."""
    bar: str
    """The bar, in words."""
    gating: bool
    """Whether a miss fails."""
    holds: bool
    """Whether the value meets it."""


class FindingRecord(_Record):
    verdict: Verdict
    """`fail`, `error` or `inconclusive`."""
    cause: str | None = None
    """Its cause, or null if it is inconclusive."""
    process: str | None = None
    """A worker's name, or `server`."""
    message: str = ""
    """What happened."""
    lines: list[str] = []
    """The log lines that show it."""
    variant: str | None = None
    """The variant that could not run the rig's own launch, if any."""
    key: str = ""
    """Which fault it is, on any build and seed.

    It is unique within its cause and process, and empty in the records of release 0.1.0.
    """
    size: float | None = None
    """How bad it is; larger is worse.

    None where nobody has said: for a plain `assert`, or a finding that was given no key.
    """
    reproduction: Reproduction | None = None
    """The `requests` that show it, the `expectations` that a good build meets, and the `good` and `bad` reply.

    None unless its check has named them.
    """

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
    """Its name."""
    path: str
    """Its file, relative to the run's folder."""
    kind: str = "text"
    """`text`, `log`, `file`, or `table`, which is a JSON list of rows.

    A table's `title` says which it is. `memory` has at most 512 rows a device, thinned so that no minimum is lost.
    Charts are drawn from these tables, with these columns:

        turns                    conversation, turn, depth, cached, prefilled, generated, ttft, prefill_rate,
                                 decode_rate, sent, first_token, last_token
        memory                   device, t, free_mib, floor_mib
        trace before the breach  device, t, free_mib
        ratios                   metric, variant, ratio, low, high, verdict, pairs, margin
        rounding                 case, depth, difference, rounding, limit
        sweep                    parameter, value, prefill_rate, decode_rate, ttft; outcome if it did not run
    """
    start: int = 0
    """For a log: the first byte that was written during the test."""
    end: int | None = None
    """The end of that range."""


class Step(_Record):
    """A scenario's or a check's result."""

    title: str
    """What it did."""
    judged: bool = False
    """False if it was only recorded."""
    seconds: float = 0.0
    """How long a scenario took."""
    metrics: dict[str, MetricRecord] = {}
    """As for a test."""
    bars: list[BarRecord] = []
    """Each bar that was applied, with the metric's `value` and `unit`."""
    findings: list[FindingRecord] = []
    """As for a test."""
    notes: list[str] = []
    """As for a test."""
    changes: list[str] = []
    """How the candidate differs from the baseline without being worse."""
    attachments: list[Attachment] = []
    """As for a test."""


class LaunchRecord(_Record):
    variant: str
    """The variant that was launched."""
    cell: str | None = None
    """Its cell."""
    key: str = ""
    """A digest of the launch."""
    shape: str = ""
    """A digest that is equal for launches that differ only in their binaries."""


class BootRecord(LaunchRecord):
    rehearsal: bool = False
    """It ran a generated model on the CPU, and not the rig's own launch."""
    fresh: bool = False
    """Its test needed a boot of its own.

    No running launch would have done: it was a sample of an A/B, a tool in the server's place, or `fresh=True`.
    """
    seconds: float = 0.0
    """Until it was ready, or had failed."""
    commands: list[dict[str, Any]] = []
    """The `process`, `host`, `argv` and `env` of each process."""
    files: dict[str, dict[str, Any]] = {}
    """By process: its `host`, and the `sha256` of each file that it loaded, or its `image`.

    The files are the executable and llama.cpp's libraries, by path. An image has `name`, `id` and `digest`.
    """
    model: dict[str, Any] = {}
    """Its `path`, `size`, `mtime`, and `sampled_sha256`, a digest of parts of the file."""
    inputs: list[dict[str, Any]] = []
    """The same for further shards, a template or a projector."""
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
    """One test's entry in run.json."""

    __test__ = False

    id: str
    """pytest's node id. In the rehearsal, it ends in `-rehearsal]`. A rig that could not be given back adds
    `giving_back[rig=NAME]`.
    """
    rig: str
    """The rig's name."""
    verdict: Verdict = Verdict.NOT_RUN
    """Its verdict."""
    cause: str | None = None
    """The cause of the worst finding."""
    process: str | None = None
    """The process of the worst finding."""
    message: str = ""
    """All findings as text, or the reason for a skip."""
    metrics: dict[str, MetricRecord] = {}
    """Metrics by name, such as `least_free_mib[gpu0]`. One that is measured again gets `#2`."""
    selector: str | None = None
    """What selects it on pytest's command line, where that is not its id.

    It is relative to the folder in which pytest ran.
    """
    description: str = ""
    """Its docstring."""
    gates: list[str] = []
    """Its gates' markers."""
    cell: str | None = None
    """Its cell."""
    started: float | None = None
    """Seconds since the epoch, or null if it never began."""
    seconds: float = 0.0
    """Its length. A release's shared boots count for the tests that they serve."""
    findings: list[FindingRecord] = []
    """What went wrong, worst first."""
    notes: list[str] = []
    """What qualifies the verdict."""
    steps: list[Step] = []
    """Each scenario and check."""
    attachments: list[Attachment] = []
    """Its logs, and what it attached itself."""
    launches: list[LaunchRecord] = []
    """The launches that it asked for."""
    boots: list[int] = []
    """Its places in the rig's `launches`, counted from 1."""
    tokens: int = 0
    """How many tokens were generated for it."""
    used_production: bool = False
    """Whether it sent requests to production."""
    stand_in: bool = False
    """It ran in the rehearsal, on a generated model and the CPU."""
    pre_existing: bool = False
    """The baseline has all of its findings too."""
    baseline_findings: list[FindingRecord] = []
    """The same test's findings on the baseline, if it ran there."""
    accepted_findings: list[FindingRecord] = []
    """Those that `pytest-rig accept` has accepted for this pair of builds."""
    cut_short: bool = False
    """A fault ended it early, so some of what it checks is unknown."""
    skipped_by: SkippedBy | None = None
    """`launch` (it does not apply), `test`, `marker`, or `rehearsal` (its twin decides)."""
    carried_from: str | None = None
    """The run from which `--rig-resume` kept this pass."""
    rested_on: list[BootRecord] = []
    """That run's boots."""
    basis: str | None = None
    """A digest of the test's source, launches and bars, for `--rig-resume`."""
    basis_parts: dict[str, str] = {}
    """A digest of each part of `basis`.

    With them, `--rig-resume` can say which one has changed.
    """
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
    """What reports call it."""
    required: bool = False
    """Whether a release needs a result from it."""
    ran: int = 0
    """Its tests that reached a verdict of their own. With fewer than `total`, it is partial."""
    total: int = 0
    """Its tests in the suite, plus `unread`."""
    unread: int = 0
    """Files that could not be collected, and may hold tests of this gate."""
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
    """Its place in the rig's table, such as `cells.d.bars.recall`."""
    metric: str
    """The metric's name."""
    bar: str
    """The bar, in words."""
    gating: bool = True
    """Whether a miss fails."""
    cell: str | None = None
    """Its cell."""
    of_production: bool = False
    """Whether it is for the sanity check."""
    outcome: BarOutcome = BarOutcome.NOT_RUN
    """`held`, `missed`, `never-measured` or `not-run`."""


class UnreadFile(_Record):
    path: str
    """A test file that pytest did not collect."""
    why: str
    """The reason."""
    on_purpose: bool = False
    """Whether pytest was told to ignore it."""


class RigRecord(_Record):
    verdict: Verdict = Verdict.NOT_RUN
    """The worst of its tests' verdicts."""
    release: Release | None = None
    """In a release: `deploy`, `do-not-deploy` or `not-shown`."""
    lacks_baseline: bool = False
    """True if the rig has no baseline."""
    differences: list[str] = []
    """The flags and model in which the candidate's launch differs from the baseline's."""
    gates: dict[str, Verdict] = {}
    """A verdict for each gate's marker."""
    boots: int = 0
    """The number of boots."""
    gate_details: dict[str, GateRecord] = {}
    not_selected: list[str] = []
    """The ids of the suite's other tests."""
    bars: list[ConfiguredBar] = []
    unmatched_events: list[str] = []
    """Those of `logs.events` that have no sample, and matched no line of this run."""
    lost: list[str] = []
    """Logs that lack lines, as the disk was full."""
    notes: list[str] = []
    """Remarks on the rig."""
    twins: list[list[str]] = []
    """Pairs of variants with the same binaries, argv and environment: A/A."""
    upgrade: dict[str, Any] = {}
    """The commits of `baseline` and `candidate`, their `changes`, and what each was `made_from`.

    It is filled in where two different builds ran. `made_from` has each build's archive or CMake options, where known.
    """
    hosts: dict[str, dict[str, Any]] = {}
    """By host: `hostname`, `machine`, `cpu`, `cores`, `system`, `python`, `round_trip_ms`, and `gpus` with `name`,
    `uuid` and `driver`. This machine is `local`.
    """
    launches: list[BootRecord] = []
    """Each boot."""
    production: dict[str, Any] = {}
    """`was_up`, `is_up`, and free MiB by device `before`, `drained` and `after`."""
    downtime: float | None = None
    """Seconds for which production was stopped or, without one, the rig's own launch was in use."""
    least_downtime: float | None = None
    """The fewest seconds in which a release can be decided on this launch.

    It follows from the measured boot and rates.
    """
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
    """A whole run.json."""

    format: int = FORMAT
    """The format's number, 1."""
    verdict: Verdict = Verdict.INTERRUPTED
    """The worst of the rigs' verdicts."""
    seed: int = 0
    """The value for `--rig-seed`."""
    version: str = ""
    """pytest-rig's version."""
    command: list[str] = []
    """pytest's arguments, with keys masked."""
    started: float = 0.0
    """Seconds since the epoch."""
    seconds: float = 0.0
    """The run's length."""
    strict: bool = False
    """Whether `--rig-strict` was given."""
    notes: list[str] = []
    """Remarks on the whole run."""
    rigs: dict[str, RigRecord] = {}
    """A rig for each name."""
    unread: list[UnreadFile] = []
    """Files of the suite that pytest did not collect."""
    tests: list[TestRecord] = []
    """The selected tests, in their order."""

    @property
    def succeeded(self) -> bool:
        """Whether pytest exits with 0: all that was asked for is decided, and holds."""
        is_held_back = any(rig.release not in (None, Release.DEPLOY) for rig in self.rigs.values())
        return self.verdict is Verdict.PASS and not is_held_back

    def tests_of(self, rig: str, gate: str | None = None) -> list[TestRecord]:
        return [test for test in self.tests if test.rig == rig and (gate is None or gate in test.gates)]
