"""The sensors that the kernel offers: host memory within its cgroups, and AMD's cards."""

from __future__ import annotations

import glob
import os
from typing import NamedTuple

from ..wire import Json
from . import procfs

_UNLIMITED = 1 << 62
"""cgroup v1 writes "no limit" as a number above this."""
_AMD_DETAILS = (
    ("utilisation", "gpu_busy_percent", 1),
    ("power", "hwmon/*/power1_average", 1e6),
    ("temperature", "hwmon/*/temp1_input", 1e3),
)
"""Each reading's name, its file in the card's folder, and what turns the number there into %, W or degrees."""
_MOST_FOR_A_DISPLAY = 2 << 30
"""Firmware sets up to this much aside for an APU by default. A model does not live there."""


class _CgroupFiles(NamedTuple):
    """Where one version of the cgroup interface keeps a group's memory figures."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    stat_prefix: bytes


_V2 = _CgroupFiles("/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", b"")
_V1 = _CgroupFiles("/sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", b"total_")


def _number_after(text: bytes, label: bytes) -> int:
    """Return the number that follows a label. Raises IndexError if the label is missing."""
    return int(text.partition(label)[2].split(None, 1)[0])


class _KernelFile:
    """A file of /proc or /sys that is kept open, which makes reading it afresh quicker."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115

    def read(self) -> bytes:
        """Return its contents now, after a newline, so that the first line can be sought like any other."""
        return b"\n" + os.pread(self._file.fileno(), 8192, 0)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class _Cgroup:
    """A cgroup that has a memory limit."""

    def __init__(self, folder: str, limit: int, files: _CgroupFiles) -> None:
        self.limit = limit
        self._stat_prefix = files.stat_prefix
        self._usage = _KernelFile(f"{folder}/{files.usage}")
        self._stat = _KernelFile(f"{folder}/memory.stat")

    def headroom(self, enough: int) -> int:
        """Return the bytes left under the limit. File cache counts as free: the kernel drops it before it kills.

        The cache is slow to read, so it is left out if there are `enough` bytes without it.
        """
        unused = self.limit - int(self._usage.read())
        if unused >= enough:
            return unused
        stat = self._stat.read()
        active_cache = _number_after(stat, b"\n" + self._stat_prefix + b"active_file ")
        inactive_cache = _number_after(stat, b"\n" + self._stat_prefix + b"inactive_file ")
        return unused + active_cache + inactive_cache


def _limiting_cgroups(root: str) -> list[_Cgroup]:
    """Return those of our cgroup and its ancestors that limit memory, in either version of the interface."""
    found = []
    for line in procfs.read(f"{root}/proc/self/cgroup").decode().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files = _V2
        elif "memory" in controllers.split(","):
            files = _V1
        else:
            continue
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            folder = "/".join([root + files.mount, *parts[:depth]])
            values = [procfs.read(f"{folder}/{name}").strip() for name in files.limits]
            limit = min((int(value) for value in values if value.isdigit()), default=_UNLIMITED)
            if limit < _UNLIMITED:
                found.append(_Cgroup(folder, limit, files))
    return found


class HostMemory:
    """The sensor of the host's own memory. Tests give a `root` that holds a made-up /proc and /sys."""

    def __init__(self, root: str = "") -> None:
        self._meminfo = _KernelFile(f"{root}/proc/meminfo")
        self._cgroups = _limiting_cgroups(root)
        self._total = _number_after(self._meminfo.read(), b"\nMemTotal:") * 1024
        for group in self._cgroups:
            self._total = min(self._total, group.limit)

    def read(self) -> tuple[int, int]:
        """Return free and total bytes. Free is MemAvailable, or a cgroup's headroom if that is less."""
        free = _number_after(self._meminfo.read(), b"\nMemAvailable:") * 1024
        for group in self._cgroups:
            free = min(free, group.headroom(enough=free))
        return free, self._total

    def details(self) -> Json:
        """Return the bytes of `swap` in use, if the kernel says."""
        text = self._meminfo.read()
        if b"\nSwapTotal:" not in text:
            return {}
        return {"swap": (_number_after(text, b"\nSwapTotal:") - _number_after(text, b"\nSwapFree:")) * 1024}


class _BorrowedMemory:
    """The part of the host's memory that an APU may take: its GTT."""

    def __init__(self, folder: str, root: str) -> None:
        self._host = HostMemory(root)
        self._used = _KernelFile(f"{folder}/mem_info_gtt_used")
        self.total = int(_KernelFile(f"{folder}/mem_info_gtt_total").read())

    def free(self) -> int:
        host_free, _ = self._host.read()
        return max(0, min(host_free, self.total - int(self._used.read())))


def _has_memory_set_aside(folder: str) -> bool:
    """Tell whether the firmware gives an APU memory for models, which MemAvailable then knows nothing of."""
    return _is_apu(folder) and int(procfs.read(f"{folder}/mem_info_vram_total") or 0) > _MOST_FOR_A_DISPLAY


def _is_apu(folder: str) -> bool:
    # The third byte is the table's format: 1 for a card, and 2 or 3 for an APU.
    return procfs.read(f"{folder}/gpu_metrics")[2:3] in (b"\2", b"\3")


class AmdMemory:
    """The sensor of the AMD card with this folder in sysfs.

    An APU with memory set aside can borrow the host's as well. Which of the two it fills first depends on the kernel
    and on the backend, so they are read as one.
    """

    def __init__(self, folder: str, root: str = "") -> None:
        self._folder = folder
        self._used = _KernelFile(f"{folder}/mem_info_vram_used")
        self._total = int(_KernelFile(f"{folder}/mem_info_vram_total").read())
        self._borrowed = _BorrowedMemory(folder, root) if _has_memory_set_aside(folder) else None

    def read(self) -> tuple[int, int]:
        """Return free and total bytes."""
        free = self._total - int(self._used.read())
        if self._borrowed is None:
            return free, self._total
        return free + self._borrowed.free(), self._total + self._borrowed.total

    def details(self) -> Json:
        """Return those of utilisation, power and temperature that the card offers."""
        readings = {}
        for name, pattern, divisor in _AMD_DETAILS:
            for path in glob.glob(f"{glob.escape(self._folder)}/{pattern}"):
                value = procfs.read(path).strip()
                if value.isdigit():
                    readings[name] = int(value) / divisor
        return readings


def amd_gpus(root: str = "") -> list[Json]:
    """Describe each card that the amdgpu driver runs, numbered in the order of their paths in sysfs."""
    folders = set()
    for path in glob.glob(f"{glob.escape(root)}/sys/class/drm/card*/device/mem_info_vram_total"):
        folders.add(os.path.realpath(os.path.dirname(path)))
    gpus = []
    for index, folder in enumerate(sorted(folders)):
        pci = os.path.basename(folder)
        unique_id = procfs.read(f"{folder}/unique_id").decode().strip()
        name = procfs.read(f"{folder}/product_name").decode().strip()
        has_memory_set_aside = _has_memory_set_aside(folder)
        gpus.append(
            {
                "vendor": "amd",
                "index": index,
                "uuid": f"GPU-{unique_id}" if unique_id else f"AMD-{pci}",
                "pci": pci,
                "name": name or "AMD GPU",
                "driver": "amdgpu",
                "unified": _is_apu(folder) and not has_memory_set_aside,
                "has_memory_set_aside": has_memory_set_aside,
                "folder": folder,
            }
        )
    return gpus
