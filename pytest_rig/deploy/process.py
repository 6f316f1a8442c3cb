"""Our handle on a process that an agent runs."""

from __future__ import annotations

import contextlib
import signal
import threading

from pytest_rig.agent.wire import Json
from pytest_rig.deploy.log import Log
from pytest_rig.hosts.link import Link
from pytest_rig.outcomes import RigFault


class Process:
    def __init__(self, name: str, key: str, link: Link, log: Log | None) -> None:
        """Without a log, the output is kept in `output`."""
        self.name, self.key, self.link, self.log = name, key, link, log
        self.pid = 0
        self.output = ""
        self.exit_code: int | None = None
        self.exited = threading.Event()
        self.exited_at = float("inf")
        self.frozen = False
        if log is not None:
            log.catch_up = self.catch_up

    def handle(self, event: Json) -> None:
        if event["event"] == "frozen":
            self.frozen = True
        elif event["event"] == "exit":
            if self.log is not None:
                self.log.end(event["t"])
            self.exit_code, self.exited_at = event["code"], event["t"]
            self.exited.set()
        elif self.log is None:
            self.output = (self.output + event["text"])[-(1 << 22) :]
        else:
            self.log.add(event["text"], event["t"])

    def catch_up(self) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(RigFault):
                self.link.call("sync")

    def stop(self, grace: float = 0) -> None:
        """A lost host's agent does this by itself."""
        with contextlib.suppress(RigFault):
            self.link.call("stop", key=self.key, grace=grace)

    @property
    def ending(self) -> str:
        code = self.exit_code or 0
        if code >= 0:
            return f"exited with status {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"was ended by {name}" + (", not ours: by a user or the kernel's OOM killer" if code == -9 else "")
