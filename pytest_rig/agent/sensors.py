"""Memory sensors: which devices a host has, and what reads each."""

from __future__ import annotations

from typing import Protocol

from .nvidia import NvidiaMemory, nvidia_gpus
from .system import AmdMemory, HostMemory, amd_gpus
from .threads import within
from .wire import Json


class Sensor(Protocol):
    def read(self) -> tuple[int, int]:
        """Return free and total bytes. It must be quick: the floor calls it up to a hundred times a second."""

    def details(self) -> Json:
        """Return the readings that may be slow, such as power. They are taken on another thread than `read`."""


def find_gpus(patience: float) -> Json:
    """Return the host's `gpus`, and under `nvml` why NVML gave no answer within `patience` seconds, if it did not."""
    try:
        return {"gpus": within(patience, nvidia_gpus) + amd_gpus(), "nvml": None}
    except Exception as error:
        return {"gpus": amd_gpus(), "nvml": str(error)}


def sensor_of(gpu: Json | None) -> Sensor:
    """Return the sensor of a GPU from `find_gpus`, or for None that of the host's own memory."""
    if gpu is None:
        return HostMemory()
    if gpu["vendor"] == "nvidia":
        return NvidiaMemory(gpu["uuid"])
    return AmdMemory(gpu["folder"])
