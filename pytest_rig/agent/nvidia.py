"""NVIDIA cards, through NVML."""

from __future__ import annotations

import contextlib
from typing import Any

from .wire import Json

# Hardware slowdown, thermal slowdown in software and hardware, and the power brake. A card that merely sits at its
# power cap is working as designed.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80
_MOST_XIDS = 16


def _nvml() -> Any:
    """Return pynvml, initialised. It is imported late, since it is sent only to hosts whose processes have a GPU."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def nvidia_gpus() -> list[Json]:
    """Describe each card. One for which NVML reports no memory is `unified`: it uses the host's."""
    nvml = _nvml()
    gpus = []
    for index in range(nvml.nvmlDeviceGetCount()):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        pci = ""
        unified = False
        with contextlib.suppress(nvml.NVMLError):
            pci = nvml.nvmlDeviceGetPciInfo(handle).busId
        try:
            nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            unified = error.value == nvml.NVML_ERROR_NOT_SUPPORTED
        gpus.append(
            {
                "vendor": "nvidia",
                "index": index,
                "uuid": nvml.nvmlDeviceGetUUID(handle),
                "pci": pci.decode() if isinstance(pci, bytes) else pci,
                "name": nvml.nvmlDeviceGetName(handle),
                "driver": nvml.nvmlSystemGetDriverVersion(),
                "unified": unified,
            }
        )
    return gpus


class NvidiaMemory:
    """The sensor of one card."""

    def __init__(self, uuid: str) -> None:
        nvml = _nvml()
        self._nvml = nvml
        self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
        self._events = None
        self._reserved = 0
        with contextlib.suppress(nvml.NVMLError):  # drivers before 510 lack this call, and count it as used
            self._reserved = nvml.nvmlDeviceGetMemoryInfo(self._handle, nvml.nvmlMemory_v2).reserved
        with contextlib.suppress(nvml.NVMLError):
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._handle, nvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def read(self) -> tuple[int, int]:
        """Return free and total bytes.

        The total leaves out what the driver reserves, so that total less free is what nvidia-smi calls used.
        """
        memory = self._nvml.nvmlDeviceGetMemoryInfo(self._handle)
        return memory.free, max(memory.free, memory.total - self._reserved)

    def details(self) -> Json:
        """Return the slow readings that the card offers. Power is in watts, and energy in joules."""
        nvml = self._nvml
        handle = self._handle
        readers = {
            "utilisation": lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            "power": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            "energy": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
            "temperature": lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
            "throttled": lambda: bool(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & _THROTTLED),
            "clients": lambda: len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)),
        }
        readings: Json = {}
        for name, reader in readers.items():
            with contextlib.suppress(nvml.NVMLError):
                readings[name] = reader()  # type: ignore[no-untyped-call]
        if self._events is not None:
            readings["xids"] = self._new_xids()
        return readings

    def _new_xids(self) -> list[int]:
        """Return the numbers of the critical errors that the driver has reported since the last call."""
        xids: list[int] = []
        with contextlib.suppress(self._nvml.NVMLError):  # a time-out: there are no more
            while len(xids) < _MOST_XIDS:
                xids.append(self._nvml.nvmlEventSetWait_v2(self._events, 0).eventData)
        return xids
