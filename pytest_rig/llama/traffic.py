"""The requests that one server was sent, with its replies, kept in memory so that a fault can be shown again."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_rig.core.reproduction import API_KEY, Answer, Request
from pytest_rig.llama.transport import CONNECTION_ERRORS, Pieces

Response = tuple[int, str, Pieces]
"""A status, a content type and a body."""

_LONGEST_REPLY = 2 << 20
"""Bytes. What comes after them is not kept."""
_BUDGET = 64 << 20
"""Bytes, for all servers together. Beyond them, the oldest requests are forgotten."""
_OVERHEAD = 1000
"""About the bytes that an entry takes beside its two bodies."""
_PLAIN_HEADERS = {("content-type", "application/json"), ("accept", "application/json"), ("connection", "close")}


@dataclass(eq=False)
class Entry:
    """One request, and what has come of its reply."""

    request: Request
    sent: float
    """Seconds since the epoch, as is `ended`."""
    ended: float | None = None
    status: int | None = None
    content_type: str = ""
    reply: bytearray = field(default_factory=bytearray)
    is_cut: bool = False
    """The reply was longer than what is kept of it."""
    was_read: bool = False
    """The client read the reply to its end."""
    broke_off: bool = False
    """The connection failed before the reply's end."""

    @property
    def answer(self) -> Answer:
        is_whole = self.ended is not None and not self.broke_off
        return Answer(self.status if is_whole else None, self.reply.decode(errors="replace"), self.content_type)

    @property
    def size(self) -> int:
        return len(self.request.body) + len(self.reply) + _OVERHEAD


class Traffic:
    """What one client has sent. It keeps nothing of a private request, and never the API key."""

    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}
        self.has_private_requests = False

    @property
    def entries(self) -> list[Entry]:
        """In the order in which they were sent."""
        with _shared.lock:
            return list(self._entries)

    @contextlib.contextmanager
    def watch(
        self,
        sending: contextlib.AbstractContextManager[Response],
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        *,
        api_key: str | None,
        is_private: bool,
        method: str | None = None,
    ) -> Iterator[Response]:
        """Enters `sending`, which sends this request, and yields its response unchanged."""
        if is_private:
            self.has_private_requests = True
            with sending as response:
                yield response
            return
        entry = Entry(_request(method, path, headers, body, api_key), time.time())
        with _shared.lock:
            self._entries[entry] = None
        try:
            with sending as (status, content_type, pieces):
                entry.status = status
                entry.content_type = content_type
                yield status, content_type, _copied(pieces, entry)
        except CONNECTION_ERRORS:
            entry.broke_off = True
            raise
        finally:
            entry.ended = time.time()
            _shared.count(self._entries, entry)


class _SharedBudget:
    """Bounds the memory of all clients together: a run may have hundreds of boots, and a soak last for hours."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._oldest_first: collections.deque[tuple[dict[Entry, None], Entry]] = collections.deque()
        self._bytes = 0

    def count(self, owner: dict[Entry, None], entry: Entry) -> None:
        """Counts an entry that has ended, and takes the oldest ones from their owners while there are too many."""
        with self.lock:
            self._oldest_first.append((owner, entry))
            self._bytes += entry.size
            while self._bytes > _BUDGET:
                oldest_owner, oldest = self._oldest_first.popleft()
                del oldest_owner[oldest]
                self._bytes -= oldest.size


_shared = _SharedBudget()


def _copied(pieces: Pieces, entry: Entry) -> Pieces:
    for arrival, piece in pieces:
        if len(entry.reply) < _LONGEST_REPLY:
            entry.reply += piece
        else:
            entry.is_cut = True
        yield arrival, piece
    entry.was_read = True


def _request(
    method: str | None, path: str, headers: Mapping[str, str], body: bytes | None, api_key: str | None
) -> Request:
    """The request without the key, and without the headers that every request has."""
    kept = []
    with_key = not api_key
    for name, value in headers.items():
        name = name.lower()
        if api_key and (name, value) == ("authorization", f"Bearer {api_key}"):
            with_key = True
        elif name != "host" and (name, value) not in _PLAIN_HEADERS:
            kept.append((name, value.replace(api_key, API_KEY) if api_key else value))
    if not api_key:  # the official clients insist on a key, and are given a dummy
        kept = [(name, value) for name, value in kept if name not in ("authorization", "x-api-key")]
    method = method or ("GET" if body is None else "POST")
    return Request.of(path, body, method=method, headers=tuple(kept), with_key=with_key)
