"""What a rig expects of a build and its feature: the `build`, `kv_types`, `feature`, `state` and `logs` tables."""

from __future__ import annotations

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from pytest_rig.config.fields import Arguments, Duration, Environment, Name, Regex, Table, Texts, suggest
from pytest_rig.core.outcomes import Cause

AttentionMode = Literal["direct", "f16", "unsupported", "unknown"]


class OwnTest(Table):
    """A test program of the candidate's, such as test-backend-ops or ctest."""

    run: Arguments = Field(min_length=1)
    """A test program of the candidate's, with its arguments. `{bin}` is the candidate's folder."""
    process: Name = "server"
    """It runs on this process's host and GPUs."""
    env: Environment = Field(default_factory=dict)
    """Its variables."""
    count: Regex | None = None
    """A pattern whose first group is the number of tests that passed."""
    timeout: Duration = 1800.0
    """How long it may run."""


class BuildExpectation(Table):
    same_binaries: bool = False
    """Candidate and baseline are meant to be one build.

    They then differ in their arguments at most.
    """
    symbols: Texts = ()
    """Symbols that the candidate must define."""
    env: Texts = ()
    """`NAME` or `NAME=VALUE` that every candidate process must really have."""
    commands: dict[Name, OwnTest] = Field(default_factory=dict)


class KvPair(Table):
    """A pair of KV cache types, and how attention is expected to run with it."""

    k: str
    """The type of the K cache."""
    v: str
    """The type of the V cache."""
    draft: bool = False
    """Whether the pair is the draft model's."""
    expect: AttentionMode | dict[Name, AttentionMode] = "direct"
    """`direct`, `f16`, `unsupported` or `unknown`; or a table of these by process."""

    def __str__(self) -> str:
        pair = f"{self.k}-{self.v}"
        return f"draft-{pair}" if self.draft else pair


class Feature(Table):
    """The change under test, and how a log shows that it is active."""

    name: str = "the feature"
    """What reports call it."""
    evidence: Regex
    """The pattern of a log line that appears only when the feature is active."""
    processes: tuple[Name, ...] | None = Field(default=None, min_length=1)
    """Where it is active, if not in every process."""


class State(Table):
    protected_paths: Texts = ()
    """Git pathspecs that the candidate's diff must not touch."""
    base: str | None = None
    """The revision from which that diff is taken; by default the baseline's `commit`."""


class LogPattern(Table):
    """A log line that is a sign of trouble."""

    pattern: Regex
    """A log line that is a sign of trouble."""
    cause: Cause
    """The cause that it shows."""
    fatal: bool = False
    """Whether the line ends the launch even if the process lives on."""


class Logs(Table):
    patterns: tuple[LogPattern, ...] = ()
    events: dict[Name, Regex] = Field(default_factory=dict)
    """Patterns of lines to count, by name. Each name becomes a metric of every scenario."""
    direct_attention: Regex | None = None
    """A fork's line that says a K/V pair runs directly; `{k}` and `{v}` stand for the types."""
    samples: dict[Name, str] = Field(default_factory=dict)
    """A real line for each event, which its pattern must match.

    It shows that a count of 0 means something.
    """

    @model_validator(mode="after")
    def _samples_match(self) -> Self:
        for name, line in self.samples.items():
            if name not in self.events:
                raise ValueError(f"the sample {name!r} is of no event; {suggest(name, self.events, 'events')}")
            if not re.search(self.events[name], line):
                raise ValueError(f"the pattern of the event {name!r} does not match its sample; correct one of them")
        return self


class KnownFailure(Table):
    test: str = Field(min_length=1)
    """A test function's name, or a glob over test ids."""
    reason: str = Field(min_length=1)
    """Why it fails."""
    cause: Cause | None = None
    """Covers only this cause.

    Without one, the entry covers neither a fault of the rig nor a breach of the floor. It never covers an inconclusive
    test. The report says when a listed test passes, or when its entry does not apply.
    """
