"""A data centre in network namespaces: machines on a bridge, and stand-ins for what is beyond it.

Nothing here touches the network of the machine that runs the tests, or has a route out of it.
"""

import os
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from gardu_agent.network.namespace import Namespace, is_the_agents
from gardu_agent.runtimes.base import SYSTEM_PATH
from tests.support.processes import eventually, program

PUBLIC = {"public": "93.184.215.14", "public_v6": "2606:2800:21f::14"}
BARRED = {
    "private": "10.9.9.9",
    "private_v6": "fd12::9",
    "shared_range": "100.64.0.9",
    "metadata": "169.254.169.254",
    "metadata_v6": "fd00:ec2::254",
    # The machines' own network has public addresses, as a university's does.
    "neighbour": "152.118.1.1",
    "neighbour_v6": "2403:da00:1::1",
}
PORT, OTHER_PORT, MAIL_PORT = 8000, 9000, 25


def in_background(work, *arguments):
    def quietly():
        with suppress(OSError):  # Its socket has been closed.
            work(*arguments)

    threading.Thread(target=quietly, daemon=True).start()


class Host:
    """A network namespace, which ends with the process that made it."""

    def __init__(self, exits):
        self._exits = exits
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = exits.enter_context(holder).pid
        eventually(lambda: not is_the_agents(self.pid))
        self.namespace = exits.enter_context(closing(Namespace(self.pid)))
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *lines):
        self.namespace.run("ip", "-batch", "-", given="\n".join(lines) + "\n")

    def output(self, line):
        argv = [*self.enter, "sh", "-ec", line]
        return subprocess.check_output(argv, text=True, env={"PATH": SYSTEM_PATH})

    def listen(self, port, serve, address="::"):
        listener = self.namespace.new_socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._exits.enter_context(listener).bind((address, port))
        self._exits.callback(listener.shutdown, socket.SHUT_RDWR)
        listener.listen()

        def accept():
            while True:
                in_background(serve, listener.accept()[0])

        in_background(accept)

    def reaches(self, address, port):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with self.namespace.new_socket(family) as probe:
            probe.settimeout(30)
            return probe.connect_ex((address, port)) == 0

    def answer_every_name_with(self, address):
        """Stands in for the name server of /etc/resolv.conf, on this host's own loopback."""
        found = re.search(r"(?m)^nameserver\s+([\d.]+)", Path("/etc/resolv.conf").read_text())
        name_server = found[1] if found else "127.0.0.1"
        self.ip(f"address replace {name_server}/32 dev lo")
        server = self.namespace.new_socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._exits.enter_context(server).bind((name_server, 53))

        def answer():
            while True:
                query, asker = server.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                is_for_ipv4 = question[-4:-2] == b"\0\1"
                record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
                header = query[:2] + b"\x81\x80\0\1\0" + bytes([is_for_ipv4]) + b"\0\0\0\0"
                server.sendto(header + question + record * is_for_ipv4, asker)

        in_background(answer)


def swallow(connection):
    with connection:
        while connection.recv(2**20):
            pass


def _forward_to(port):
    def copy(source, target):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)

    def forward(connection):
        with connection, socket.create_connection(("127.0.0.1", port)) as upstream:
            for end in connection, upstream:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_background(copy, upstream, connection)
            copy(connection, upstream)

    return forward


class Site(ExitStack):
    def __init__(self):
        if os.geteuid():
            pytest.skip("making network namespaces needs root")
        for name, package in ("ip", "iproute2"), ("nft", "nftables"), ("slirp4netns",) * 2:
            program(name, package, SYSTEM_PATH.split(":"))
        super().__init__()
        self.machines = {}
        self.router = Host(self)
        lines = ["link add switch type bridge", "link set switch up"]
        for name, address in (PUBLIC | BARRED).items():
            is_v6 = ":" in address
            where = f"/{64 if is_v6 else 24} dev switch" if "neighbour" in name else " dev lo"
            lines.append(f"address add {address}{where}{' nodad' * is_v6}")
        self.router.ip(*lines)
        for port in PORT, OTHER_PORT, MAIL_PORT:
            self.router.listen(port, swallow)

    def add_machine(self, name, api_port, mtu=1500):
        """It finds the platform's API on its own loopback."""
        self.machines[name] = machine = Host(self)
        number = len(self.machines) + 1
        machine.address, machine.address_v6 = f"152.118.1.{number}", f"2403:da00:1::{number}"
        self.router.ip(
            f"link add name to-{name} mtu {mtu} type veth peer lan mtu {mtu} netns {machine.pid}",
            f"link set to-{name} master switch up",
        )
        machine.ip(
            "link set lan up",
            f"address add {machine.address}/24 dev lan",
            f"address add {machine.address_v6}/64 dev lan nodad",
            f"route add default via {BARRED['neighbour']}",
            f"route add ::/0 via {BARRED['neighbour_v6']}",
        )
        machine.listen(api_port, _forward_to(api_port), "127.0.0.1")
        machine.answer_every_name_with(BARRED["private"])
        return machine
