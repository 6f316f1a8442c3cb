"""What a speed comparison times, and what its boots gave, as plain data."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from pytest_rig.config.checks import SpeedMetric, Workload
from pytest_rig.llama.flags import Flags
from pytest_rig.llama.reply import Reply

# The flags that a sample gets for what may have disturbed it.
THROTTLED = "throttled"
FOREIGN = "foreign GPU process"
DEGRADED = "degraded boot"


@dataclass(frozen=True)
class SpeedCase:
    """One thing that gets a ratio, written as `decode 64 at 8000 x2`."""

    kind: SpeedMetric
    tokens: int
    depth: int = 0
    """The tokens that are in the cache already."""
    streams: int = 1
    """The requests that run at once."""
    is_fitted: bool = False
    """Its lengths follow from the time allowed. They differ from run to run, so its name leaves them out."""

    @property
    def size(self) -> str:
        """Its name without the kind."""
        words = [] if self.is_fitted else [str(self.tokens)]
        if self.depth:
            words.append("at depth" if self.is_fitted else f"at {self.depth}")
        if self.streams > 1:
            words.append(f"x{self.streams}")
        return " ".join(words)

    @property
    def request(self) -> SpeedCase:
        """The case whose requests measure this one. A TTFT comes from the requests of its prefill."""
        return dataclasses.replace(self, kind="prefill") if self.kind == "ttft" else self

    @property
    def higher_is_better(self) -> bool:
        return self.kind != "ttft"

    def __str__(self) -> str:
        return f"{self.kind} {self.size}".rstrip()


def cases_of(work: Workload) -> list[SpeedCase]:
    """Every metric of a workload, at each of its depths and concurrencies.

    TTFT is judged on the shortest prompt only. On the others it is prefill again, and would widen every interval.
    """
    lengths: dict[SpeedMetric, Sequence[int]] = {
        "prefill": sorted(work.prefill),
        "decode": [work.generated],
        "ttft": [min(work.prefill)] if work.source == "server" else [],
    }
    cases = []
    for depth, streams, kind in itertools.product(work.depths, work.concurrency, work.metrics):
        cases += [SpeedCase(kind, tokens, depth, streams) for tokens in lengths[kind]]
    return list(dict.fromkeys(cases))


def within_context(work: Workload, slot_context: int) -> Workload:
    """The workload without those default prompts that a slot cannot hold. Lengths that were given stay."""
    if "prefill" in work.model_fields_set:
        return work
    room = slot_context - max(work.depths) - 1
    fitting = tuple(length for length in work.prefill if length < room)
    return work.model_copy(update={"prefill": fitting or work.prefill[:1]})


Rounds = dict[SpeedCase, list[float]]
"""For each case, the rate or the time that each of its requests gave."""


@dataclass
class Sample:
    """What one boot gave, by the server's clock and by ours."""

    boot: int
    by_server: Rounds = field(default_factory=lambda: collections.defaultdict(list))
    by_client: Rounds = field(default_factory=lambda: collections.defaultdict(list))
    flags: set[str] = field(default_factory=set)

    @property
    def rounds(self) -> Rounds:
        """The values that count: the server's where its clock can tell, and else ours."""
        return {**self.by_client, **self.by_server}

    def __getitem__(self, case: SpeedCase) -> float:
        return median(self.rounds[case])


@dataclass
class Side:
    """What all the boots of one launch gave."""

    name: str
    samples: list[Sample] = field(default_factory=list)
    """One for each pair."""
    answer: Reply | None = None
    """The greedy warm-up reply of its first boot."""
    answer_tolerance: float | None = None
    """The nats by which that may differ from the reference's. None if it need not be the same."""
    is_unoptimised: bool = False
    """Whether it is a quick or a Debug build."""
    commit: str = ""
    kv_types: str = ""
    left_out: Flags = field(default_factory=Flags)
    """The flags that llama-bench was not given."""
