"""Takes a router's log apart. It holds its children's lines too, each behind `[PORT] `.

A child's end is known by the line `exited with status`, so a fork that rewords that line can hide a crash.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_rig.config.protocol import Logs
from pytest_rig.llama.log_lines import plain
from pytest_rig.llama.placement import Placement, added
from pytest_rig.llama.reading import Reading

# What may stand before the router's words: the start of a JSON log's line, and the prefix of a journal, a container's
# engine or a run. The prefix holds no quotation mark, so that the text of a logged request cannot match.
_PREFIX = r"""(?:\{"type":"log",[^{]*?"msg":")?(?:[^"'{]{0,200}?\s)??"""
_FORWARDED = re.compile(_PREFIX + r"\[(?P<port>[ \d]\d{4})\](?: |$)")
_NAMED = re.compile(
    _PREFIX
    + r"(?:(?P<spawning>spawning) server instance with name=|proxying request to model )"
    + r"(?P<name>.+?) on port (?P<port>\d+)"
)
_STOPPED = re.compile(
    _PREFIX + r"(?:stopping model instance|LRU) name=(?P<name>.+?)(?: for a queued request)?(?:\\n\"\})?$"
)
_EXITED = re.compile(_PREFIX + r"instance name=(?P<name>.+?) exited with status (?P<status>-?\d+)")


@dataclass
class ChildLog:
    """One server that a router has started, and what its lines show."""

    name: str | None
    """Its model. None in a log that begins after the child did."""
    port: int
    reading: Reading
    exit_code: int | None = None
    """None while it runs. The router gives 1 for a child that a signal ended."""
    stopped: bool = False
    """The router told it to end."""

    @property
    def has_crashed(self) -> bool:
        """Whether it ended with an error although the router had not told it to end."""
        return bool(self.exit_code) and not self.stopped

    @property
    def title(self) -> str:
        """What messages call it."""
        return f"model {self.name}" if self.name else f"the model on port {self.port}"


class RouterLog:
    """A log, read process by process. One that is no router's has no `children`, and all its lines in `own`."""

    def __init__(self, own: Logs | None = None) -> None:
        """`own` is the rig's `logs` table, with the patterns of a fork."""
        self.own = Reading(own)
        self.children: list[ChildLog] = []
        """In the order of their starts. A model that is loaded twice is two children."""
        self._patterns = own
        self._latest_by_port: dict[int, ChildLog] = {}

    @property
    def placement(self) -> Placement:
        """The memory of all children that still run, added up. If none does, that of the last one."""
        children = self._running_children() or self.children[-1:]
        return added([self.own.placement, *(child.reading.placement for child in children)])

    def child_to_judge(self, name: str | None) -> ChildLog | None:
        """Return the first child of a model that has crashed, or else its latest child.

        The router replaces a crashed child at the next request, so the latest one alone would hide the crash.
        """
        children = [child for child in self.children if name and child.name == name]
        for child in children:
            if child.has_crashed:
                return child
        return children[-1] if children else None

    def feed(self, line: str) -> None:
        """Read the log's next line."""
        is_a_plain_server = self.own.began_loading and not self.children  # a router loads no model itself
        if is_a_plain_server and "spawning server" not in line:
            self.own.feed(line)
            return

        # The tests with `in` only spare most lines the slower patterns.
        line = plain(line)
        forwarded = _FORWARDED.match(line) if "]" in line else None
        if forwarded:
            port = int(forwarded["port"])
            child = self._latest_by_port.get(port) or self._add_child(port)
            child.reading.feed(line[forwarded.end() :])
            return
        self.own.feed(line)
        if " on port " in line or " name=" in line:
            self._follow_children(line)

    def _add_child(self, port: int) -> ChildLog:
        child = ChildLog(None, port, Reading(self._patterns))
        self._latest_by_port[port] = child
        self.children.append(child)
        return child

    def _follow_children(self, line: str) -> None:
        """Note what one of the router's own lines says about a child's name, start or end."""
        if named := _NAMED.match(line):
            self._name_child(named["name"], int(named["port"]), is_spawning=bool(named["spawning"]))
        elif stopped := _STOPPED.match(line):
            if child := self._running_child(stopped["name"]):
                child.stopped = True
        elif exited := _EXITED.match(line):
            child = self._running_child(exited["name"])
            if child:
                child.name = exited["name"]
                child.exit_code = int(exited["status"])

    def _name_child(self, name: str, port: int, *, is_spawning: bool) -> None:
        """Give the child on a port its name. A child's first lines can come before the line that announces it."""
        child = self._latest_by_port.get(port)
        port_is_reused = is_spawning and child is not None and (child.name is not None or child.exit_code is not None)
        if child is None or port_is_reused:
            child = self._add_child(port)
        child.name = name

    def _running_children(self) -> list[ChildLog]:
        return [child for child in self.children if child.exit_code is None]

    def _running_child(self, name: str) -> ChildLog | None:
        """Return the running child of a model. If none has that name and just one has no name yet, it is that one."""
        running = self._running_children()
        for child in running:
            if child.name == name:
                return child
        nameless = [child for child in running if child.name is None]
        return nameless[0] if len(nameless) == 1 else None
