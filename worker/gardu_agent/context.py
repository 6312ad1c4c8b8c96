"""Runs a command for an attempt before its meter starts: isolated, time-limited, with no GPU."""

import asyncio
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gardu.protocol.agent import Assignment
from gardu_agent.attempts import launch
from gardu_agent.attempts.staging import Abandoned, StagingError
from gardu_agent.node import Node
from gardu_agent.runtimes.base import Cell, Mount
from gardu_agent.storage import file_tree
from gardu_agent.storage.log_reader import read_from
from gardu_agent.storage.workspace import Workspace
from gardu_agent.supervisor.client import Supervision, masks_of

_LOG_BYTES = 2**20


class Result(NamedTuple):
    exit_code: int | None  # None if it ran out of time.
    lines: list[str]  # The end of its output.

    @property
    def tail(self) -> str:
        return "".join(f"\n  {line}" for line in self.lines[-15:])


def box_name(node: Node, attempt_id: str) -> str:
    return f"{node.box_name(attempt_id)}-chore"


def operators_variables(pattern: str) -> dict[str, str]:
    """The agent's own settings for reaching an index or a hub."""
    return {n: v for n, v in os.environ.items() if re.match(rf"(?i){pattern}|\w+_proxy$", n)}


@dataclass(frozen=True)
class Chores:
    node: Node
    assignment: Assignment
    workspace: Workspace
    image: str | None
    give_up: threading.Event

    async def run(
        self,
        command: list[str],
        mounts: dict[str, Mount],
        env: Mapping[str, str],
        timeout_seconds: int,
    ) -> Result:
        node, job, workspace = self.node, self.assignment, self.workspace
        cell = Cell(
            name=box_name(node, job.attempt_id),
            command=command,
            cwd=workspace.work,
            env_file=workspace.env_file,
            mounts=[*mounts.values()],
            share=len(job.devices) / node.inventory.count,
            image=self.image,
        )
        env = launch.basics(mounts) | dict(env) | {"CUDA_VISIBLE_DEVICES": ""}
        packages = mounts.get("packages")
        installed = packages.target if packages and not packages.is_writable else None
        file_tree.remove(workspace.chore)
        workspace.chore.mkdir()
        supervision = Supervision(workspace.chore)
        try:
            await asyncio.to_thread(node.runtime.create, cell)
            # Nothing tells this supervisor that it is still wanted, so its cut-off is the limit.
            supervision.start(
                node.runtime.launch(cell, env, installed),
                cell.cwd,
                cut_off_seconds=timeout_seconds,
                grace_seconds=0,
                log_limit_bytes=_LOG_BYTES,
                masks=masks_of(job),
            )
            ending = asyncio.create_task(supervision.ended())
            while not (await asyncio.wait([ending], timeout=0.1))[0]:
                if self.give_up.is_set():
                    supervision.send("stop 0")
        finally:
            text = read_from(workspace.chore / "log", -4096, 4096).decode(errors="replace")
            failure = await asyncio.to_thread(node.runtime.clean, cell.name, text)
        status, lines = ending.result(), text.replace("\0", "").splitlines()
        if status.exit_code == 0 and not status.interrupted:
            return Result(0, lines)
        if self.give_up.is_set():
            raise Abandoned
        if failure:
            raise StagingError(failure.code, failure.message, platform_fault=failure.platform_fault)
        return Result(None if status.trouble == "cut_off" else status.exit_code or 1, lines)
