"""Run as a script inside a network namespace: hands the agent sockets that belong to it.

A socket stays in the network where it was made, so the agent can reach a job's own loopback.
It is a process of its own, since only one with no threads can enter a user namespace.
"""

import socket


def main() -> None:
    agent = socket.socket(fileno=0)
    while request := agent.recv(3):
        with socket.socket(*request) as made:  # One byte each: family, type and protocol.
            socket.send_fds(agent, [b"."], [made.fileno()])


if __name__ == "__main__":
    main()
