"""Starts agents as child processes of the worker."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from gardu.messages import Message
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_worker.providers.base import StartFailed, agent_options, output_tail


class _Agent(NamedTuple):
    process: psutil.Process
    setup: dict[str, Any]  # What it was started with.


class LocalProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec = config.spec
        self._folder = Path(config.spec["folder"])

    def create(self, request: ProviderRequest) -> None:
        [name], details = request.names, request.machine.details
        data_dir = self._folder / name
        spec: dict[str, Any] = self._spec | {"gpu_type": details["gpu_type"], "expose": []}
        options = [f"--name={name}", f"--data-dir={data_dir}", *details.get("options", ())]
        options += agent_options(spec, request.gpus_per_node, spec["runtime"])
        wanted = {"id": request.machine.id, "options": options, "env": details["env"]}
        if running := self._running(name):
            if running.setup == wanted:
                return
            self.end(name)
        # No server setting goes to the agent: some are passwords.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GARDU_")}
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (data_dir / "agent.log").open("ab") as log_file:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gardu", "agent", *options],
                env=env | details["env"] | {"GARDU_JOIN_TOKEN": request.join_tokens[0]},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        self._record(name).write_text(json.dumps({"pid": child.pid, "setup": wanted}))
        threading.Thread(target=child.wait, daemon=True).start()

    def check(self, request: ProviderRequest) -> bool:
        [name] = request.names
        if request.age_seconds > 1 and not self._running(name):  # Mid-exec, it has no arguments.
            output = (self._folder / name / "agent.log").read_text(errors="replace")
            raise StartFailed(Message("fleet.agent_ended", output=output_tail(output)))
        return False

    def destroy(self, machine: Machine) -> None:
        for found in self.machines():
            if found.id == machine.id:
                self.end(found.details["name"])

    def machines(self) -> list[Machine]:
        agents = {folder.name: self._running(folder.name) for folder in self._folder.glob("*")}
        return [Machine(a.setup["id"], {"name": name}) for name, a in agents.items() if a]

    def end(self, name: str) -> None:
        self.terminate(name)
        while self._running(name):
            time.sleep(0.02)

    def terminate(self, name: str) -> None:
        if running := self._running(name):
            with suppress(psutil.NoSuchProcess):
                running.process.terminate()
                running.process.resume()

    def _record(self, name: str) -> Path:
        return self._folder / name / "provider.json"

    def _running(self, name: str) -> _Agent | None:
        """The agent that this or an earlier worker started, unless its pid is now another's."""
        with suppress(OSError, ValueError, psutil.Error):
            record = json.loads(self._record(name).read_text())
            process = psutil.Process(record["pid"])
            if f"--data-dir={self._folder / name}" in process.cmdline():
                return _Agent(process, record["setup"])
        return None
