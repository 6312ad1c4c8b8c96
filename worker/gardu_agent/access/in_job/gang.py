"""What the agent tells a job about its nodes, and the secrets that come from the attempt's key."""

import hmac
import json
import socket
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "nodes.json"
SOCKET_NAME = ".gardu-ssh-gang"  # In TMPDIR. The agent passes connections to the server by it.
KNOCK_BYTES = 32
_ED25519_PKCS8_HEADER = bytes.fromhex("302e020100300506032b657004220420")


class Member(NamedTuple):
    host: str  # As the hostfile names it.
    address: str
    port: int


class Gang(NamedTuple):
    key: str
    rank: int  # Of this node.
    members: list[Member]
    variables: dict[str, str]  # That this node's command started with, bar its secrets.

    @classmethod
    def read(cls, folder: str) -> "Gang":
        key, rank, members, variables = json.loads(Path(folder, FILE_NAME).read_text())
        return cls(key, rank, [Member(*member) for member in members], variables)

    def rank_of(self, host: str) -> int | None:
        for rank, member in enumerate(self.members):
            if host in (member.host, f"node-{rank}", member.address):
                return rank
        return self.rank if host in ("localhost", socket.gethostname()) else None


def knock(key: str, rank: int) -> bytes:
    """What has that node's agent start its SSH server. It gives no way in."""
    return _derive(key, f"knock {rank}")


def host_key(key: str, rank: int) -> bytes:
    return _ED25519_PKCS8_HEADER + _derive(key, f"host {rank}")


def user_key(key: str) -> bytes:
    return _ED25519_PKCS8_HEADER + _derive(key, "user")


def _derive(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), purpose.encode(), "sha256")
