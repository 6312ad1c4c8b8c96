"""A machine to work on: no command of its own, and a home that is the job's first volume."""

import hashlib
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from gardu.protocol.access import DEV_WORK_FOLDER
from gardu.protocol.splicing import Channel, SocketChannel
from gardu.units import format_seconds
from gardu_agent.context import AttemptContext
from gardu_agent.runtimes.base import Mount
from gardu_agent.supervisor.client import make_start_fifo
from gardu_agent.workloads.base import Program, Workload

_HOME_OF_SETUP = "setup-home"
_STOP_FIFO = "stop"  # In the workspace.
# The job does all this itself, since it could make any path in its home a link to the node's own.
# Its code and its `setup` add only what the home lacks. pip's layer is a virtual environment,
# which any call of pip makes again once it has no Python. Then it waits until it is idle.
_START = """stop=$1 home=$2 home_of_setup=$3 layer=$4 below=$5
[ -e "$GARDU_WORK_DIR" ] || cp -Rp . "$GARDU_WORK_DIR"
[ -z "$home_of_setup" ] || cp -RPn "$home_of_setup/." "$home" 2>/dev/null
mkdir -p "$layer/lib/python/site-packages"
if [ "$(cat "$layer/.below" 2>/dev/null)" != "$below" ]; then
  if [ -L "$layer/bin/python" ]; then
    rm -f "$layer/bin/python" "$layer/bin/python3" "$layer/bin/${layer##*/}"
    "$(command -v python || command -v python3)" -m pip --version >/dev/null
  fi
  echo "$below" >"$layer/.below"
fi
read -r reason <"$stop" && echo "$reason"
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

    def _home(self) -> Mount:
        context = self._context
        volume = context.mounts[f"volumes/{context.assignment.volumes[0].name}"]
        return context.mount_of(volume.source, "home")

    def lasting_folder(self) -> Path:
        return self._home().target / ".gardu"

    async def prepare(self) -> Program:
        context, workspace, home = self._context, self._context.workspace, self._home()
        # Only now, since `setup` has a home of its own, which is cached.
        context.mounts["home"] = home
        workspace.home_link.symlink_to(home.source)
        context.add_mount(workspace.home, _HOME_OF_SETUP, is_writable=False)
        context.variables["GARDU_WORK_DIR"] = str(home.target / DEV_WORK_FOLDER)
        make_start_fifo(workspace.root / _STOP_FIFO)
        context.add_mount(workspace.root / _STOP_FIFO, _STOP_FIFO, is_writable=False)
        below = repr((context.image or sys.executable, context.layers, context.software))
        arguments = [
            context.mounts[_STOP_FIFO].target,
            home.target,
            context.mounts[_HOME_OF_SETUP].target if context.assignment.setup else "",
            context.lasting_layer,
            hashlib.sha256(below.encode()).hexdigest(),
        ]
        return Program(["/bin/sh", "-c", _START, "gardu-dev", *map(str, arguments)])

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
