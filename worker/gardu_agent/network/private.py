"""One command's private network on this node. See docs/operators/isolation.md.

All of it lives in the command's network namespace, so the kernel removes it with the last process.
"""

import os
import socket
import subprocess
import threading
from ipaddress import ip_network
from pathlib import Path

from gardu.protocol.agent import GangNetwork, OutboundPolicy
from gardu.spec.destination import Destination
from gardu_agent.network import addresses, firewall, gang, site, slirp
from gardu_agent.network.addresses import INTERFACE
from gardu_agent.network.namespace import Namespace

_SHAPING = ("burst", "256kb", "latency", "200ms")


class PrivateNetwork:
    """The methods block, so the agent calls them in a thread."""

    def __init__(
        self, pid: int, rank: int, gang_network: GangNetwork | None, start_fifo: Path
    ) -> None:
        """`pid` is the command's process 1. If it is running already, its network is adopted."""
        self._pid, self._rank, self._start_fifo = pid, rank, start_fifo
        self._members = gang.members_of(gang_network) if gang_network else []
        self._uplink = "tap0" if gang_network else INTERFACE
        self.namespace = Namespace(pid)
        self._rules: str | None = None
        self._max_mbit_per_s: int | None = -1  # Unknown, if it is adopted.
        self._has_ipv6 = site.has_ipv6()
        self._reaches_loopback = True  # If it is adopted, the rules alone decide.
        self._slirp: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def connect(self, policy: OutboundPolicy) -> int | None:
        """Returns as `keep_connected` does. The rules are in place before slirp4netns starts."""
        around = self._surroundings(policy)
        self._reaches_loopback = bool(around.loopback_ports)
        settings = {"ipv4/ip_unprivileged_port_start": 0}
        if socket.has_dualstack_ipv6():
            # No link-local address: it leads to no peer, and libfabric would choose it.
            settings |= {"ipv6/conf/default/addr_gen_mode": 1, "ipv6/conf/default/accept_ra": 0}
        if self._has_ipv6:  # Docker turns it off.
            settings["ipv6/conf/all/disable_ipv6"] = 0
        if self._reaches_loopback:
            settings["ipv4/conf/all/route_localnet"] = 1
        script = "".join(
            f"echo {value} >/proc/sys/net/{name}\n" for name, value in settings.items()
        )
        self.namespace.run("sh", "-ec", script)
        if self._members:
            gang.join(self.namespace, self._members, self._rank)
        self.namespace.run("ip", "-batch", "-", given=self._addresses_and_routes())
        self._max_mbit_per_s = None
        self._enforce(policy, around)
        return self.keep_connected()

    def keep_connected(self) -> int | None:
        """Start slirp4netns, unless it runs or the command has ended. Return its pid if so."""
        with self._lock:
            if self._is_closed or not os.path.exists(f"/proc/{self._pid}"):
                return None
            started = slirp.start_unless_running(
                self.namespace,
                self._uplink,
                self._start_fifo,
                has_ipv6=self._has_ipv6,
                reaches_loopback=self._reaches_loopback,
            )
            if started is None:
                return None
            self._stop_slirp()
            self._slirp = started
            return started.pid

    def follow(self, policy: OutboundPolicy) -> None:
        """Apply a change in the policy, or in the addresses of the hosts that it names."""
        # With no name to look up, no slow name server can hold up turning it off.
        around = self._surroundings(policy, opens_any=policy.is_enabled)
        with self._lock:
            if not self._is_closed:
                self._enforce(policy, around)

    @property
    def outbound_bytes(self) -> int:
        """This one does not block."""
        return self.namespace.sent_bytes(self._uplink)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_slirp()
            self.namespace.close()

    def _stop_slirp(self) -> None:
        if self._slirp:
            self._slirp.kill()
            self._slirp.wait()

    def _addresses_and_routes(self) -> str:
        uplink, own = self._uplink, addresses.address_v4(self._rank)
        lines = [
            "link set lo up",
            f"tuntap add {uplink} mode tap",
            f"link set {uplink} mtu {slirp.MTU} up",
            f"address add {own}/{addresses.NODES.prefixlen} dev {INTERFACE}",
            # Ray and its like take the source of the default route for their own address.
            f"route add default via {addresses.GATEWAY_V4} dev {uplink} onlink src {own}",
        ]
        if self._has_ipv6:
            lines.append(f"address add {addresses.address_v6(self._rank)}/64 dev {uplink} nodad")
            lines.append(f"route add ::/0 via {addresses.GATEWAY_V6} dev {uplink}")
            # Open MPI tries every address that a peer has, and hangs on one that does not answer.
            for peer in self._members:
                if peer.rank != self._rank:
                    where = f"{addresses.address_v6(peer.rank)} dev {INTERFACE}"
                    lines += [f"route add {where}", f"neighbour add {where} lladdr {peer.mac}"]
        return "\n".join(lines) + "\n"

    def _surroundings(
        self, policy: OutboundPolicy, *, opens_any: bool = True
    ) -> firewall.Surroundings:
        interfaces = site.interfaces()
        places = [*site.configured_destinations(), *map(Destination.parse, policy.allowed)]
        allowed = site.resolve(places) if opens_any else []
        if not self._reaches_loopback:  # A later entry would only take a port from the job.
            allowed = [(network, port) for network, port in allowed if not network.is_loopback]
        return firewall.Surroundings(
            uplink=self._uplink,
            rank=self._rank,
            gang=self._members,
            node_addresses=[ip_network(interface.ip) for interface in interfaces],
            node_networks=[interface.network for interface in interfaces],
            allowed=allowed,
        )

    def _enforce(self, policy: OutboundPolicy, around: firewall.Surroundings) -> None:
        rules = firewall.rules(policy, around)
        if rules != self._rules:
            self.namespace.run("nft", "-f", "-", given=rules)
            self._rules = rules
        rate = policy.max_mbit_per_s
        if rate != self._max_mbit_per_s:
            queue = ("tbf", "rate", f"{rate}mbit", *_SHAPING) if rate else ("pfifo",)
            self.namespace.run("tc", "qdisc", "replace", "dev", self._uplink, "root", *queue)
            self._max_mbit_per_s = rate
