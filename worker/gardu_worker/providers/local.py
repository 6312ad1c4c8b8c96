"""Starts agents as child processes of the worker."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import Setup
from gardu_server.fleet.provisioning import Machine, Order
from gardu_worker.providers.base import WontStart, agent_options, last_words


class LocalProvider:
    def __init__(self, setup: Setup, settings: Settings) -> None:
        self._spec = setup.spec
        self._folder = Path(setup.spec["folder"])

    def create(self, order: Order) -> None:
        [name], details = order.names, order.machine.details
        data_dir = self._folder / name
        spec: dict[str, Any] = self._spec | {"gpu_type": details["gpu_type"], "expose": []}
        options = [f"--name={name}", f"--data-dir={data_dir}"]
        options += agent_options(spec, order.gpus_per_node, spec["runtime"])
        wanted = {"id": order.machine.id, "options": options, "env": details["env"]}
        if running := self._running(name):
            if running[1] == wanted:
                return
            self.end(name)
        # No server setting goes to the agent: some are passwords.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GARDU_")}
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (data_dir / "agent.log").open("ab") as log_file:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gardu", "agent", *options],
                env=env | details["env"] | {"GARDU_JOIN_TOKEN": order.join_tokens[0]},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        self._record(name).write_text(json.dumps({"pid": child.pid, "setup": wanted}))
        threading.Thread(target=child.wait, daemon=True).start()

    def check(self, order: Order) -> bool:
        [name] = order.names
        if order.age_seconds > 1 and not self._running(name):  # Mid-exec, it has no arguments.
            said = (self._folder / name / "agent.log").read_text(errors="replace")
            raise WontStart(f"its agent ended: {last_words(said)}")
        return False

    def destroy(self, machine: Machine) -> None:
        for found in self.machines():
            if found.id == machine.id:
                self.end(found.details["name"])

    def machines(self) -> list[Machine]:
        names = (folder.name for folder in self._folder.glob("*"))
        return [Machine(r[1]["id"], {"name": name}) for name in names if (r := self._running(name))]

    def end(self, name: str) -> None:
        self.ask_to_leave(name)
        while self._running(name):
            time.sleep(0.02)

    def ask_to_leave(self, name: str) -> None:
        if running := self._running(name):
            with suppress(psutil.NoSuchProcess):
                running[0].terminate()
                running[0].resume()

    def _record(self, name: str) -> Path:
        return self._folder / name / "provider.json"

    def _running(self, name: str) -> tuple[psutil.Process, dict[str, Any]] | None:
        """The agent that this or an earlier worker started, unless its pid is now another's."""
        with suppress(OSError, ValueError, psutil.Error):
            record = json.loads(self._record(name).read_text())
            process = psutil.Process(record["pid"])
            if f"--data-dir={self._folder / name}" in process.cmdline():
                return process, record["setup"]
        return None
