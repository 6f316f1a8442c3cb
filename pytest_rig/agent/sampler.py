"""Sends pytest the readings of this host's devices and of our processes."""

from __future__ import annotations

import itertools
import threading
import time

from .floor import Floor
from .processes import Processes
from .threads import in_background
from .wire import Json, Outbox

_DETAILS_EVERY = 3
"""Seconds between readings of power, energy and the like, which cost milliseconds each."""


class Sampler:
    """Sends a sample every second from the moment that a device is watched, and whenever it is asked to."""

    def __init__(self, floor: Floor, processes: Processes, outbox: Outbox) -> None:
        self._floor = floor
        self._processes = processes
        self._outbox = outbox
        self._reading_details = threading.Lock()
        self._details: dict[str, Json] = {}
        in_background(self._send_every_second)

    def send(self, with_details: bool) -> None:
        """Send the readings since the last sample. Details that take over half a second go with a later one."""
        if with_details and self._reading_details.acquire(blocking=False):
            in_background(self._read_details).join(0.5)
        details = self._details
        self._details = {}
        devices = {}
        for name, gauge in list(self._floor.gauges.items()):
            if gauge.total:  # else it has not been read yet
                devices[name] = {**gauge.report(), "floor": gauge.floor, **details.get(name, {})}
        processes = {child.key: child.memory() for child in self._processes.running}
        self._outbox.event("sample", devices=devices, processes=processes)

    def _read_details(self) -> None:
        try:
            self._details = {name: gauge.details() for name, gauge in list(self._floor.gauges.items())}
        finally:
            self._reading_details.release()

    def _send_every_second(self) -> None:
        for second in itertools.count():
            time.sleep(1)
            if self._floor.gauges:
                self.send(with_details=second % _DETAILS_EVERY == 0)
