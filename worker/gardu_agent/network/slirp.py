"""slirp4netns, which turns a job's outbound packets into ordinary connections from the node.

So the node needs no forwarding, routes or firewall rules, and nothing can connect back in.
"""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

from gardu_agent.network import addresses
from gardu_agent.network.namespace import Namespace, NetworkError, find_program

MTU = 65_520  # Its largest. Few and large packets make it several times faster.
MOST_CONNECTIONS = 4096  # Each takes one of the node's ports.


def start(
    inside: Namespace, tap: str, start_fifo: Path, *, has_ipv6: bool, reaches_loopback: bool
) -> subprocess.Popen[bytes]:
    """It outlives the agent, and exits when the supervisor closes the command's FIFO."""
    argv = [*inside.as_owner, find_program("slirp4netns")]
    argv += [f"--mtu={MTU}", f"--cidr={addresses.SLIRP_V4}"]
    argv += ["--enable-sandbox", "--enable-seccomp", "--netns-type=path"]
    argv += ["--enable-ipv6"] if has_ipv6 else []
    argv += [] if reaches_loopback else ["--disable-host-loopback"]
    lifeline = os.open(start_fifo, os.O_RDONLY | os.O_NONBLOCK)
    ready, ready_sink = os.pipe()
    argv += [f"--exit-fd={lifeline}", f"--ready-fd={ready_sink}", inside.path, tap]
    with open(ready, "rb", buffering=0) as signal, tempfile.TemporaryFile() as complaints:
        try:
            process = subprocess.Popen(
                argv,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=complaints,
                pass_fds=(*inside.descriptors, lifeline, ready_sink),
                start_new_session=True,
            )
        finally:
            os.close(lifeline)
            os.close(ready_sink)
        if not signal.read(1):
            process.wait()
            complaints.seek(0)
            raise NetworkError(f"slirp4netns: {complaints.read()[-250:].decode(errors='replace')}")
    most_files = min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (most_files, most_files))
    return process
