"""Deletes what an erased organisation left on this node, and on its shared mount."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import structlog

from gardu.errors import GarduError
from gardu.protocol.agent import MOST_OWNER_IDS, OwnerIds
from gardu_agent.node import Node
from gardu_agent.storage import file_tree

log = structlog.get_logger()


class Eraser:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._done_erasures = 0
        self._task: asyncio.Task[None] | None = None

    def follow(self, erasures: int) -> None:
        """Look again after each erasure, and once after a start, for those that were missed."""
        if erasures != self._done_erasures and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._erase(erasures))

    async def _erase(self, erasures: int) -> None:
        try:
            await asyncio.to_thread(self._remove_erased)
        except GarduError as error:
            log.warning("could not ask whose files to erase", error=str(error))
        else:
            self._done_erasures = erasures

    def _remove_erased(self) -> None:
        node = self._node
        by_org = [node.cache.root / "files", node.packages_dir]
        by_job = [folder / "checkpoints" for folder in (node.shared_dir, node.data_dir) if folder]
        for parent in (*by_org, *by_job):
            names = _names_in(parent)
            for start in range(0, len(names), MOST_OWNER_IDS):
                body = {"ids": names[start : start + MOST_OWNER_IDS]}
                for name in node.server.call(OwnerIds, "POST", "/v1/agent/erased", json=body).ids:
                    file_tree.remove(parent / name)


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return [name for name in os.listdir(folder) if name.startswith(("org_", "job_"))]
    return []
