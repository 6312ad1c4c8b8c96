"""Describes the Python stacks of a hung job, which is about to be stopped."""

import asyncio
import resource
import signal
from contextlib import suppress

import psutil

from gardu.protocol.inspection import describe_threads
from gardu_agent.access import stacks
from gardu_agent.supervisor.process_tree import reading_as

_TIMEOUT_SECONDS = 10
_MOST_LINES = 80


async def describe(processes: list[psutil.Process], user: tuple[int, int] | None = None) -> str:
    """`user` is the job's, where that is not the agent's."""
    found = list(stacks.ranks_among(processes, user).items())[: stacks.AT_ONCE]
    reads = (stacks.read(process, rank, user, _TIMEOUT_SECONDS) for process, rank in found)
    parts = []
    for (process, _), stack in zip(found, await asyncio.gather(*reads), strict=True):
        if stack.threads:
            parts.append(f"The Python stack of {stack.name}, innermost call first:")
            parts += describe_threads(stack.threads)[:_MOST_LINES]
        elif _make_it_print(process, user):
            parts.append(f"Sent SIGABRT to {stack.name}, which prints its Python stack as it ends.")
    return "\n".join(parts) or "No Python stack could be had."


def _make_it_print(process: psutil.Process, user: tuple[int, int] | None) -> bool:
    """Where the kernel lets only root look inside a process, Python's fault handler still works."""
    with suppress(psutil.Error, OSError):
        with reading_as(user):
            has_handler = process.environ().get("PYTHONFAULTHANDLER")
        if has_handler:
            with suppress(psutil.AccessDenied):  # A pod's agent may only signal it.
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
            process.resume()
            return True
    return False
