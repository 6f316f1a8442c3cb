"""What a run reports: verdicts, causes, metrics and findings, and the exceptions that end a test."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from pytest_rig.core.reproduction import Reproduction

ABOUT_AS_BAD = 1.25
"""A finding may be this many times the size of the baseline's, and still be the same fault."""


class Verdict(StrEnum):
    """What came of a test. They are listed worst first, and a gate, a rig and a run take the worst of their tests'."""

    INTERRUPTED = "interrupted"
    """The run ended during it, or was killed."""
    ERROR = "error"
    """The rig or its config is at fault, so nothing was learned."""
    FAIL = "fail"
    """The variant under test is wrong, crashed or is too slow."""
    BLOCKED = "blocked"
    """A gate that it needs failed, the floor tripped earlier in its gate, or the rig cannot be used."""
    INCONCLUSIVE = "inconclusive"
    """It ran, but the evidence does not decide."""
    PASS = "pass"
    """It was shown to hold."""
    KNOWN_FAILURE = "known-failure"
    """It fails as the rig's `known_failures` says."""
    SKIPPED = "skipped"
    """The rig lacks something that the test needs."""
    NOT_RUN = "not-run"
    """It was not selected, or the run ended before it."""


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of these verdicts, or `not-run` if there is none."""
    return min(verdicts, key=list(Verdict).index, default=Verdict.NOT_RUN)


class Release(StrEnum):
    """The verdict on deploying the candidate."""

    DEPLOY = "deploy"
    DO_NOT_DEPLOY = "do-not-deploy"
    NOT_SHOWN = "not-shown"


class Cause(StrEnum):
    """The kind of a fault."""

    ASSERTION = "assertion"
    """A test's own `assert` or a build's test program failed, or the diff touches a protected path."""
    WRONG_BUILD = "wrong-build"
    """A binary is missing, does not run, lacks a symbol, is of another commit, changed during the run, or is the
    baseline's.
    """
    FLOOR_BREACHED = "floor-breached"
    """Free memory fell under a floor, or was predicted to. Shrink the launch, or find what else holds memory.

    Our processes were killed. If memory was low at the start, or predicted to be, nothing booted.
    """
    FLOOR_UNMEASURABLE = "floor-unmeasurable"
    """A memory sensor failed, a `gpu` was not found, or a process uses a GPU that the rig does not declare."""
    WORKER_DIED = "worker-died"
    """A worker ended. The message gives its status and last lines."""
    SERVER_DIED = "server-died"
    """The server ended. The message gives its status and last lines."""
    STALLED = "stalled"
    """A process is frozen, or nothing happened for `timeouts.stall`. Raise that if one batch takes so long."""
    HOST_LOST = "host-lost"
    """A host stopped answering. Its agent cleans up by itself; see `pytest-rig status`."""
    OUT_OF_MEMORY = "out-of-memory"
    """An allocation failed, or the kernel's OOM killer struck. Lower `-c`, or move layers with `-ts`."""
    BAD_ARGUMENT = "bad-argument"
    """A program refused a flag or value. `pytest-rig check` lists the flags that a binary lacks."""
    BAD_MODEL = "bad-model"
    """A model or an adapter is missing, damaged, made for another model, or was replaced during the run."""
    UNSUPPORTED = "unsupported"
    """The build refuses a KV type, split mode, architecture or chat template, or lacks HTTPS for a download."""
    RPC_VERSION_MISMATCH = "rpc-version-mismatch"
    """Server and worker speak different RPC versions. Build both from one commit."""
    BUILD_SKEW = "build-skew"
    """Processes run different builds. Copy one build to all like hosts."""
    PORT_IN_USE = "port-in-use"
    """A fixed port is taken. Leave `test_port` out to get a free one."""
    RIG_BUSY = "rig-busy"
    """Another run holds the rig, or another server an attached worker. Queue with `--rig-wait`."""
    RESTORE_FAILED = "restore-failed"
    """Production is down, or not as it was. Fix its `start`, then run `pytest-rig recover`."""
    WORKER_UNUSED = "worker-unused"
    """A worker holds no weights, or no KV for its layers. Check `-ts`, `-ngl` and `-dev`."""
    CPU_FALLBACK = "cpu-fallback"
    """A process that was given a GPU does not use it. Check the build's backend, the driver and `-ts`."""
    CONFIG_DRIFT = "config-drift"
    """The server runs with another context, offload, KV type, split or environment than was asked for. Look for a
    context over the training length, or `/etc/llama.cpp/config.ini`.
    """
    FEATURE_INACTIVE = "feature-inactive"
    """A process does not log the feature's evidence, an `-ot` rule moved nothing, or the draft model is unused.

    Workers take `worker_args` and `env`, not `args`.
    """
    PARITY_BROKEN = "parity-broken"
    """Output or saved state differs from the baseline's. A small gap suggests changed arithmetic: see `exact`."""
    KV_LOST = "kv-lost"
    """History was shifted, evicted or corrupted, or a restored slot differs."""
    LEAK = "leak"
    """An answer holds, or depends on, another request's content."""
    DEGENERATE_OUTPUT = "degenerate-output"
    """A reply is empty, loops or is broken text. The transcript is attached."""
    NO_OVERLAP = "no-overlap"
    """The server has several slots, yet served conversations one after the other."""
    CACHE_NOT_REUSED = "cache-not-reused"
    """A cached prompt was processed again. Look for `--no-cache-prompt`, or at a recurrent model's checkpoints."""
    CONTEXT_OVERFLOW = "context-overflow"
    """The workload does not fit. Raise `-c`, or lower `sizes`."""
    API_BROKEN = "api-broken"
    """A client's request got a wrong answer. The message has the request, the reply and a `curl` line."""
    API_CHANGED = "api-changed"
    """A request is answered otherwise than by the baseline, and neither is plainly wrong. Accept it if your clients do
    not rely on the old answer.
    """
    KEY_NOT_CHECKED = "key-not-checked"
    """A request without the right API key is answered. Do not let anyone reach this server."""
    SLOWER = "slower"
    """The interval of a speed ratio shows a loss, or a rate is under its reference."""
    COSTLIER = "costlier"
    """The candidate needs more round trips, bytes, graphs or memory. If that is meant, accept it."""
    MEMORY_GROWTH = "memory-growth"
    """Memory, open files or threads grow with the requests, or a router keeps part of an unloaded model."""
    BAR_MISSED = "bar-missed"
    """A metric is outside its bar, or memory is over a `ceiling`."""
    RIG_UNFIT = "rig-unfit"
    """Something else is wrong with the rig: its disk, an address, a key, an RDMA link, or production's `stop`."""
    REQUEST_FAILED = "request-failed"
    """The server answered with an error, broke off a stream or cut a reply short."""
    NOT_COLD = "not-cold"
    """The server used its cache though told not to, so no prefill rate is given."""
    NOT_MEASURED = "not-measured"
    """A bar or check has nothing to go on, as with a misspelt metric or a log without buffer lines."""
    COLLAPSE = "collapse"
    """Decode fell to the rig's `collapse` rate. Usually memory is being paged between host and card."""
    PRODUCTION_UNHEALTHY = "production-unhealthy"
    """Production, which the run did not stop, is no longer healthy, or was neither up nor down at the start."""
    HARNESS_ERROR = "harness-error"
    """A test or pytest-rig raised an unexpected exception, or an xdist worker crashed."""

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
    """A measured value with its unit."""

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


OUT_OF_TIME = Finding(
    None, "it was ended to keep the downtime within its budget; --rig-deadline gives it more", key="out-of-time"
)
"""It says nothing of the build, even if both builds get it."""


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
