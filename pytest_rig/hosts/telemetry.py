"""Samples from the agents: each goes to disk as it comes, and is folded into the running test's figures."""

from __future__ import annotations

import collections
import contextlib
import json
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_rig.agent.wire import Json
from pytest_rig.config.units import MIB
from pytest_rig.core.outcomes import Metric
from pytest_rig.hosts.log import Appender
from pytest_rig.judge.results import TELEMETRY_UNITS

_CARD_READINGS: tuple[tuple[str, str, Callable[[float, float], float]], ...] = (
    ("utilisation", "utilisation", operator.add),
    ("power", "power", operator.add),
    ("temperature", "temperature", max),
    ("throttled", "throttled_samples", operator.add),
    ("foreign", "foreign_gpu_processes", max),
)
"""Each reading's name in a sample, the name of its metric, and how two values are combined."""
_AVERAGED = ("utilisation", "power")
_MOST_XID_NOTES = 20


def _lower(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    """Return the one of two points (time, value) that has the lower value."""
    return second if second[1] < first[1] else first


class Trace:
    """Free memory over time, in at most `capacity` points. Each is the lowest of its stretch, so no minimum is lost."""

    def __init__(self, capacity: int = 512) -> None:
        self.points: list[tuple[float, float]] = []
        self._capacity = capacity
        self._samples_per_point = 1
        self._samples_in_last_point = 1

    def add(self, when: float, value: float) -> None:
        """Add a sample. When the trace is full, neighbouring points are merged, and each then covers twice as many."""
        if self._samples_in_last_point < self._samples_per_point:
            self._samples_in_last_point += 1
            self.points[-1] = _lower(self.points[-1], (when, value))
            return
        if len(self.points) == self._capacity:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [_lower(first, second) for first, second in pairs]
            self._samples_per_point *= 2
        self.points.append((when, value))
        self._samples_in_last_point = 1


class Window:
    """The figures of one stretch of time, such as a test. Each is kept by metric, and by device or process."""

    def __init__(self, idle_free: Mapping[str, int]) -> None:
        self._idle_free = idle_free
        self.clear()

    def clear(self) -> None:
        """Forget every sample so far."""
        self.traces: dict[str, Trace] = collections.defaultdict(Trace)
        self.floors: dict[str, float] = {}
        self.xids: list[str] = []
        self._values: dict[tuple[str, str], float] = {}
        self._first_values: dict[tuple[str, str], float] = {}
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()

    def _record(self, metric: str, subject: str, value: float, combine: Callable[[float, float], float]) -> None:
        """Combine a new value with what is kept for this metric of a device or process."""
        key = (metric, subject)
        if key in self._values:
            value = combine(self._values[key], value)
        self._values[key] = value
        self._counts[key] += 1

    def _record_rise(self, metric: str, subject: str, value: float) -> None:
        """Keep the most by which a value has exceeded the first one in this window."""
        first = self._first_values.setdefault((metric, subject), value)
        self._record(metric, subject, value - first, max)

    def add_device(self, name: str, when: float, reading: Json) -> None:
        """Take in one sample of a device, with its sizes in bytes."""
        least = reading["least"] / MIB
        self.traces[name].add(round(when, 3), round(least, 1))
        self.floors[name] = reading["floor"] / MIB
        self._record("least_free_mib", name, least, min)
        self._record("peak_used_mib", name, reading["total"] / MIB - least, max)
        if name.startswith("host") and name in self._idle_free:
            self._record("host_growth_mib", name, max(0, self._idle_free[name] / MIB - least), max)
        if "swap" in reading:
            self._record_rise("swap_growth_mib", name, reading["swap"] / MIB)
        if "energy" in reading:
            self._record_rise("energy", name, reading["energy"])
        for key, metric, combine in _CARD_READINGS:
            if key in reading:
                self._record(metric, name, float(reading[key]), combine)
        if "xids" in reading:
            self._record("xid_events", name, float(len(reading["xids"])), operator.add)
            notes = [f"{name} reported Xid {xid}" for xid in reading["xids"]]
            self.xids = (self.xids + notes)[:_MOST_XID_NOTES]

    def add_process(self, name: str, memory: Json) -> None:
        """Take in one sample of a process's memory, in bytes."""
        for key, metric in (("rss", "rss_mib"), ("pinned", "pinned_mib"), ("swap", "swapped_mib")):
            if key in memory:
                self._record(metric, name, memory[key] / MIB, max)

    def metrics(self, tokens: int = 0) -> dict[str, Metric]:
        """Return the figures, named like `least_free_mib[gpu0]`. Energy is divided by the `tokens` generated."""
        metrics = {}
        for (name, subject), value in self._values.items():
            if name in _AVERAGED:
                value /= self._counts[name, subject]
            elif name == "energy":
                if not tokens or not value:
                    continue
                name = "energy_per_token"
                value /= tokens
            metrics[f"{name}[{subject}]"] = Metric(round(value, 3), TELEMETRY_UNITS[name])
        return metrics


class Telemetry:
    """Writes every sample to a file of JSON lines, and passes it to each open window."""

    def __init__(self, path: Path, origin: float) -> None:
        self.idle_free: dict[str, int] = {}
        """Free bytes by device, with production stopped and nothing of ours running."""
        self.latest: dict[str, Json] = {}
        self._file = Appender(path)
        self._origin = origin
        self._windows: list[Window] = []
        self._lock = threading.Lock()

    def open(self, window: Window | None = None) -> Window:
        """Return a window, a new one unless it is given, that gets every sample from now until it is closed."""
        with self._lock:
            self._windows.append(window or Window(self.idle_free))
            return self._windows[-1]

    def close(self, window: Window) -> None:
        """Stop passing samples to a window. It keeps its figures."""
        with self._lock:
            self._windows.remove(window)

    def forget(self) -> None:
        """Clear the open windows, for when what they have seen so far was not their test's doing."""
        with self._lock:
            for window in self._windows:
                window.clear()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Keep the samples that arrive during this block from the windows that are open now."""
        with self._lock:
            windows = self._windows
            self._windows = []
        try:
            yield
        finally:
            with self._lock:
                self._windows += windows

    def add(self, when: float, devices: Mapping[str, Json], processes: Mapping[str, Json]) -> None:
        """Take in an agent's sample. `when` is on the monotonic clock."""
        when -= self._origin
        with self._lock:
            self.latest.update(devices)
            self._file.write(json.dumps({"t": round(when, 3), "devices": devices, "processes": processes}) + "\n")
            for window in self._windows:
                for name, reading in devices.items():
                    window.add_device(name, when, reading)
                for name, memory in processes.items():
                    window.add_process(name, memory)
