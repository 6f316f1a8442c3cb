"""Samples from the agents: each goes to disk as it comes, and is folded into the running test's figures."""

from __future__ import annotations

import collections
import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Metric
from pytest_rig.hosts.log import Appender
from pytest_rig.judge.results import TELEMETRY_UNITS


class Trace:
    """Free memory over time in bounded space. Thinning keeps the lower of two points, so no minimum is lost."""

    def __init__(self, capacity: int = 512) -> None:
        self.points: list[tuple[float, float]] = []
        self._capacity, self._stride, self._in_last = capacity, 1, 1

    def add(self, when: float, value: float) -> None:
        if self._in_last < self._stride:
            self._in_last += 1
            self.points[-1] = min(self.points[-1], (when, value), key=lambda point: point[1])
            return
        if len(self.points) == self._capacity:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [min(pair, key=lambda point: point[1]) for pair in pairs]
            self._stride *= 2
        self.points.append((when, value))
        self._in_last = 1


class Window:
    """The figures of one stretch of time."""

    def __init__(self, idle_free: Mapping[str, int]) -> None:
        self._idle_free = idle_free
        self.clear()

    def clear(self) -> None:
        self.traces: dict[str, Trace] = collections.defaultdict(Trace)
        self.floors: dict[str, float] = {}
        self.xids: list[str] = []
        self._values: dict[tuple[str, str], float] = {}
        self._first: dict[tuple[str, str], float] = {}
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()

    def _fold(self, name: str, of: str, value: float, keep: Callable[[float, float], float]) -> None:
        self._values[name, of] = keep(self._values[name, of], value) if (name, of) in self._values else value
        self._counts[name, of] += 1

    def _rise(self, name: str, of: str, value: float) -> None:
        self._fold(name, of, value - self._first.setdefault((name, of), value), max)

    def add_device(self, name: str, when: float, reading: Json) -> None:
        least = reading["least"] / MIB
        self.traces[name].add(round(when, 3), round(least, 1))
        self.floors[name] = reading["floor"] / MIB
        self._fold("least_free_mib", name, least, min)
        self._fold("peak_used_mib", name, reading["total"] / MIB - least, max)
        if name.startswith("host") and name in self._idle_free:
            self._fold("host_growth_mib", name, max(0, self._idle_free[name] / MIB - least), max)
        if "swap" in reading:
            self._rise("swap_growth_mib", name, reading["swap"] / MIB)
        if "energy" in reading:
            self._rise("energy", name, reading["energy"])
        for key, metric, keep in (
            ("utilisation", "utilisation", float.__add__),
            ("power", "power", float.__add__),
            ("temperature", "temperature", max),
            ("throttled", "throttled_samples", float.__add__),
            ("foreign", "foreign_gpu_processes", max),
        ):
            if key in reading:
                self._fold(metric, name, float(reading[key]), keep)
        if "xids" in reading:
            self._fold("xid_events", name, float(len(reading["xids"])), float.__add__)
            self.xids = [*self.xids, *(f"{name} reported Xid {xid}" for xid in reading["xids"])][:20]

    def add_process(self, name: str, memory: Json) -> None:
        for key, metric in (("rss", "rss_mib"), ("pinned", "pinned_mib"), ("swap", "swapped_mib")):
            if key in memory:
                self._fold(metric, name, memory[key] / MIB, max)

    def metrics(self, tokens: int = 0) -> dict[str, Metric]:
        """Named like `least_free_mib[gpu0]`. Energy is shared out over `tokens`, the number generated."""
        metrics = {}
        for (name, of), value in self._values.items():
            if name in ("utilisation", "power"):
                value /= self._counts[name, of]
            elif name == "energy":
                if not tokens or not value:
                    continue
                name, value = "energy_per_token", value / tokens
            metrics[f"{name}[{of}]"] = Metric(round(value, 3), TELEMETRY_UNITS[name])
        return metrics


class Telemetry:
    def __init__(self, path: Path, origin: float) -> None:
        self.idle_free: dict[str, int] = {}
        """With production stopped and nothing of ours running."""
        self.latest: dict[str, Json] = {}
        self._file, self._origin = Appender(path), origin
        self._windows: list[Window] = []
        self._lock = threading.Lock()

    def open(self) -> Window:
        with self._lock:
            self._windows.append(Window(self.idle_free))
            return self._windows[-1]

    def close(self, window: Window) -> None:
        with self._lock:
            self._windows.remove(window)

    def forget(self) -> None:
        """What the open windows have seen until now was not their test's doing."""
        with self._lock:
            for window in self._windows:
                window.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The open windows do not see what happens in this block."""
        with self._lock:
            windows, self._windows = self._windows, []
        try:
            yield
        finally:
            with self._lock:
                self._windows += windows

    def add(self, when: float, devices: Mapping[str, Json], processes: Mapping[str, Json]) -> None:
        when -= self._origin
        with self._lock:
            self.latest.update(devices)
            self._file.write(json.dumps({"t": round(when, 3), "devices": devices, "processes": processes}) + "\n")
            for window in self._windows:
                for name, reading in devices.items():
                    window.add_device(name, when, reading)
                for name, memory in processes.items():
                    window.add_process(name, memory)
