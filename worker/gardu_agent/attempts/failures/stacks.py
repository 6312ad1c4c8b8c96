"""Reads the Python stacks of a hung job."""

import asyncio
import resource
import signal
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil

from gardu_agent.supervisor.process_tree import reading_as

_PY_SPY = Path(sysconfig.get_path("scripts"), "py-spy")
_TIMEOUT_SECONDS = 10
_MOST_PROCESSES = 16
_MOST_LINES = 80


def ranks_among(processes: list[psutil.Process]) -> dict[psutil.Process, str]:
    """The Python processes worth reading, with their names: the ranks, or else all of them."""
    ranks, others = {}, {}
    for process in processes:
        with suppress(psutil.Error):
            if not Path(process.exe()).name.startswith("python"):
                continue
            rank, parent = process.environ().get("RANK"), process.parent()
            if rank is None:
                others[process] = f"process {process.pid}"
            elif parent not in ranks:  # Or it is a rank's data loader.
                ranks[process] = f"rank {rank[:10]}"
    return dict(list((ranks or others).items())[:_MOST_PROCESSES])


async def describe(processes: list[psutil.Process], user: tuple[int, int] | None = None) -> str:
    """`user` is the job's, where that is not the agent's."""
    with reading_as(user):
        found = ranks_among(processes)
    stacks = await asyncio.gather(*map(_read, found))
    parts = []
    for (process, name), stack in zip(found.items(), stacks, strict=True):
        if stack:
            parts.append(f"The Python stack of {name}, innermost call first:\n{stack}")
        elif _make_it_print(process, user):
            parts.append(f"Sent SIGABRT to {name}, which prints its Python stack as it ends.")
    return "\n".join(parts) or "No Python stack could be had."


async def _read(process: psutil.Process) -> str:
    """Read from outside, which works even on a process that is stopped or holds the GIL."""
    try:
        spy = await asyncio.create_subprocess_exec(
            *(_PY_SPY, "dump", "--nonblocking", "--pid", str(process.pid)),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
    except OSError:
        return ""
    try:
        printed, _ = await asyncio.wait_for(spy.communicate(), _TIMEOUT_SECONDS)
    except TimeoutError:
        spy.kill()
        return ""
    _, thread, rest = printed.decode(errors="replace").partition("Thread ")
    return "\n".join(f"  {line}" for line in (thread + rest).splitlines()[:_MOST_LINES])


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
