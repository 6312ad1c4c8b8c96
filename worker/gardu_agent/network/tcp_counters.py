"""The bytes that each TCP connection has carried, from the kernel's sock_diag(7).

/proc has no such figure: a process's own counters leave out `send` and `recv`.
"""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _INET_DIAG_INFO = 4, 20, 2
_DUMP_REQUEST, _ERROR, _DONE = 0x301, 2, 3
_TIME_WAIT, _LISTEN = 6, 10
_STATES = 0xFFF & ~(1 << _TIME_WAIT | 1 << _LISTEN)

_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags.
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states.
_SOCKET = struct.Struct("=68xI")  # inet_diag_msg: inode.
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type.
_TCP_INFO = struct.Struct("=120xQQ")  # tcp_info: bytes acknowledged, bytes received.

NewSocket = Callable[[int, int, int], socket.socket]


class Traffic(NamedTuple):
    sent_bytes: int
    received_bytes: int

    def since(self, before: "Traffic") -> tuple[int, int]:
        return self.sent_bytes - before.sent_bytes, self.received_bytes - before.received_bytes


def by_inode(new_socket: NewSocket) -> dict[int, Traffic]:
    """Every connection in the network namespace to which those sockets belong."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _dump(new_socket, family):
            [inode], offset = _SOCKET.unpack_from(message), _SOCKET.size
            while offset < len(message):
                length, kind = _ATTRIBUTE.unpack_from(message, offset)
                if kind == _INET_DIAG_INFO:
                    counters = _TCP_INFO.unpack_from(message, offset + _ATTRIBUTE.size)
                    found[inode] = Traffic(*counters)
                offset += _aligned(length)
    return found


def _dump(new_socket: NewSocket, family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
    with new_socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        link.settimeout(5)
        link.send(header + request)
        while True:
            data, offset = link.recv(2**16), 0
            while offset < len(data):
                length, kind, _ = _HEADER.unpack_from(data, offset)
                body = data[offset + _HEADER.size : offset + length]
                if kind == _DONE:
                    return
                if kind == _ERROR:
                    number = -struct.unpack_from("=i", body)[0]
                    raise OSError(number, os.strerror(number))
                yield body
                offset += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
