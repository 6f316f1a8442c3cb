"""What one boot costs, as plain data. `counting.py` collects it, and `rises.py` compares two of them."""

from __future__ import annotations

from dataclasses import dataclass, field

PHASES = ("prefill", "decode")
TRAFFIC = ("round_trips", "bytes_sent", "bytes_received")
"""The kinds of counter for the server's connection to a worker."""
BUFFERS = ("model_mib", "kv_mib", "compute_mib")
"""The kinds of counter for what the log says that each device holds."""
_IN_WORDS = {
    "round_trips": "round trips to {place} in {phase}",
    "bytes_sent": "bytes sent to {place} in {phase}",
    "bytes_received": "bytes received from {place} in {phase}",
    "graphs_built": "graphs built in {phase}",
    "graph_splits": "graph splits in {phase}",
    "model_mib": "weights on {place}",
    "kv_mib": "KV cache on {place}",
    "compute_mib": "compute buffer on {place}",
    "peak_rss_mib": "peak RAM of {place}",
    "peak_gpu_mib": "peak memory on {place}",
}


@dataclass(frozen=True)
class Counter:
    """The name of one count, written as `bytes_sent[worker1 decode]`."""

    kind: str
    place: str = ""
    """A worker, a device or a process."""
    phase: str = ""

    @classmethod
    def parse(cls, name: str) -> Counter | None:
        """The counter that is written so, or None if this version has no such kind."""
        kind, _, subject = name.removesuffix("]").partition("[")
        if kind not in _IN_WORDS:
            return None
        if "{phase}" not in _IN_WORDS[kind]:
            return cls(kind, subject)
        place, _, phase = subject.rpartition(" ")
        return cls(kind, place, phase)

    @property
    def subject(self) -> str:
        """The part of the name between the brackets."""
        return f"{self.place} {self.phase}".strip()

    @property
    def in_words(self) -> str:
        """What it counts, such as "bytes sent to worker1 in decode"."""
        return _IN_WORDS[self.kind].format(place=self.place, phase=self.phase)

    def __str__(self) -> str:
        return f"{self.kind}[{self.subject}]"


@dataclass(frozen=True)
class Link:
    """The network between the server and a worker."""

    latency: float
    """Seconds for a round trip."""
    bandwidth: float
    """Bytes a second."""


@dataclass
class Counts:
    """Everything that was counted on one boot."""

    tokens: dict[str, int]
    """How many tokens each phase had."""
    workers: tuple[str, ...] = ()
    values: dict[Counter, float] = field(default_factory=dict)
    """A counter with a phase holds the total for all the tokens of that phase."""
    seconds: dict[str, float] = field(default_factory=dict)
    """How long each phase took."""
    drafted: int = 0
    """The tokens that speculative decoding proposed."""
    shared_cards: set[str] = field(default_factory=set)
    """The cards that another process used too. Their memory was not counted."""
    room_mib: dict[str, float] = field(default_factory=dict)
    """For each counter's place: how much more memory it could take before it meets a floor or a ceiling."""
    links: dict[str, Link] = field(default_factory=dict)
    """By worker, as the kernel has measured them."""
