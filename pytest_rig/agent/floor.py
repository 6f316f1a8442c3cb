"""Watches free memory, and kills our processes the moment it falls below a floor.

It does not ask pytest first. pytest stops the rest of the launch on the other hosts once it hears of the breach.
Polling cannot prevent one large allocation, so runtime/predict.py refuses beforehand what it can foresee.
"""

from __future__ import annotations

import collections
import functools
import threading
import time

from .processes import Processes
from .sensors import sensor_of
from .threads import in_background, wait_until, within
from .wire import Json, Outbox, Refusal

MIB = 1 << 20
_SHORTEST_PAUSE = 0.010
_LONGEST_PAUSE = 0.250
_FASTEST_FALL = 50 << 30
"""Bytes a second. Plain host memory goes only as fast as pages can be touched; a driver gives gigabytes at once."""
_SETTLED_RISE = 64 * MIB
"""Memory that rises by less than this in half a second has finished draining."""


class Gauge:
    """One device's floor and its latest readings, in bytes."""

    def __init__(self, device: Json) -> None:
        self.name: str = device["name"]
        self.sensor = sensor_of(device["gpu"])
        self.driver_managed: bool = device["gpu"] is not None or device["unified"]
        self.unified_sensors = [sensor_of(gpu) for gpu in device["unified_gpus"]]
        """Of the cards that use this memory, for their power, temperature and so on."""
        self.floor = 0
        self.free = 0
        self.total = 0
        self.error: str | None = "no reading yet"
        self.read_at = time.monotonic()
        self.trace: collections.deque[tuple[float, int]] = collections.deque(maxlen=200)
        self.wake = threading.Semaphore(0)
        """Released to cut a long pause between readings short."""
        self._least: int | None = None
        self._least_lock = threading.Lock()

    def sample(self) -> None:
        """Read the sensor once. A failure, or a reading that cannot be true, is left in `error`."""
        started = time.monotonic()
        try:
            self.free, self.total = self.sensor.read()
            is_plausible = self.total > 0 and 0 <= self.free <= self.total
            self.error = None if is_plausible else f"it reads {self.free} free bytes"
        except Exception as error:
            self.error = str(error) or type(error).__name__
        self.read_at = started
        if not self.error:
            self.trace.append((started, self.free))
            with self._least_lock:
                if self._least is None or self.free < self._least:
                    self._least = self.free

    def was_read_after(self, moment: float) -> bool:
        return self.read_at > moment

    def report(self) -> Json:
        """Return `free` and `total` now, and the `least` that was free since the last report."""
        with self._least_lock:
            least = self._least
            self._least = None
        return {"free": self.free, "least": self.free if least is None else least, "total": self.total}

    def details(self) -> Json:
        """Return the slow readings of this device, and of the cards that use its memory."""
        readings: Json = {}
        for sensor in (self.sensor, *self.unified_sensors):
            readings.update(sensor.details())
        return readings


class Floor:
    """Polls each device on a thread of its own. A device that cannot be read counts as one under its floor."""

    def __init__(self, processes: Processes, outbox: Outbox, sensor_timeout: float) -> None:
        self._processes = processes
        self._outbox = outbox
        self._sensor_timeout = sensor_timeout
        self.first_read_timeout = 6 * sensor_timeout
        """A driver that is not in persistence mode takes seconds to wake."""
        self.gauges: dict[str, Gauge] = {}
        self._tripped = threading.Lock()
        """Taken by the first thread that sees a breach, and replaced when the floors are set anew."""

    def watch(self, devices: list[Json]) -> None:
        """Start polling those of the devices that are not polled yet. Raises Refusal if one has no working sensor."""
        for device in devices:
            if device["name"] in self.gauges:
                continue
            try:
                gauge = within(self.first_read_timeout, functools.partial(Gauge, device))
            except Exception as error:
                raise Refusal("floor-unmeasurable", f"{device['name']} cannot be read: {error}") from None
            self.gauges[gauge.name] = gauge
            in_background(self._poll, gauge)

    def _poll(self, gauge: Gauge) -> None:
        """Read one device for ever. Plain host memory is read less often, the further it is from its floor."""
        while True:
            gauge.sample()
            if gauge.error or gauge.free < gauge.floor:
                self._trip(gauge, gauge.error)
            if gauge.driver_managed:
                time.sleep(_SHORTEST_PAUSE)
            else:
                seconds_to_floor = (gauge.free - gauge.floor) / _FASTEST_FALL
                gauge.wake.acquire(timeout=min(max(_SHORTEST_PAUSE, seconds_to_floor), _LONGEST_PAUSE))

    def trip_if_a_sensor_hangs(self) -> None:
        """Kill our processes if a sensor has stopped answering, which its own thread cannot notice."""
        for gauge in list(self.gauges.values()):
            if time.monotonic() - gauge.read_at > self._sensor_timeout:
                self._trip(gauge, f"no answer for {self._sensor_timeout:g} s")

    def _trip(self, gauge: Gauge, error: str | None) -> None:
        """Kill all our processes. Only the first breach since the floors were set is reported to pytest."""
        if not self._processes.running:
            return
        free = gauge.free
        is_first = self._tripped.acquire(blocking=False)
        with self._outbox.exclusive:  # pytest must hear of the breach before it hears of the deaths
            self._processes.kill_all()
            if is_first:
                reading = {"device": gauge.name, "free": free, "floor": gauge.floor, "error": error}
                self._outbox.event("breach", t=time.monotonic(), trace=list(gauge.trace.copy()), **reading)

    def readings(self) -> dict[str, int]:
        """Return free bytes by device, each read after this call began. Raises Refusal if one cannot be read."""
        asked_at = time.monotonic()
        for gauge in self.gauges.values():
            gauge.wake.release()
        for gauge in self.gauges.values():
            if not wait_until(functools.partial(gauge.was_read_after, asked_at), self._sensor_timeout, step=0.002):
                raise Refusal("floor-unmeasurable", f"{gauge.name} gave no reading for {self._sensor_timeout:g} s")
            if gauge.error:
                raise Refusal("floor-unmeasurable", f"{gauge.name} cannot be read: {gauge.error}")
        return {name: gauge.free for name, gauge in self.gauges.items()}

    def arm(self, floors: dict[str, int]) -> dict[str, int]:
        """Set the floors for a launch, and return free bytes by device. Raises Refusal if one is breached already."""
        readings = self.readings()
        for name, floor in floors.items():
            if readings[name] < floor:
                problem = f"{name} has {readings[name] // MIB} MiB free, under its floor of {floor // MIB} MiB"
                raise Refusal("floor-breached", f"{problem}; nothing was booted")
        for name, gauge in self.gauges.items():
            gauge.floor = floors.get(name, 0)
            gauge.wake.release()
        self._tripped = threading.Lock()
        return readings

    def disarm(self) -> None:
        """Drop the floors and forget a breach. Call it once the launch that they were set for is gone."""
        for gauge in self.gauges.values():
            gauge.floor = 0
        self._tripped = threading.Lock()

    def refuse_if_tripped(self) -> None:
        """Raise Refusal if there has been a breach since the floors were set."""
        if self._tripped.locked():
            raise Refusal("floor-breached", "the floor has tripped")

    def drain(self, floors: dict[str, int], seconds: float) -> dict[str, int]:
        """Wait up to `seconds` until free memory is above the floors and has stopped rising. Returns the readings."""
        deadline = time.monotonic() + seconds
        before = self.readings()
        while True:
            time.sleep(0.5)
            now = self.readings()
            is_above_floors = all(free >= floors.get(name, 0) for name, free in now.items())
            has_settled = all(free - before[name] < _SETTLED_RISE for name, free in now.items())
            if (is_above_floors and has_settled) or time.monotonic() > deadline:
                return now
            before = now
