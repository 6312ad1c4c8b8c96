"""Run as a process of its own: forks a supervisor for each folder that its agent names.

Starting Python would be most of a short job's cost. It ends when the agent closes its socket.
"""

import _socket
import os

from gardu_agent.supervisor import main as supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

_DESCRIPTOR_BYTES = 4


def main() -> None:
    agent = _socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps them.
    while True:
        folder, extras, *_ = agent.recvmsg(2**13, _socket.CMSG_LEN(_DESCRIPTOR_BYTES))
        if not extras:
            os._exit(0)
        commands = memoryview(extras[0][2]).cast("i")[0]
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(commands, agent.detach())
            os.close(commands)
            supervisor.main(os.fsdecode(folder))
        os.close(commands)
