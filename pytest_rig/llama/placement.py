"""Where a launch put its weights, KV cache and compute buffers."""

from __future__ import annotations

import bisect
import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

HOST = "host"
BUFFER_LINE = (
    r"(?P<buffer>[\w()]+(?:\[\S+\])?) +"
    r"(?:(?P<kind>model|KV|RS|compute|output) )?buffer size *= *"
    r"(?P<size>\d+(?:[.,]\d+)?) *Mi?B"
)
"""Matches a line such as `CUDA0 model buffer size = 12.50 MiB`. RS is a recurrent model's state."""


@dataclass(frozen=True)
class Buffers:
    """What one device holds."""

    model_mib: float = 0.0
    kv_mib: float = 0.0
    """Recurrent state included."""
    compute_mib: float = 0.0


Placement = dict[str, Buffers]
"""By device (CUDA0), worker endpoint or "host". Empty means that the log does not say."""

_Sizes = collections.defaultdict[tuple[str, str], float]
"""MiB by place and by use, which is "model", "kv" or "compute"."""


def added(placements: Iterable[Placement]) -> Placement:
    """Return the sum of several placements, place by place."""
    total: Placement = {}
    for placement in placements:
        for place, buffers in placement.items():
            so_far = total.get(place, Buffers())
            total[place] = Buffers(
                round(so_far.model_mib + buffers.model_mib, 2),
                round(so_far.kv_mib + buffers.kv_mib, 2),
                round(so_far.compute_mib + buffers.compute_mib, 2),
            )
    return total


def device_of(buffer: str) -> str:
    """Return the place of a buffer with this name: a worker's endpoint, "host", or a device such as CUDA0."""
    # Every worker's first buffer is called RPC0, so only the endpoint tells them apart.
    if match := re.fullmatch(r"RPC\d*\[(.+)\]", buffer):
        return match[1]
    if re.fullmatch(r"CPU\w*|AMX|BLAS|\w+_Host", buffer):
        return HOST
    return re.sub(r"_(Mapped|Private|Shared|Split)$", "", buffer)


class Tally:
    """Adds up a log's buffer lines. A draft model adds to the main one; dry runs and repeated lines do not."""

    def __init__(self) -> None:
        self.has_split_buffers = False
        self._earlier_models: _Sizes = collections.defaultdict(float)
        self._this_model: _Sizes = collections.defaultdict(float)
        self._compute_buffers: dict[str, float] = {}
        """Those of the latest context, by name. A context may log one several times, and the last size counts."""
        self._is_past_the_weights = False
        self._unplaced: dict[str, tuple[str, float]] = {}
        """By use, the backend and size of a split buffer that names no device, such as CUDA_Split."""
        self._shares: dict[tuple[int, str], float] = collections.defaultdict(float)
        """By device number and use, the parts of such a buffer."""

    def add(self, buffer: str, kind: str, mib: float) -> None:
        """Take in one buffer line. `kind` is the line's own word: model, KV, RS or compute."""
        if kind == "model" and self._is_past_the_weights:  # the next model begins
            self._earlier_models = self._totals()
            self._this_model.clear()
            self._compute_buffers.clear()
        self._is_past_the_weights = kind != "model"
        if buffer.endswith("_Split"):
            self.has_split_buffers = True

        use = "model" if kind == "model" else "kv"
        if without_device := re.fullmatch(r"(\D+)_Split", buffer):
            self._unplaced[use] = (without_device[1], mib)
        elif kind == "compute":
            self._compute_buffers[buffer] = mib
        else:
            self._this_model[device_of(buffer), use] += mib

    def add_share(self, device: int, use: str, mib: float) -> None:
        """Take in one device's part of a split buffer, as ik_llama.cpp lists them. `use` is "model" or "kv"."""
        self._shares[device, use] += mib

    def next_context(self) -> None:
        """A new context begins: its compute buffers add to those of the last one, and do not replace them."""
        for buffer, mib in self._compute_buffers.items():
            self._this_model[device_of(buffer), "compute"] += mib
        self._compute_buffers.clear()

    @property
    def unplaced_mib(self) -> float:
        """The size of the split buffers whose parts the log does not list."""
        listed = {use for _device, use in self._shares}
        return sum(mib for use, (_backend, mib) in self._unplaced.items() if use not in listed)

    @property
    def placement(self) -> Placement:
        """All that has been added up so far."""
        totals = self._totals()
        for (device, use), mib in self._shares.items():
            if use in self._unplaced:
                backend, _size = self._unplaced[use]
                totals[f"{backend}{device}", use] += mib

        placement = {}
        for place, _use in totals:
            sizes = [round(totals.get((place, use), 0.0), 2) for use in ("model", "kv", "compute")]
            placement[place] = Buffers(*sizes)
        return placement

    def _totals(self) -> _Sizes:
        """Return the sizes of all models so far, leaving the latest out if it is only a dry run."""
        totals = self._earlier_models.copy()
        weights = [mib for (_place, use), mib in self._this_model.items() if use == "model"]
        is_dry_run = bool(weights) and not any(weights)  # it loads 0.00 MiB
        if is_dry_run:
            return totals
        for place_and_use, mib in self._this_model.items():
            totals[place_and_use] += mib
        for buffer, mib in self._compute_buffers.items():
            totals[device_of(buffer), "compute"] += mib
        return totals


def layers_by_device(shares: Sequence[float], layers: int, offloaded: int) -> list[int]:
    """Return how many layers with a KV cache llama.cpp's layer split gives each device.

    `shares` are the values of `-ts`, and `offloaded` is that of `-ngl`. The output counts as one more layer, which is
    offloaded first, lies last, and has no cache.
    """
    counts = [0] * len(shares)
    total = sum(shares)
    if total <= 0:
        return counts
    upper_bounds = [running_sum / total for running_sum in itertools.accumulate(shares)]
    on_devices = min(offloaded, layers + 1)
    for layer in range(on_devices - 1):
        device = bisect.bisect_right(upper_bounds, layer / on_devices)
        counts[min(device, len(shares) - 1)] += 1
    return counts
