"""Who listens on which port."""

from __future__ import annotations

import ctypes
import errno
import socket
import struct
from collections.abc import Sequence
from ctypes.wintypes import DWORD
from typing import Any, NamedTuple

from . import api

_ROWS = {socket.AF_INET: "<4x4s2s2x8xI", socket.AF_INET6: "<16s4x2s2x28xI"}
"""The address, the port and the owner in MIB_TCPROW_OWNER_PID and MIB_TCP6ROW_OWNER_PID."""
_TCP_TABLE_OWNER_PID_LISTENER = 3
_BUFFER_TOO_SMALL = 122


class Listener(NamedTuple):
    address: str
    pid: int


def listeners(port: int) -> list[Listener]:
    """Return every socket that listens on a TCP port, at any address."""
    found = []
    for family, row_layout in _ROWS.items():
        for address, port_bytes, pid in struct.iter_unpack(row_layout, _listener_rows(family)):
            if int.from_bytes(port_bytes, "big") == port:
                found.append(Listener(socket.inet_ntop(family, address), pid))
    return found


def _listener_rows(family: socket.AddressFamily) -> bytes:
    """Return the rows of Windows' table of listeners for an address family, or none if it cannot be read."""
    size = DWORD(1 << 14)
    error = _BUFFER_TOO_SMALL
    while error == _BUFFER_TOO_SMALL:  # the call then sets `size` to what it needs
        table = ctypes.create_string_buffer(size.value)
        error = api.GetExtendedTcpTable(table, ctypes.byref(size), False, family, _TCP_TABLE_OWNER_PID_LISTENER, 0)
    if error:
        return b""
    (count,) = struct.unpack_from("<I", table)
    return table.raw[4 : 4 + count * struct.calcsize(_ROWS[family])]


def overlaps(address: str, others: Sequence[str]) -> bool:
    """Tell whether a listener at `address` would compete for clients with one at any of the `others`."""
    is_ipv6 = ":" in address
    wildcard = "::" if is_ipv6 else "0.0.0.0"
    same_family = [other for other in others if (":" in other) == is_ipv6]
    return any(other == address or wildcard in (address, other) for other in same_family)


def bind_as_a_server(probe: socket.socket, target: Any) -> None:
    """Bind a socket, and raise OSError if anybody listens on that port at an address that overlaps.

    Windows lets one socket have 127.0.0.1 while another has 0.0.0.0, and the first then takes the second's clients.
    """
    address, port = target[:2]
    if port and overlaps(address, [listener.address for listener in listeners(port)]):
        raise OSError(errno.EADDRINUSE, "it is taken")
    probe.bind(target)


def unread_on(port: int) -> int:
    """Return 0: Windows does not tell how many bytes wait on a port, so a stall is never blamed on a worker here."""
    return 0


def running_programs(port: int | None = None) -> list[dict[str, Any]]:
    """Return no programs. Only a switch of production asks for them, and on Windows that is left to the user."""
    return []


def deadlocked_servers(port: int) -> list[int]:
    """Return no pids. Windows runs a signal's handler in a thread of its own, so it can wait for any lock."""
    return []
