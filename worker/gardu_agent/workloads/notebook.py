"""JupyterLab, which listens on a socket in the job's TMPDIR."""

import hmac

from gardu.protocol.access import SERVICE
from gardu.protocol.agent import SOCKET_NAME
from gardu.protocol.splicing import SocketChannel, carry
from gardu.protocol.streams import Refused, Stream
from gardu_agent.context import AttemptContext
from gardu_agent.workloads.base import Program, Workload


class Notebook(Workload):
    may_idle = True
    survives_limits = True  # Jupyter starts a kernel again, and the other kernels keep their work.

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        return cls(context) if context.assignment.is_notebook else None

    async def prepare(self) -> Program:
        return Program(self._context.assignment.command, secrets={"JUPYTER_TOKEN": self._token()})

    async def serve_stream(self, stream: Stream) -> None:
        if stream.target != SERVICE:
            raise Refused("a notebook has no such way in")
        connected = await self._context.ports.connect_socket(SOCKET_NAME)
        await carry(stream, SocketChannel(connected), self._token())

    def _token(self) -> str:
        """Derived, so that an agent which takes the attempt over knows it too."""
        key, attempt_id = self._context.node.server.api_key, self._context.assignment.attempt_id
        return hmac.digest(key.encode(), attempt_id.encode(), "sha256").hex()
