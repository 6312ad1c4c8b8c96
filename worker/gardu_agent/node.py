"""What an agent knows about its machine."""

import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from gardu.transport import Transport
from gardu_agent.gpus import Inventory
from gardu_agent.runtimes import Runtime


@dataclass
class Node:
    name: str
    data_dir: Path
    shared_dir: Path
    inventory: Inventory
    runtime: Runtime
    server: Transport
    address: str | None = None  # Where the other nodes reach this one.


def interface_of(address: str | None) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.family == socket.AF_INET and found.address == address for found in addresses):
            return name
    return None
