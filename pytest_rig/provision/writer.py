"""Writes a GGUF file with one tensor in memory at a time."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pytest_rig.core.outcomes import InputError
from pytest_rig.provision.progress import progress

Array = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Tensor:
    """A tensor whose values are computed only when it is written."""

    name: str
    shape: tuple[int, ...]
    """In NumPy's order: a matrix is (outputs, inputs)."""
    values: Callable[[], Array]
    kind: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.F32

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


def write_gguf(path: Path, header: gguf.GGUFWriter, tensors: Sequence[Tensor], name: str) -> None:
    """Write the header and the tensors to `path`. `name` is what messages call the model.

    Raises InputError, before it writes anything, if the disk lacks the room.
    """
    needed = sum(tensor.nbytes for tensor in tensors)
    free = shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(
            f"{name} takes {needed / 2**30:.1f} GiB and {path.parent} has {free / 2**30:.1f} GiB free; "
            "choose a smaller model, or set PYTEST_RIG_CACHE to a larger disk"
        )
    for tensor in tensors:
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.kind)
    with closing(header), progress(f"Writing {name}") as report:
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
        for done, tensor in enumerate(tensors, 1):
            header.write_tensor_data(gguf.quantize(tensor.values(), tensor.kind))
            if needed > 2**30:  # a smaller file is written too quickly to need progress
                report(done, len(tensors))
