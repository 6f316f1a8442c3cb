"""What a run reports: verdicts, causes, metrics and findings, and the exceptions that end a test."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from pytest_rig.core.reproduction import Reproduction


class Verdict(StrEnum):
    """Listed worst first, which is the order in which verdicts roll up."""

    INTERRUPTED = "interrupted"
    ERROR = "error"
    FAIL = "fail"
    BLOCKED = "blocked"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"
    KNOWN_FAILURE = "known-failure"
    SKIPPED = "skipped"
    NOT_RUN = "not-run"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of these verdicts, or `not-run` if there is none."""
    return min(verdicts, key=list(Verdict).index, default=Verdict.NOT_RUN)


class Release(StrEnum):
    """The verdict on deploying the candidate."""

    DEPLOY = "deploy"
    DO_NOT_DEPLOY = "do-not-deploy"
    NOT_SHOWN = "not-shown"


class Cause(StrEnum):
    """The kind of a fault. docs/causes.md explains each."""

    ASSERTION = "assertion"
    WRONG_BUILD = "wrong-build"
    FLOOR_BREACHED = "floor-breached"
    FLOOR_UNMEASURABLE = "floor-unmeasurable"
    WORKER_DIED = "worker-died"
    SERVER_DIED = "server-died"
    STALLED = "stalled"
    HOST_LOST = "host-lost"
    OUT_OF_MEMORY = "out-of-memory"
    BAD_ARGUMENT = "bad-argument"
    BAD_MODEL = "bad-model"
    UNSUPPORTED = "unsupported"
    RPC_VERSION_MISMATCH = "rpc-version-mismatch"
    BUILD_SKEW = "build-skew"
    PORT_IN_USE = "port-in-use"
    RIG_BUSY = "rig-busy"
    RESTORE_FAILED = "restore-failed"
    WORKER_UNUSED = "worker-unused"
    CPU_FALLBACK = "cpu-fallback"
    CONFIG_DRIFT = "config-drift"
    FEATURE_INACTIVE = "feature-inactive"
    PARITY_BROKEN = "parity-broken"
    KV_LOST = "kv-lost"
    LEAK = "leak"
    DEGENERATE_OUTPUT = "degenerate-output"
    NO_OVERLAP = "no-overlap"
    CACHE_NOT_REUSED = "cache-not-reused"
    CONTEXT_OVERFLOW = "context-overflow"
    API_BROKEN = "api-broken"
    SLOWER = "slower"
    COSTLIER = "costlier"
    MEMORY_GROWTH = "memory-growth"
    BAR_MISSED = "bar-missed"
    RIG_UNFIT = "rig-unfit"
    REQUEST_FAILED = "request-failed"
    NOT_COLD = "not-cold"
    NOT_MEASURED = "not-measured"
    COLLAPSE = "collapse"
    PRODUCTION_UNHEALTHY = "production-unhealthy"
    HARNESS_ERROR = "harness-error"

    @property
    def verdict(self) -> Verdict:
        return Verdict.ERROR if self in _FAULTS_OF_THE_RIG else Verdict.FAIL


# These say nothing about the variant under test. Every other cause does, and is a `fail`.
_FAULTS_OF_THE_RIG = frozenset(
    {
        Cause.WRONG_BUILD,
        Cause.FLOOR_UNMEASURABLE,
        Cause.HOST_LOST,
        Cause.BAD_ARGUMENT,
        Cause.BAD_MODEL,
        Cause.RPC_VERSION_MISMATCH,
        Cause.BUILD_SKEW,
        Cause.PORT_IN_USE,
        Cause.RIG_BUSY,
        Cause.RESTORE_FAILED,
        Cause.CONTEXT_OVERFLOW,
        Cause.RIG_UNFIT,
        Cause.NOT_MEASURED,
        Cause.PRODUCTION_UNHEALTHY,
        Cause.HARNESS_ERROR,
    }
)


@dataclass(frozen=True)
class Metric:
    value: float
    unit: str = ""


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong. With no cause, it says why the evidence does not decide."""

    cause: Cause | None
    message: str
    process: str | None = None
    lines: tuple[str, ...] = ()
    """The log lines or other evidence that show it."""
    blameless: bool = False
    """The variant under test had no part in it: it happened to the baseline, or before anything booted."""
    crashed: bool | None = False
    """The process did not choose to end. None: a wrapper script hides how it ended."""
    fix: str | None = None
    """The end of the message, where that says what to do."""
    suspects: Cause | None = None
    """For a finding with no cause: the cause that it gets if the baseline passes the same test."""
    may_be_the_model: bool = False
    """For a finding with no cause: the model may be unable to show this, on any build. The test is then skipped."""
    variant: str | None = None
    """The variant that could not run the rig's own launch."""
    key: str | None = None
    """Which fault this is, within its cause and process: the same text on every build, seed and run.

    The check chooses it, such as "stream-has-no-end" or "recall[slot 0]". It never comes from the message.
    """
    size: float = 1.0
    """How bad it is. Larger is worse, and only findings with the same key are compared."""
    cut_short: bool = False
    """It ended its check, so something that the check would have measured is unknown."""
    reproduction: Reproduction | None = field(default=None, repr=False)
    """The requests that show it. Without them, a report looks for them among all that the test sent."""

    @property
    def verdict(self) -> Verdict:
        if self.cause is None:
            return Verdict.INCONCLUSIVE
        return Verdict.ERROR if self.blameless else self.cause.verdict

    def __str__(self) -> str:
        where = f" [{self.process}]" if self.process else ""
        head = f"{self.cause or Verdict.INCONCLUSIVE}{where}: {self.message}"
        return "\n".join([head, *(f"    {line}" for line in self.lines)])


class RigFault(Exception):
    """Ends a test with one or more findings. The worst comes first, and a named cause before a mere missed bar."""

    def __init__(self, *findings: Finding) -> None:
        def rank(finding: Finding) -> tuple[int, bool]:
            return list(Verdict).index(finding.verdict), finding.cause is Cause.BAR_MISSED

        self.findings = tuple(sorted(findings, key=rank))
        super().__init__("\n".join(map(str, self.findings)))

    @classmethod
    def of(
        cls,
        cause: Cause | None,
        message: str,
        process: str | None = None,
        lines: Iterable[str] = (),
        *,
        key: str | None = None,
    ) -> RigFault:
        return cls(Finding(cause, message, process, tuple(lines), key=key))

    @property
    def finding(self) -> Finding:
        return self.findings[0]


class RequestFailed(RigFault):
    """The server answered with an error, or broke off."""

    def __init__(self, *findings: Finding, status: int | None = None, body: str = "") -> None:
        super().__init__(*findings)
        self.status = status
        """None if no whole answer came."""
        self.body = body


def unfit(
    cause: Cause, problem: str, process: str | None = None, lines: Iterable[str] = (), *, fix: str | None = None
) -> RigFault:
    """A fault that blames the rig and not the build, whatever its cause. `fix` says what the user can do."""
    message = f"{problem}; {fix}" if fix else problem
    return RigFault(Finding(cause, message, process, tuple(lines), blameless=True, fix=fix))


class DeadlineReached(BaseException):
    """The run must end now to give the rig back in time. No `except Exception` in a test may swallow it."""


class NotApplicable(Exception):
    """The rig lacks what a test needs, so the test is skipped with this reason."""


class InputError(Exception):
    """Something that the user gave us is wrong. The message names it and its fix; no traceback is shown."""
