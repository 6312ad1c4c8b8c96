"""A machine to work on: no command of its own, and a home that is the job's first volume."""

import os
import socket
from contextlib import suppress

from gardu.protocol.access import DEV_WORK_FOLDER
from gardu.protocol.splicing import Channel, SocketChannel
from gardu.units import format_seconds
from gardu_agent.context import AttemptContext
from gardu_agent.supervisor.client import make_start_fifo
from gardu_agent.workloads.base import Program, Workload

_STOP_FIFO = "stop"  # In the workspace.
# The job's code, if it has any, fills a new home's folder. Then it waits until it is idle.
_WAIT = """[ -e "$GARDU_WORK_DIR" ] || cp -Rp . "$GARDU_WORK_DIR"
read -r reason <"$1" && echo "$reason"
"""


class DevMachine(Workload):
    may_idle = True
    survives_limits = True
    downloads = False  # They stay in its home.

    def __init__(self, context: AttemptContext) -> None:
        super().__init__(context)
        self.connections = self.traffic_bytes = 0  # Of its sessions and ports, so far.

    @classmethod
    def of(cls, context: AttemptContext) -> Workload | None:
        return cls(context) if context.assignment.dev_idle_seconds else None

    async def prepare(self) -> Program:
        context, workspace = self._context, self._context.workspace
        # The whole volume, since the job could make any folder in it a link to the node's own.
        volume = context.mounts[f"volumes/{context.assignment.volumes[0].name}"].source
        workspace.home_link.symlink_to(volume)
        context.add_mount(volume, "home")
        context.variables["GARDU_WORK_DIR"] = str(context.mounts["home"].target / DEV_WORK_FOLDER)
        make_start_fifo(workspace.root / _STOP_FIFO)
        context.add_mount(workspace.root / _STOP_FIFO, _STOP_FIFO, is_writable=False)
        return Program(
            ["/bin/sh", "-c", _WAIT, "gardu-dev", str(context.mounts[_STOP_FIFO].target)]
        )

    def channel_to(self, connected: socket.socket) -> Channel:
        self.connections += 1
        return _CountingChannel(connected, self)

    def stop_as_idle(self, seconds: int) -> None:
        """Its command then ends by itself, so the job succeeds. Safe to repeat."""
        reason = f"[gardu] The machine has been idle for {format_seconds(seconds)}, so it stops.\n"
        with suppress(OSError):  # Nothing reads it any more.
            fifo = os.open(self._context.workspace.root / _STOP_FIFO, os.O_WRONLY | os.O_NONBLOCK)
            with open(fifo, "w") as file:
                file.write(reason)


class _CountingChannel(SocketChannel):
    def __init__(self, connected: socket.socket, machine: DevMachine) -> None:
        super().__init__(connected)
        self._machine = machine

    async def read(self) -> bytes:
        data = await super().read()
        self._machine.traffic_bytes += len(data)
        return data

    async def write(self, data: bytes) -> None:
        self._machine.traffic_bytes += len(data)
        await super().write(data)
