"""The frames between a gateway and a replica's agent, which dials it."""

import struct
from enum import IntEnum
from typing import NamedTuple

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
CONNECTED_HEADER = "Gardu-Connected"  # The gateways that the agent has reached already.
PIECE_BYTES = 256 * 1024
_HEAD = struct.Struct("!BQH")


class Kind(IntEnum):
    # From the gateway.
    PEERS = 1  # The ids of all gateways, its own first.
    REQUEST = 2  # `detail` is its route's place in ROUTES.
    CANCEL = 3
    QUIET = 4  # No more requests follow.
    # From the agent.
    READY = 5
    PAUSED = 6
    LEAVING = 7  # Paused for good. The gateway answers QUIET.
    PIECE = 8  # Of an answer. `detail` is its HTTP status.
    LAST_PIECE = 9
    BROKEN = 10


class Frame(NamedTuple):
    kind: int
    number: int = 0  # Of the request.
    detail: int = 0
    data: bytes = b""

    def pack(self) -> bytes:
        return _HEAD.pack(self.kind, self.number, self.detail) + self.data


def unpack(message: bytes) -> Frame:
    kind, number, detail = _HEAD.unpack_from(message)
    return Frame(kind, number, detail, message[_HEAD.size :])
