"""A program that prints the UUIDs of the host's NVIDIA cards as JSON, in the order by which CUDA numbers them.

CUDA puts the card that it takes for the fastest first, by a rule that it does not publish; NVML goes by PCI address.
This file's text is run as a process of its own, so that the agent never holds the driver open. It creates no context,
and so takes none of a card's memory.
"""

from __future__ import annotations

import ctypes
import json
import sys
import uuid


def _call(driver: ctypes.CDLL, name: str, *arguments: object) -> None:
    result = getattr(driver, name)(*arguments)
    if result != 0:
        sys.exit(f"{name} returned {result}")


def _uuids() -> list[str]:
    """Return the cards' UUIDs as NVML writes them. There are none on a host without CUDA's library."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for number in range(count.value):
        device = ctypes.c_int()
        identity = ctypes.create_string_buffer(16)
        _call(driver, "cuDeviceGet", ctypes.byref(device), number)
        _call(driver, "cuDeviceGetUuid", identity, device)
        uuids.append(f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return uuids


if __name__ == "__main__":
    print(f"cuda devices: {json.dumps(_uuids())}")
