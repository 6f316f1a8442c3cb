"""The numbers in a saved slot, for a variant that is not meant to match byte for byte.

The file's headers differ from build to build, but its tensors do not: each is a ggml type, a row size, and then a row
for every cached token, or one row of recurrent state. So they are found by that shape, in runs that repeat a size.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FLOATS = {0: "<f4", 1: "<f2"}
_TYPES = 64


class _Section(NamedTuple):
    type: int
    start: int
    end: int


def _row_size(data: bytes, at: int) -> int | None:
    if at + 12 > len(data):
        return None
    kind, low, high = struct.unpack_from("<III", data, at)
    if kind < _TYPES and not high and 32 <= low <= len(data) and low % 2 == 0:
        return int(low)
    is_transposed = kind in _FLOATS and low == np.dtype(_FLOATS[kind]).itemsize and 8 <= high <= len(data)
    return low * high if is_transposed else None


def _run_from(data: bytes, at: int, rows: int) -> list[_Section]:
    run = []
    while (size := _row_size(data, at)) and (end := at + 12 + size * rows) <= len(data):
        run.append(_Section(struct.unpack_from("<I", data, at)[0], at + 12, end))
        at = end
    layers = {(section.type, section.end - section.start) for section in run}
    return run if len(layers) < len(run) else []


def _sections(data: bytes, tokens: int) -> Iterator[_Section]:
    at = 0
    while at < len(data):
        runs = (_run_from(data, at, rows) for rows in (tokens, 1))
        run = max(runs, key=lambda run: (len(run), bool(run) and run[-1].end))
        yield from run
        at = run[-1].end if run else at + 2


def state_distance(reference: bytes, other: bytes, tokens: int) -> float | None:
    """The largest, over the float tensors, of the difference's root mean square as a share of the reference's.

    Infinite where the files are laid out differently or hold a NaN. None where no tensor is of floats.
    """
    if len(reference) != len(other):
        return float("inf")
    distances = []
    for section in (section for section in _sections(reference, tokens) if section.type in _FLOATS):
        span = slice(section.start, section.end)
        theirs, ours = (np.frombuffer(data[span], _FLOATS[section.type]).astype(float) for data in (reference, other))
        with np.errstate(all="ignore"):
            gap = np.linalg.norm(ours - theirs)
            distances.append(
                float(np.nan_to_num(gap / np.linalg.norm(theirs), nan=np.inf, posinf=np.inf)) if gap else 0.0
            )
    return max(distances, default=None)
