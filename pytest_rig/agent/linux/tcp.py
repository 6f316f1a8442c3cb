"""The kernel's counters of TCP connections, as `ss -ti` shows them. Any user may ask: see sock_diag(7)."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Container, Iterator
from typing import Any

from ..wire import Json

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST_AND_DUMP = 0x301
_INET_DIAG_INFO = 2
_TCP_ESTABLISHED = 1
_NLMSGHDR_SIZE = 16
_INET_DIAG_MSG_SIZE = 72
_FIELDS = {
    "segment_out": (16, "I"),
    "segment": (84, "I"),
    "bytes_in": (128, "Q"),
    "unsent": (144, "I"),
    "least_microseconds": (148, "I"),
    "segments_in": (152, "I"),
    "segments_out": (156, "I"),
    "bytes_a_second": (160, "Q"),
    "bytes_out": (200, "Q"),
    "bytes_out_again": (208, "Q"),
}
"""Each counter's offset and format in tcp_info, where they are called
snd_mss, advmss, bytes_received, notsent_bytes, min_rtt, data_segs_in, data_segs_out,
delivery_rate, bytes_sent and bytes_retrans. The last two came with Linux 4.19."""


def bind_as_a_server(probe: socket.socket, target: Any) -> None:
    """Bind a socket as llama.cpp does, so that it fails only where a server would."""
    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    probe.bind(target)


def _records(data: bytes, header: str) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each netlink message, or attribute, in `data`.

    Both begin with their length and their type, in the `struct` format `header`, and are padded to four bytes.
    """
    while data:
        length, kind = struct.unpack_from(header, data)
        yield kind, data[struct.calcsize(header) : length]
        padding = -length % 4
        data = data[max(4, length + padding) :]


def _dump(family: int) -> Iterator[bytes]:
    """Yield an inet_diag_msg, with its attributes, for each established TCP connection of an address family."""
    wanted_attributes = 1 << (_INET_DIAG_INFO - 1)
    wanted_states = 1 << _TCP_ESTABLISHED
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, wanted_attributes, wanted_states)
    header = struct.pack("=IHH8x", _NLMSGHDR_SIZE + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST_AND_DUMP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), "=IH10x"):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield message


def _describe(message: bytes, family: int) -> Json:
    """Return the peer's `address` and `port` from an inet_diag_msg, and the counters that follow it."""
    address_size = 4 if family == socket.AF_INET else 16
    (port,) = struct.unpack_from("!H", message, 6)
    connection = {"address": socket.inet_ntop(family, message[24 : 24 + address_size]), "port": port}
    attributes = dict(_records(message[_INET_DIAG_MSG_SIZE:], "=HH"))
    for name, (offset, layout) in _FIELDS.items():
        (connection[name],) = struct.unpack_from(f"={layout}", attributes[_INET_DIAG_INFO], offset)
    return connection


def connections(inodes: Container[str]) -> list[Json]:
    """Describe the connections whose sockets have these inodes. On a kernel without the counters there are none."""
    found = []
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, KeyError, struct.error):
            for message in _dump(family):
                (inode,) = struct.unpack_from("=I", message, 68)
                if str(inode) in inodes:
                    found.append(_describe(message, family))
    return found
