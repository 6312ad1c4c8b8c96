"""The nftables rules inside a job's network namespace, where the job has no right to change them.

They track no connections, which would slow a gang's traffic. None is needed: slirp4netns lets in
only the answers to what has gone out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import ip_network

from gardu.protocol.agent import OutboundPolicy
from gardu.spec.destination import MAIL_PORTS, NODE_LOCAL_RANGES, PRIVATE_RANGES, Network
from gardu_agent.network import addresses
from gardu_agent.network.gang import VXLAN_PORT, Member

# All of it, since Debian gives a machine's own name the address 127.0.1.1.
LOOPBACK = ip_network("127.0.0.0/8")

Allowed = tuple[Network, int | None]  # With no port, all of them.


@dataclass(frozen=True)
class Surroundings:
    uplink: str  # The interface that leads to slirp4netns.
    rank: int
    gang: Sequence[Member]
    node_addresses: Sequence[Network]
    node_networks: Sequence[Network]  # Those that the node is on, which are private in effect.
    allowed: Sequence[Allowed]

    @property
    def loopback_ports(self) -> list[int]:
        """Of the node, such as a proxy's. The job finds them on its own loopback."""
        return sorted({port for to, port in self.allowed if port and to[0] in LOOPBACK})


def rules(policy: OutboundPolicy, around: Surroundings) -> str:
    """A script for `nft -f`, which replaces the earlier rules in one step."""
    chains = {
        "refuse": ["meta l4proto tcp reject with tcp reset", "reject"],
        "outbound": list(_outbound(policy, around)) if policy.is_enabled else ["goto refuse"],
        "output": ["type filter hook output priority 0", f"oifname {around.uplink} goto outbound"],
    }
    if around.gang:
        macs = _set(member.mac for member in around.gang)
        stranger = f"iifname {addresses.INTERFACE} ether saddr != {macs} drop"
        chains["input"] = ["type filter hook input priority 0", stranger]
    if policy.is_enabled and around.loopback_ports:
        ports, own = _set(around.loopback_ports), addresses.address_v4(around.rank)
        chains["to_node"] = [
            "type nat hook output priority -100",
            f"ip daddr {LOOPBACK} tcp dport {ports} dnat ip to {addresses.GATEWAY_V4}",
        ]
        chains["from_job"] = [
            "type nat hook postrouting priority 100",
            f"oifname {around.uplink} ip saddr {LOOPBACK} snat ip to {own}",
        ]
    lines = ["table inet gardu", "delete table inet gardu", "table inet gardu {"]
    for name, chain in chains.items():
        lines += [f"chain {name} {{", *(f"{rule};" for rule in chain), "}"]
    return "\n".join([*lines, "}\n"])


def _outbound(policy: OutboundPolicy, around: Surroundings) -> Iterator[str]:
    """The first rule that matches decides. What none matches is the public internet."""
    yield "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
    yield f"udp dport {VXLAN_PORT} goto refuse"  # On any node, also one with a public address.
    for server in (addresses.NAME_SERVER_V4, addresses.NAME_SERVER_V6):
        yield _accept(ip_network(server), 53)
    for port in around.loopback_ports:
        yield _accept(ip_network(addresses.GATEWAY_V4), port)

    # Only an entry for exactly that address opens a node, a metadata service or a mail port.
    for network, only_port in around.allowed:
        if network.num_addresses == 1 and not network.is_loopback:
            yield _accept(network, only_port)
    machines = [ip_network(member.machine) for member in around.gang]
    slirp: list[Network] = [addresses.SLIRP_V4, addresses.SLIRP_V6]
    yield from _refuse([*NODE_LOCAL_RANGES, *slirp, *around.node_addresses, *machines])
    if not policy.allows_mail:
        yield f"tcp dport {_set(MAIL_PORTS)} goto refuse"

    for network, only_port in around.allowed:
        if network.num_addresses > 1:
            yield _accept(network, only_port)
    yield from _refuse([*PRIVATE_RANGES, *around.node_networks])


def _accept(network: Network, port: int | None) -> str:
    ports = f" meta l4proto {{ tcp, udp }} th dport {port}" if port else ""
    return f"{_family(network.version)} daddr {network}{ports} accept"


def _refuse(networks: Sequence[Network]) -> Iterator[str]:
    for version in (4, 6):
        ranges = {str(network) for network in networks if network.version == version}
        yield f"{_family(version)} daddr {_set(sorted(ranges))} goto refuse"


def _family(version: int) -> str:
    return "ip" if version == 4 else "ip6"


def _set(items: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, items))} }}"
