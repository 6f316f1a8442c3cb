"""The tables that gate_perf, gate_cost, gate_soak, gate_quality, gate_modes and gate_api read."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from pytest_rig.config.fields import Bandwidth, Count, Duration, Limit, Name, Regex, Size, Table, suggest
from pytest_rig.config.layers import Switch
from pytest_rig.core.outcomes import Cause

SpeedMetric = Literal["prefill", "decode", "ttft"]
Depth = Annotated[int, Field(ge=0, strict=True)]

REFUSALS = (Cause.UNSUPPORTED, Cause.BAD_ARGUMENT, Cause.BAD_MODEL, Cause.OUT_OF_MEMORY)
"""The causes with which a server can decline a launch."""


class Workload(Table):
    """What each boot is timed on. Lengths are in tokens."""

    source: Literal["server", "llama-bench"] = "server"
    """What is timed: the server, or `"llama-bench"`."""
    metrics: tuple[SpeedMetric, ...] = Field(default=("prefill", "decode", "ttft"), min_length=1)
    """What is judged. TTFT is judged on the shortest prompt."""
    prefill: tuple[Count, ...] = Field(default=(512, 2048, 4096), min_length=1)
    """Prompt lengths. A default that a slot cannot hold is left out."""
    generated: Annotated[int, Field(ge=8, strict=True)] = 64
    """Tokens in a timed decode."""
    depths: tuple[Depth, ...] = Field(default=(0,), min_length=1)
    """Tokens already in the cache."""
    concurrency: tuple[Count, ...] = Field(default=(1,), min_length=1)
    """Requests at once, each on its own slot.

    A rate is all their tokens over the time that they took together.
    """
    repeats: Count = 3
    """Requests of each kind in a boot. If it is not set, as many as decide soonest."""
    margin: Annotated[Limit, Field(gt=0, lt=1)] = 0.05
    """A loss that is shown to be smaller than this share does not fail."""
    pairs: Annotated[int, Field(ge=2, strict=True)] = 200
    """The most pairs of boots."""
    budget: Duration = 1800.0
    """The time for each test.

    No pair after the first begins if it would end later, at the pace so far.
    """
    together: bool = True
    """Whether the sides may be alive at once, where they fit."""
    one_core: bool | None = None
    """Whether both sides are pinned to one core. By default, only a lone CPU server with `-t 1`."""

    def refuse_unmeasurable(self) -> None:
        """Raises ValueError if the source cannot measure what is asked for."""
        if self.source == "llama-bench" and (set(self.concurrency) != {1} or set(self.metrics) == {"ttft"}):
            raise ValueError('llama-bench measures neither `concurrency` nor ttft; use source = "server"')

    @model_validator(mode="after")
    def _source_can_measure_it(self) -> Self:
        self.refuse_unmeasurable()
        return self


def _table_of_names(value: object) -> object:
    """A list of names is short for a table in which each has no settings."""
    return {str(name): {} for name in value} if isinstance(value, list | tuple) else value


class Perf(Workload):
    """The speed comparison: its default workload, and where it runs."""

    cells: Annotated[
        dict[Name, Workload],
        BeforeValidator(_table_of_names, json_schema_input_type=list[str] | dict[str, Workload]),
    ] = Field(default_factory=dict)
    """The cells to time: a list, or a table with each one's own workload. By default, the rig's own launch."""
    candidates: tuple[Name, ...] = Field(default=("candidate",), min_length=1)
    """The variants to compare with the baseline."""
    in_cells: bool = True
    """Whether speed is judged in `cell_a` and `gate_promote`, or only recorded."""
    shared_boots: bool = False
    """Whether speed is judged from a few boots that other checks share. A release turns it on."""

    @property
    def gated_cells(self) -> dict[str, str | None]:
        """The cells to compare on, by the name that each has in a test's id. None is the rig's own launch."""
        return {name: name for name in self.cells} or {"default": None}

    def changes(self, cell: str | None) -> dict[str, Any]:
        """The keys of a workload that the rig has set for this cell, in this table or in the cell's own."""
        tables: list[Workload] = [self]
        if cell is not None and cell in self.cells:
            tables.append(self.cells[cell])
        changes = {}
        for table in tables:
            for key in table.model_fields_set & Workload.model_fields.keys():
                changes[key] = getattr(table, key)
        return changes

    @model_validator(mode="after")
    def _cells_can_be_measured(self) -> Self:
        for cell in self.cells:
            Workload.model_construct(**self.changes(cell)).refuse_unmeasurable()
        return self


COSTS = (
    "round_trips",
    "bytes_sent",
    "bytes_received",
    "graph_splits",
    "graphs_built",
    "model_mib",
    "kv_mib",
    "compute_mib",
    "peak_rss_mib",
    "peak_gpu_mib",
)
"""The kinds of counter that the comparison of costs has."""


class Network(Table):
    """A link between the server and a worker."""

    latency: Duration
    """A round trip, as ping gives it."""
    bandwidth: Bandwidth
    """The link's rate."""


class Cost(Table):
    """How much the candidate's traffic, graphs and memory may exceed the baseline's."""

    tolerance: Annotated[Limit, Field(ge=0)] = 0.05
    """The rise that every counter may have."""
    accept: dict[str, Annotated[Limit, Field(ge=0)]] = Field(default_factory=dict)
    """Rises that are meant, by counter (`kv_mib`) or by one of its metrics (`kv_mib[worker1]`)."""
    significant_only: bool = False
    """A rise fails only where it matters on this rig. A release turns it on, unless `tolerance` is set."""
    link: Network | None = None
    """The link for which a change's cost is predicted. By default, each worker's own, as measured."""

    @model_validator(mode="after")
    def _accepts_counters(self) -> Self:
        for name in self.accept:
            kind = name.partition("[")[0]
            if kind not in COSTS:
                raise ValueError(f"`accept` names {kind!r}, which is no counter; {suggest(kind, COSTS, 'counters')}")
        return self


class Soak(Table):
    """How long the soak runs, and what counts as a leak."""

    duration: Duration | None = None
    """How long it runs. By default, until growth is decided, and 30 minutes at most."""
    growth: Size = 16 * 1024
    """The memory that a process may gain with each request."""


class Quality(Table):
    """The text on which the candidate's predictions are compared with the baseline's."""

    text: str | None = None
    """A file on this machine; by default, a short text of our own."""
    context: Annotated[int, Field(ge=16, strict=True)] = 256
    """Tokens in a chunk. The second half of each is scored."""
    chunks: Count = 16
    """The most chunks that are read."""
    optional: bool = False
    """Whether a build without `llama-perplexity` skips the check. A release turns it on if this table is empty."""
    cell: Name | None = None
    """The cell whose launch is used."""
    candidates: tuple[Name, ...] = Field(default=("candidate",), min_length=1)
    """The variants to compare with the baseline."""


class Effective(Table):
    """What a server really runs with, by its log and by what it reports."""

    split: Literal["none", "layer", "row", "tensor"] | None = None
    """`layer`, `row`, `tensor`, or `none` if at most one device holds weights."""
    devices: Depth | None = None
    """How many devices hold weights."""
    flash_attn: bool | None = None
    """Whether flash attention is on."""
    type_k: str | None = None
    """The type of the K cache."""
    type_v: str | None = None
    """The type of the V cache."""
    context: Count | None = None
    """The context size."""
    slots: Count | None = None
    """The number of slots."""
    offloaded: Depth | None = None
    """The number of offloaded layers."""


class Mode(Switch):
    """A launch, and what must come of it."""

    description: str = ""
    """Free text."""
    cell: Name | None = None
    """The cell that it starts from."""
    boots: Effective = Field(default_factory=Effective)
    refused: Regex | None = None
    """The server must exit, with a log line that matches this pattern."""
    cause: Cause | None = None
    """The refusal's cause."""
    warns: tuple[Regex, ...] = ()
    """Patterns that some log must match."""
    never_warns: tuple[Regex, ...] = ()
    """Patterns that no log may match."""
    same_perplexity_as: Name | None = None
    """Another mode, whose perplexity on `quality`'s text must agree within 0.1%."""

    @model_validator(mode="after")
    def _boots_or_is_refused(self) -> Self:
        stray = {"boots", "same_perplexity_as"} & self.model_fields_set
        if self.refused and stray:
            raise ValueError(f"a launch that is `refused` does not run; remove `{min(stray)}`")
        if self.cause and not self.refused:
            raise ValueError("`cause` belongs to a refusal; add `refused`, with the text that the log must show")
        if self.cause and self.cause not in REFUSALS:
            raise ValueError(f"{self.cause} is no refusal; use {', '.join(REFUSALS)}, or list a known failure")
        return self


class Diff(Table):
    """What the comparison of replies sends."""

    fields: dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """A fork's own request fields, each with a list of values that change the reply."""
    other_launches: bool = True
    """Whether to also compare what the launch lacks, such as embeddings or a draft model. In a release, false."""


class Replay(Table):
    """Recorded requests to send to both builds."""

    file: str = Field(min_length=1)
    """Requests as JSON lines, on the machine that runs pytest."""
    show: bool = False
    """Whether findings, and so summary.md, may quote requests and replies."""


def _table_of_file(value: object) -> object:
    """A path is short for a table with only `file`."""
    return {"file": value} if isinstance(value, str) else value


ReplayFile = Annotated[Replay, BeforeValidator(_table_of_file, json_schema_input_type=str | Replay)]
