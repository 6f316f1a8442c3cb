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
    unset: Arguments = ()
    """Flags, or environment variables, to take out of the earlier layers."""
    worker_args: Arguments = ()


class Layer(FlagEdits):
    """The keys that a rig, a variant and a cell all take."""

    model: str | None = None
    env: Environment = Field(default_factory=dict)
    """For every process."""
    worker_env: Environment = Field(default_factory=dict)
    inherited: SkipJsonSchema[tuple[FlagEdits, ...]] = Field(default=(), exclude=True)
    """The edits of the tables that this one extends, oldest first."""

    @property
    def edits(self) -> tuple[FlagEdits, ...]:
        """The inherited edits and then its own, in the order in which they apply."""
        return (*self.inherited, self)


class Tolerances(Table):
    """How far a variant that is not exact may stray from the baseline."""

    logprob: Limit = 0.5
    """Nats. Harmless differences were measured under 0.31, a gross RoPE fault over 0.65."""
    state: Limit = 0.02
    """Root mean square of the difference between two saved states, as a share of the baseline's."""


class Variant(Layer):
    """A build, with the arguments that go with it."""

    bin: str | None = None
    image: str | None = Field(default=None, pattern=IMAGE)
    """In place of `bin`: the processes run in containers of this image."""
    commit: str | None = Field(default=None, pattern=r"^([0-9a-fA-F]{7,40}|.*\$\{.*)$")
    source: str | None = None
    """The git checkout from which the binaries were built."""
    exact: bool = True
    tolerances: Tolerances = Field(default_factory=Tolerances)

    @model_validator(mode="after")
    def _one_build(self) -> Self:
        if self.bin and self.image:
            raise ValueError("`image` takes the place of `bin`; remove one, or give a process its own")
        return self


class Sizes(Table):
    """How much work the scenarios do. Lengths are in tokens."""

    conversations: Count = 2
    turns: Count = 10
    new_tokens: Count = 64
    generated: Count = 32
    depth: Count = 1024
    prompt: Count = 512
    prompts: Count = 4
    loops: Count = 3
    lengths: tuple[Count, ...] = Field(default=(1, 2, 31, 32, 33, 128, 512, 2048), min_length=1)
    sequences: Count = 200


class Overrides(Layer):
    """What a cell or a test changes about a launch."""

    workers: tuple[Name, ...] | None = None
    """The workers that take part; by default, all."""
    floor: Size | None = None
    host_floor: Size | None = None


class Switch(Overrides):
    """One position of an axis in a cell's matrix."""

    variant: Name | None = None


class Sweep(Table):
    """The values of one flag, or the depths, at which a cell is measured."""

    flag: str | None = Field(default=None, pattern=r"^-")
    values: Texts = ()
    depths: tuple[Count, ...] = ()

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
    description: str = ""
    sizes: Sizes = Field(default_factory=Sizes)
    bars: dict[str, Bar] = Field(default_factory=dict)
    collapse: Limit | None = None
    matrix: dict[Name, dict[Name, Switch]] = Field(default_factory=dict)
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
