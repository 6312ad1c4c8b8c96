"""Run as a process of its own: forks a supervisor for each folder that its agent names.

Starting Python would be most of a short job's cost. It ends when the agent closes its socket.
"""

import os
import signal
import socket

from gardu_agent.supervisor.main import Supervisor


def main() -> None:
    agent = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps them.
    while True:
        folder, descriptors, *_ = socket.recv_fds(agent, 2**13, 1)
        if not descriptors:
            os._exit(0)
        [commands] = descriptors
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(commands, agent.detach())
            os.close(commands)
            Supervisor(os.fsdecode(folder)).run()
            os._exit(0)
        os.close(commands)
