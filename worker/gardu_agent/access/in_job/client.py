"""Connects to the SSH server of another of the job's nodes. Each end proves that it is the job."""

import asyncio
import os
import socket
import time

import asyncssh

from gardu_agent.access.in_job.caller import ToolError, exit_status
from gardu_agent.access.in_job.gang import Gang, host_key, knock, user_key
from gardu_agent.access.in_job.server import CIPHERS

_WAIT_SECONDS = 120  # For a node whose command, or whose agent, is still starting.
_PAUSE_SECONDS = 0.1


async def connect(gang: Gang, rank: int) -> asyncssh.SSHClientConnection:
    member, deadline = gang.members[rank], time.monotonic() + _WAIT_SECONDS
    os.environ.setdefault("USER", "gardu")  # asyncssh needs a name, and the uid may have none.
    while True:
        try:
            return await _connect_once(gang, rank)
        except (OSError, asyncssh.ConnectionLost) as error:
            if time.monotonic() > deadline:
                raise ToolError(
                    f"{member.host} does not answer on port {member.port} ({error}). "
                    "Its command may have ended; with 'launch: head', it waits for node 0's."
                ) from None
        except asyncssh.Error as error:
            raise ToolError(
                f"what answers for {member.host} on port {member.port} is not this job: {error}"
            ) from None
        await asyncio.sleep(_PAUSE_SECONDS)


async def _connect_once(gang: Gang, rank: int) -> asyncssh.SSHClientConnection:
    _, address, port = gang.members[rank]
    connected = await asyncio.to_thread(socket.create_connection, (address, port), _WAIT_SECONDS)
    connected.sendall(knock(gang.key, rank))
    expected = asyncssh.import_private_key(host_key(gang.key, rank)).convert_to_public()
    return await asyncssh.connect(
        sock=connected,
        config=None,
        username="gardu",
        known_hosts=([expected], [], []),
        client_keys=[asyncssh.import_private_key(user_key(gang.key))],
        agent_path=None,
        gss_host=None,
        x509_trusted_certs=None,
        encryption_algs=CIPHERS,
        login_timeout=_WAIT_SECONDS,
    )


async def exit_code(process: asyncssh.SSHClientProcess[bytes], host: str) -> int:
    await process.wait_closed()
    if process.returncode is None:
        raise ToolError(f"the connection to {host} was lost")
    return exit_status(process.returncode)
