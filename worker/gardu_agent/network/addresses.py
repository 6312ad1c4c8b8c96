"""The names and addresses inside a private network. Every job has the same ones."""

import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path

INTERFACE = "eth0"  # It has the job's only IPv4 address, so no program can pick a wrong one.
# From the range that RFC 2544 reserves, which neither the internet nor most sites use.
NODES = IPv4Network("198.19.0.0/16")
SLIRP_V4 = IPv4Network("198.18.0.0/24")
SLIRP_V6 = IPv6Network("fd00::/64")  # It has no option for another.
GATEWAY_V4, GATEWAY_V6 = SLIRP_V4[2], SLIRP_V6[2]  # They also stand for the node's loopback.
NAME_SERVER_V4, NAME_SERVER_V6 = SLIRP_V4[3], SLIRP_V6[3]

_NODE_NAME = re.compile(r"\snode-\d+(?!\S)")


def host_name(rank: int) -> str:
    return f"node-{rank}"


def address_v4(rank: int) -> IPv4Address:
    return NODES[rank + 1]


def address_v6(rank: int) -> IPv6Address:
    """On a node that has IPv6."""
    return SLIRP_V6[0x100 + rank]


def hosts_file(nodes: int) -> str:
    """With the machine's own entries, since a mirror may have no other."""
    own = "".join(f"{address_v4(rank)} {host_name(rank)}\n" for rank in range(nodes))
    inherited = _NODE_NAME.sub("", _text_of(Path("/etc/hosts")))
    return f"127.0.0.1 localhost\n::1 localhost\n{own}{inherited}"


def resolver_file() -> str:
    lines = [f"nameserver {NAME_SERVER_V4}", f"nameserver {NAME_SERVER_V6}"]
    for line in _text_of(Path("/etc/resolv.conf")).splitlines():
        if line.startswith(("domain", "search", "options")):
            lines.append(line)
    return "".join(f"{line}\n" for line in lines)


def _text_of(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
