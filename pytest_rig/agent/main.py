"""The agent's life: answer requests until stdin closes, heartbeats stop or a signal comes; then clean up."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
import traceback

from .journal import Journal
from .recovery import guard
from .service import Service
from .system import EXIT_SIGNALS, prepare_process
from .threads import in_background
from .wire import Json, Outbox, Refusal

_TICK = 0.5
"""Seconds between the agent's rounds of checks."""


class _Agent:
    def __init__(self, settings: dict[str, float]) -> None:
        """`settings` holds two time-outs in seconds: `link` for pytest's silence, and `sensor` for a sensor's."""
        self.link_timeout = settings["link"]
        self.last_heard = time.monotonic()
        self.abandoned = False
        for number in EXIT_SIGNALS:
            signal.signal(number, self.abandon)
        journal = Journal.create()
        guardian = guard(journal, self.link_timeout)  # a fork on Linux, so it must come before any thread
        self.outbox = Outbox()
        self.service = Service(journal, guardian, self.outbox, settings["sensor"])

    def abandon(self, *_: object) -> None:
        """Have the main loop clean up and exit. This is also the signal handler."""
        self.abandoned = True

    def listen(self) -> None:
        """Read requests until stdin closes, and answer each on a thread of its own."""
        with contextlib.suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                self.last_heard = time.monotonic()
                if line.strip():  # an empty line is a heartbeat
                    in_background(self.answer, json.loads(line))
        self.abandon()

    def answer(self, request: Json) -> None:
        """Call the method of the service that a request names, and send its result or why it failed."""
        try:
            method = getattr(self.service, request["op"])
            reply = {"result": method(*request["args"], **request["keywords"])}
        except Refusal as refusal:
            reply = {"cause": refusal.cause, "message": str(refusal)}
        except OSError as error:
            reply = {"cause": "rig-unfit", "message": str(error)}
        except Exception:
            reply = {"cause": "harness-error", "message": traceback.format_exc()}
        self.outbox.send({"id": request["id"], **reply})

    def run(self) -> None:
        """Tick until pytest is gone, and go on ticking during the clean-up, or the guardian would think us frozen."""
        listener = in_background(self.listen)
        closer = None
        while closer is None or closer.is_alive():
            self.service.tick()
            pytest_is_silent = time.monotonic() - self.last_heard > self.link_timeout
            if closer is None and (self.abandoned or pytest_is_silent):
                self.outbox.event("leaving")
                closer = in_background(self.service.close)
            self.outbox.event("beat")
            # Sleep until the next tick, but wake as soon as stdin closes or the clean-up is done.
            awaited = closer or listener
            awaited.join(min(_TICK, self.link_timeout / 4))
        self.outbox.close()


def main(settings: dict[str, float]) -> None:
    """Run the agent. It never returns."""
    prepare_process()
    sys.setswitchinterval(0.001)  # so that a busy thread cannot keep the floor's from running
    try:
        agent = _Agent(settings)
    except OSError as error:
        sys.exit(f"the agent cannot keep its journal: {error}")
    agent.run()
    os._exit(0)  # without waiting for threads that a driver or stdin holds up
