"""Compares the tensors of two saved slots, for files that cannot be expected to match byte for byte.

A file's headers differ from build to build, but its tensors do not. Each has a header of 12 bytes with its ggml type
and row size, and then a row for every cached token, or one row of recurrent state. So tensors are found by that shape
alone: as runs of them back to back, in which some size repeats because the layers are alike.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

    Rows = NDArray[float32]

_MAGIC = b"qsgg"
_FLOAT_SIZES = {0: 4, 1: 2}
"""Bytes a number, for the ggml types F32 and F16."""
_TYPE_COUNT = 64
"""Every ggml type's number is below this."""
_TENSOR_HEADER = 12
# What a file may hold besides tensors, in bytes: its headers, and each token's id and place in each cache.
_MOST_FOR_HEADERS = 256
_MOST_FOR_A_TOKEN = 64
_TOKENS_TO_FIND = 8
_CACHE_TYPE = rb"[\0-\3\6-\10\x14\x1e]\0\0\0"
"""One of the ggml types that `-ctk` takes, as four bytes."""
_FIRST_KEYS = re.compile(
    rb"(?s)(?=[\0\1]\0\0\0[^\0]\0\0\0"  # whether the values are transposed, and the number of layers
    rb"(?:....){0,4}?"  # fields that newer builds have added
    rb"(" + _CACHE_TYPE + rb"(?![\0-\x1f]\0)..\0{6}))"  # the first tensor's type, and its row size of 32 or more
)
"""Finds the header of a cache's first tensor, as its group."""


class _Span(NamedTuple):
    """Where one tensor's values lie in a file."""

    type: int
    start: int
    end: int


class _Tensor(NamedTuple):
    type: int
    values: bytes


@dataclass(frozen=True)
class StateDifference:
    is_equal: bool
    """Every tensor is equal, byte for byte. The headers are not looked at."""
    distance: float | None
    """The largest, over the float tensors, of the difference's root mean square as a share of the reference's.

    Infinite for a NaN. None where no tensor is of floats.
    """


def first_keys(read: Callable[[int, int], bytes], tokens: int) -> Rows | None:
    """The keys of the first attention layer as floats, one row for each token. None if there are no such rows.

    `read` takes an offset and a size. Only the start of the file is read, as the whole may have gigabytes.
    """
    import gguf  # slow to load, and rarely needed
    import numpy as np

    headers = read(0, _MOST_FOR_HEADERS + tokens * _MOST_FOR_A_TOKEN)
    for match in _FIRST_KEYS.finditer(headers):
        start = match.end(1)
        kind, row_size = struct.unpack("<IQ", match[1])
        # Token ids can look like such a header, but then no second tensor starts where the first would end.
        following = read(start + row_size * tokens, _TENSOR_HEADER)
        if not re.match(_CACHE_TYPE, following):
            continue
        rows = np.frombuffer(read(start, row_size * tokens), np.uint8).reshape(tokens, row_size)
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType(kind)), np.float32)
    return None


def listed_tokens(read: Callable[[int, int], bytes], prompt: Sequence[int]) -> list[int] | None:
    """The token ids that a file lists where it should list `prompt`. None if the prompt's start is not found there."""
    size = 4 * len(prompt)
    head = read(0, _MOST_FOR_HEADERS + size)
    opening = prompt[:_TOKENS_TO_FIND]
    start = head.find(struct.pack(f"<{len(opening)}i", *opening))
    if start < 0 or start + size > len(head):
        return None
    return list(struct.unpack_from(f"<{len(prompt)}i", head, start))


def version_of(head: bytes) -> int | None:
    """The format's version, from a file's first eight bytes. None if they are not those of a saved slot."""
    if len(head) < 8 or not head.startswith(_MAGIC):
        return None
    return int.from_bytes(head[4:8], "little")


def compare(reference: bytes, other: bytes, tokens: int, window: int = 0) -> StateDifference | None:
    """Compares two files that each hold `tokens` tokens, of which a sliding-window layer keeps only `window`.

    Returns None unless both hold tensors of the same types and sizes in the same order, and next to nothing else.
    """
    old = _read_tensors(reference, tokens, window)
    new = _read_tensors(other, tokens, window)
    if not old or _shapes(old) != _shapes(new):
        return None
    distances = []
    for before, after in zip(old, new, strict=True):
        if before.type in _FLOAT_SIZES:
            distances.append(_relative_distance(before, after))
    return StateDifference(old == new, max(distances, default=None))


def _shapes(tensors: list[_Tensor]) -> list[tuple[int, int]]:
    return [(tensor.type, len(tensor.values)) for tensor in tensors]


def _relative_distance(reference: _Tensor, other: _Tensor) -> float:
    """The norm of two float tensors' difference, as a share of the reference's norm. Infinite for a NaN."""
    import numpy as np  # slow to load, and rarely needed

    dtype = f"<f{_FLOAT_SIZES[reference.type]}"
    before = np.frombuffer(reference.values, dtype).astype(float)
    after = np.frombuffer(other.values, dtype).astype(float)
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(after - before)
        if difference == 0:
            return 0.0
        return float(np.nan_to_num(difference / np.linalg.norm(before), nan=np.inf, posinf=np.inf))


def _read_tensors(data: bytes, tokens: int, window: int) -> list[_Tensor]:
    """The tensors of a file, in order. Empty if too much of the file is left that is no tensor."""
    # A layer has a row for each token, or for each token in its window, or one row of recurrent state.
    row_counts = dict.fromkeys((tokens, min(tokens, window or tokens), 1))
    tensors = []
    offset = 0
    while offset < len(data):
        run = _longest_run(data, offset, row_counts)
        tensors += [_Tensor(span.type, data[span.start : span.end]) for span in run]
        offset = run[-1].end if run else offset + 2  # everything in a file is aligned to two bytes
    unexplained = len(data) - sum(_TENSOR_HEADER + len(tensor.values) for tensor in tensors)
    return tensors if unexplained <= _MOST_FOR_HEADERS + tokens * _MOST_FOR_A_TOKEN else []


def _longest_run(data: bytes, offset: int, row_counts: Collection[int]) -> list[_Span]:
    """Of the runs that start at this offset, one for each number of rows, that with the most tensors, then bytes."""
    runs = [_run_at(data, offset, rows) for rows in row_counts]
    found = [run for run in runs if run]
    return max(found, key=lambda run: (len(run), run[-1].end), default=[])


def _run_at(data: bytes, offset: int, rows: int) -> list[_Span]:
    """The tensors of `rows` rows that lie back to back from this offset. Empty unless two of them are alike."""
    run = []
    while row_size := _row_size_at(data, offset):
        start = offset + _TENSOR_HEADER
        end = start + row_size * rows
        if end > len(data):
            break
        (ggml_type,) = struct.unpack_from("<I", data, offset)
        run.append(_Span(ggml_type, start, end))
        offset = end
    distinct_shapes = {(span.type, span.end - span.start) for span in run}
    return run if len(distinct_shapes) < len(run) else []


def _row_size_at(data: bytes, offset: int) -> int | None:
    """The bytes in a row, if a tensor's header could be at this offset; else None."""
    if offset + _TENSOR_HEADER > len(data):
        return None
    ggml_type, first, second = struct.unpack_from("<III", data, offset)
    # Usually the two words are the row size as one 64-bit number.
    if ggml_type < _TYPE_COUNT and second == 0 and 32 <= first <= len(data) and first % 2 == 0:
        return int(first)
    # For a transposed V cache they are the size of a number, and how many numbers a token has.
    if first == _FLOAT_SIZES.get(ggml_type) and 8 <= second <= len(data):
        return int(first * second)
    return None
