"""Starts agents as child processes of the worker."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


class LocalProvider:
    def __init__(self, url: str, folder: str, shared_dir: str) -> None:
        self._url = url
        self._folder = Path(folder)
        self._shared_dir = shared_dir

    def create(self, name: str, details: Mapping[str, Any], join_token: str) -> None:
        data_dir = self._folder / name
        options = {
            "url": self._url,
            "name": name,
            "data-dir": data_dir,
            "shared-dir": self._shared_dir,
            "runtime": "process",
        }
        # No server setting goes to the agent: some are passwords.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GARDU_")}
        if "uuids" in details:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(details["uuids"])
        else:
            options["slots"] = details["slots"]
        arguments = [f"--{option}={value}" for option, value in options.items()]
        setup = [*arguments, *details.get("uuids", ())]
        if running := self._running(name):
            if running[1] == setup:
                return
            self.destroy(name)
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (data_dir / "agent.log").open("ab") as log_file:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "gardu", "agent", *arguments],
                env=env | {"GARDU_JOIN_TOKEN": join_token},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        self._record(name).write_text(json.dumps({"pid": child.pid, "setup": setup}))
        threading.Thread(target=child.wait, daemon=True).start()

    def destroy(self, name: str) -> None:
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

    def _running(self, name: str) -> tuple[psutil.Process, list[str]] | None:
        """The agent that this or an earlier worker started, unless its pid is now another's."""
        with suppress(OSError, ValueError, psutil.Error):
            record = json.loads(self._record(name).read_text())
            process = psutil.Process(record["pid"])
            if f"--data-dir={self._folder / name}" in process.cmdline():
                return process, record["setup"]
        return None
