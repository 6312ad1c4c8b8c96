"""Run as a script: enters a process's network, and hands out sockets that belong to it.

A socket stays in the network where it was made, so the agent can reach a job's own loopback.
It is a process of its own, since only one with no threads can enter a user namespace.
"""

import ctypes
import fcntl
import os
import socket
import sys

_NS_GET_USERNS = 0xB701


def main(pid: int) -> None:
    setns = ctypes.CDLL(None).setns
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    # An agent that is not root has the right only inside the namespace that owns the network.
    if setns(network, 0) and (setns(fcntl.ioctl(network, _NS_GET_USERNS), 0) or setns(network, 0)):
        return
    agent = socket.socket(fileno=0)
    while agent.recv(1):
        with socket.socket() as made:
            socket.send_fds(agent, [b"."], [made.fileno()])


if __name__ == "__main__":
    main(int(sys.argv[1]))
