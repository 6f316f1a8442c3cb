"""Which tensors `-ot` took from where the split would have put them. Only a log at level 5 says."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from pytest_rig.llama.placement import HOST, device_of
from pytest_rig.llama.reading import Device


def moved_tensors(lines: Iterable[str], devices: Mapping[str, Device]) -> dict[str, str] | None:
    """The new place by tensor. None if the log does not show where the layers went."""
    homes: dict[int, str] = {}
    overridden: dict[str, str] = {}
    for line in lines:
        if match := re.search(r"layer +(\d+) assigned to device ([^\s,]+)", line):
            homes[int(match[1])] = devices[match[2]].place if match[2] in devices else device_of(match[2])
        elif match := re.search(r"tensor (\S+) .*buffer type overridden to (\S+)", line):
            overridden[match[1]] = device_of(match[2])
    if not homes:
        return None

    def home(tensor: str) -> str | None:
        if match := re.match(r"blk\.(\d+)\.", tensor):
            return homes.get(int(match[1]))
        return homes[max(homes)] if tensor.startswith("output") else HOST

    return {tensor: place for tensor, place in overridden.items() if place != home(tensor)}
