"""Joins a gang's network namespaces with VXLAN, so that the kernel carries all their traffic.

The device's UDP socket stays on the node, and nothing else of it does. Every peer is entered by
hand, so nothing is learnt or flooded, and a frame from outside would have to guess both a VNI and
a MAC address.
"""

import asyncio
import hmac
import socket
import time
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from gardu.protocol.agent import GangNetwork, Peer
from gardu_agent.network import addresses, namespace
from gardu_agent.network.addresses import INTERFACE
from gardu_agent.network.namespace import Namespace

VXLAN_PORT = 4789  # The one for which network cards offload the work.
PEER_SECONDS = 15

_DEVICE = "vxlan0"
_HEADER_BYTES = {4: 50, 6: 70}
_IP_MTU = {4: (socket.IPPROTO_IP, 14), 6: (socket.IPPROTO_IPV6, 24)}
_LARGEST_MTU = 65_000
_DISCARD_PORT = 9
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5


class Member(NamedTuple):
    rank: int
    machine: IPv4Address | IPv6Address
    vni: int  # Each member has its own, since two agents may share a machine.
    mac: str


def members_of(gang: GangNetwork) -> list[Member]:
    members = []
    for rank, peer in enumerate(gang.peers):
        secret = hmac.digest(gang.key.encode(), str(rank).encode(), "sha256")
        vni = int.from_bytes(secret[:3]) or 1
        mac = (b"\x02" + secret[3:8]).hex(":")
        machine = ip_address(socket.getaddrinfo(peer.address, None)[0][4][0])
        members.append(Member(rank, machine, vni, mac))
    return members


def join(inside: Namespace, members: list[Member], rank: int) -> None:
    """Make the job's interface. It is left down, and with no address."""
    own, peers = members[rank], [member for member in members if member.rank != rank]
    routes = [_route_to(peer.machine) for peer in peers]
    mtu = min(_LARGEST_MTU, *(mtu for _, mtu in routes))
    create = ["link", "add", _DEVICE, "netns", inside.path, "mtu", str(mtu), "type", "vxlan"]
    create += ["id", str(own.vni), "dstport", str(VXLAN_PORT), "nolearning"]
    if own.machine.version == 6:  # It takes its address family from this.
        create += ["local", routes[0][0]]
    namespace.run([namespace.find_program("ip"), *create], descriptors=inside.descriptors)

    # Between two agents on one machine, the kernel drops what has not passed through a bridge.
    links = [f"link add {INTERFACE} address {own.mac} type bridge mcast_snooping 0"]
    links += [f"link set {_DEVICE} master {INTERFACE} up", f"link set {INTERFACE} up"]
    tunnels = []
    for peer in peers:
        address = addresses.address_v4(peer.rank)
        links.append(f"neighbour add {address} lladdr {peer.mac} dev {INTERFACE} nud permanent")
        tunnels.append(f"fdb add {peer.mac} dev {_DEVICE} dst {peer.machine} vni {peer.vni}")
    inside.run("ip", "-batch", "-", given="\n".join(links) + "\n")
    inside.run("bridge", "-batch", "-", given="\n".join(tunnels) + "\n")


def _route_to(machine: IPv4Address | IPv6Address) -> tuple[str, int]:
    """The source address, and the MTU that is left for the job. No packet is sent."""
    family = socket.AF_INET if machine.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(machine), VXLAN_PORT))
        path_mtu = probe.getsockopt(*_IP_MTU[machine.version])
        return probe.getsockname()[0], path_mtu - _HEADER_BYTES[machine.version]


async def reaches(
    inside: Namespace, rank: int, peer: Callable[[], Peer], give_up: Callable[[], bool]
) -> bool:
    """Wait for that peer, however long it prepares. Once it has joined, it must answer soon."""
    pause_seconds, deadline = _FIRST_PAUSE_SECONDS, None
    while not give_up() and (deadline is None or time.monotonic() < deadline):
        # One that has started has reached this node, and its command may be over already.
        if peer().has_started or await _answers(inside, rank, pause_seconds):
            return True
        if deadline is None and peer().has_joined:
            deadline = time.monotonic() + PEER_SECONDS
        pause_seconds = min(pause_seconds * 1.2, _LONGEST_PAUSE_SECONDS)
    return False


async def _answers(inside: Namespace, rank: int, seconds: float) -> bool:
    """Nothing listens there yet, so the peer's kernel answers with a reset."""
    address = str(addresses.address_v4(rank)), _DISCARD_PORT
    with await asyncio.to_thread(inside.new_socket) as probe:
        probe.setblocking(False)
        try:
            await asyncio.wait_for(asyncio.get_running_loop().sock_connect(probe, address), seconds)
        except ConnectionRefusedError:
            pass
        except TimeoutError:
            return False
    return True
