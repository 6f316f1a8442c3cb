"""The layers from which a launch is put together: rig, variant, cell and a test's own."""

from __future__ import annotations

import itertools
from typing import Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from pytest_rig.config.bars import Bar
from pytest_rig.config.fields import Arguments, Count, Environment, Limit, Name, Size, Table, Texts

IMAGE_PREFIX = "image:"
IMAGE = r"^[^-\s]\S*$"


class FlagEdits(Table):
    """Flags to add to the earlier layers, and names to take out of them."""

    args: Arguments = ()
    """The server's arguments."""
    unset: Arguments = ()
    """Flags and variables to take out of the earlier layers.

    Only a long flag is taken from the workers too.
    """
    worker_args: Arguments = ()
    """Every worker's arguments."""


class Layer(FlagEdits):
    """The keys that a rig, a variant and a cell all take."""

    model: str | None = None
    """A GGUF file on the server's host, or a built-in model such as `builtin:smollm2`.

    A rig that starts a server needs one, a `router`, or -hf in its `args`.
    """
    env: Environment = Field(default_factory=dict)
    """Variables for every process."""
    worker_env: Environment = Field(default_factory=dict)
    """Variables for the workers only."""
    inherited: SkipJsonSchema[tuple[FlagEdits, ...]] = Field(default=(), exclude=True)
    """The edits of the tables that this one extends, oldest first."""

    @property
    def edits(self) -> tuple[FlagEdits, ...]:
        """The inherited edits and then its own, in the order in which they apply."""
        return (*self.inherited, self)


class Tolerances(Table):
    """How far a variant that is not exact may stray from the baseline."""

    logprob: Limit = 0.5
    """The gap in nats that is allowed at the first differing token.

    Harmless differences were measured under 0.31, and a gross RoPE fault over 0.65. A mild fault can stay under the
    default.
    """
    state: Limit = 0.02
    """The RMS difference of two saved states, as a share of the baseline's.

    It is taken for each float tensor. Quantised KV tensors are not compared.
    """


class Variant(Layer):
    """A build, with the arguments that go with it."""

    bin: str | None = None
    """The folder of binaries, or `"builtin"`."""
    image: str | None = Field(default=None, pattern=IMAGE)
    """A container image, in place of `bin`."""
    commit: str | None = Field(default=None, pattern=r"^([0-9a-fA-F]{7,40}|.*\$\{.*)$")
    """7 to 40 digits of the commit that the binaries must come from."""
    source: str | None = None
    """The git checkout from which the binaries were built."""
    exact: bool = True
    """Output must equal the baseline's; if false, `tolerances` apply.

    A release measures rounding instead, unless the variant sets `exact = true` or its own `tolerances`.
    """
    tolerances: Tolerances = Field(default_factory=Tolerances)

    @model_validator(mode="after")
    def _one_build(self) -> Self:
        if self.bin and self.image:
            raise ValueError("`image` takes the place of `bin`; remove one, or give a process its own")
        return self


class Sizes(Table):
    """How much work the scenarios do. Lengths are in tokens."""

    conversations: Count = 2
    """Conversations in a multiturn run."""
    turns: Count = 10
    """Turns in each."""
    new_tokens: Count = 64
    """Tokens added in each turn."""
    generated: Count = 32
    """Tokens asked for in each answer."""
    depth: Count = 1024
    """Tokens of history in a recall test."""
    prompt: Count = 512
    """A prompt's length."""
    prompts: Count = 4
    """How many prompts a parity check compares."""
    loops: Count = 3
    """Rounds in cells A and B."""
    lengths: tuple[Count, ...] = Field(default=(1, 2, 31, 32, 33, 128, 512, 2048), min_length=1)
    """Prompt lengths for state and parity checks."""
    sequences: Count = 200
    """Request sequences tried for independence."""


class Overrides(Layer):
    """What a cell or a test changes about a launch."""

    workers: tuple[Name, ...] | None = None
    """The names of the workers that take part. By default, all."""
    floor: Size | None = None
    """Replaces the rig's."""
    host_floor: Size | None = None
    """Replaces the rig's."""


class Switch(Overrides):
    """One position of an axis in a cell's matrix."""

    variant: Name | None = None
    """The variant that it runs."""


class Sweep(Table):
    """The values of one flag, or the depths, at which a cell is measured."""

    flag: str | None = Field(default=None, pattern=r"^-")
    """The flag to vary."""
    values: Texts = ()
    """Its values."""
    depths: tuple[Count, ...] = ()
    """Depths in tokens, in place of a flag."""

    @model_validator(mode="after")
    def _one_axis(self) -> Self:
        sweeps_a_flag = self.flag and self.values and not self.depths
        sweeps_depths = self.depths and not self.flag and not self.values
        if not (sweeps_a_flag or sweeps_depths):
            raise ValueError("a sweep has either `flag` and `values`, or `depths`")
        return self


class Cell(Overrides):
    """A named change of the launch, with its own sizes and bars."""

    extends: Name | None = None
    """Another cell to build on."""
    description: str = ""
    """Free text."""
    sizes: Sizes = Field(default_factory=Sizes)
    """Override the rig's, key by key."""
    bars: dict[str, Bar] = Field(default_factory=dict)
    """Override the rig's, bar by bar."""
    collapse: Limit | None = None
    """Replaces the rig's."""
    matrix: dict[Name, dict[Name, Switch]] = Field(default_factory=dict)
    """Axes of named switches. Every combination runs."""
    sweep: Sweep | None = None

    def combinations(self) -> dict[str, tuple[Switch, ...]]:
        """Every way to set the matrix's switches, by a name such as "speculation=on,worker=off"."""
        if not self.matrix:
            return {}
        combinations = {}
        for positions in itertools.product(*self.matrix.values()):
            chosen = list(zip(self.matrix, positions, strict=True))
            name = ",".join(f"{axis}={position}" for axis, position in chosen)
            combinations[name] = tuple(self.matrix[axis][position] for axis, position in chosen)
        return combinations
