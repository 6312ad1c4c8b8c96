"""Reads a job's Python stacks from outside. It never pauses or signals a process."""

import asyncio
import json
import resource
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gardu.protocol.inspection import Frame, PythonProcess, Stacks, Thread
from gardu_agent.access.ssh import SERVER_MODULE
from gardu_agent.runtimes.base import SYSTEM_PATH, as_user
from gardu_agent.supervisor.process_tree import inner_pid, reading_as

_PY_SPY = Path(sysconfig.get_path("scripts"), "py-spy")
_TIMEOUT_SECONDS = 30
_TRIES = 3  # A process that runs on can change what is being read.
AT_ONCE = 16
_MOST_PROCESSES = 128
_MOST_THREADS = 64
_MOST_FRAMES = 200
# The job decides how large its stacks are, and py-spy runs outside the job's limits.
_MOST_OUTPUT_BYTES, _MOST_MEMORY_BYTES = 2 * 2**20, 256 * 2**20
_NOT_ALLOWED = "the node's kernel does not let py-spy read it"
_User = tuple[int, int] | None  # The job's, where that is not the agent's.


class _Unreadable(Exception):
    pass


async def of_job(processes: list[psutil.Process], user: _User) -> Stacks:
    found = list((await asyncio.to_thread(ranks_among, processes, user)).items())
    turns = asyncio.Semaphore(AT_ONCE)

    async def in_turn(process: psutil.Process, rank: int | None) -> PythonProcess:
        async with turns:
            return await read(process, rank, user, _TIMEOUT_SECONDS)

    stacks = await asyncio.gather(*(in_turn(*one) for one in found[:_MOST_PROCESSES]))
    return Stacks(processes=stacks, left_out=len(found) - len(stacks))


def ranks_among(processes: list[psutil.Process], user: _User) -> dict[psutil.Process, int | None]:
    """The Python processes worth reading: the ranks, or else all of them. Parents come first."""
    environs: dict[psutil.Process, dict[str, str]] = {}
    ranks: dict[psutil.Process, int | None] = {}
    with reading_as(user):
        for process in processes:
            with suppress(psutil.Error):
                if _is_python(process) and SERVER_MODULE not in process.cmdline():
                    environs[process] = _environ_of(process)
        # A launcher may have a RANK too, but only its workers have a LOCAL_RANK.
        has_workers = any("LOCAL_RANK" in environ for environ in environs.values())
        everyone = {
            process: None if has_workers and "LOCAL_RANK" not in environ else _rank_in(environ)
            for process, environ in environs.items()
        }
        for process, rank in everyone.items():
            with suppress(psutil.Error):
                # A child with its parent's rank is a helper, such as a data loader.
                if rank is not None and rank not in map(everyone.get, process.parents()):
                    ranks[process] = rank
    return ranks or everyone


def _is_python(process: psutil.Process) -> bool:
    try:
        return Path(process.exe()).name.startswith("python")
    except psutil.AccessDenied:
        return process.name().startswith("python")


def _environ_of(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.AccessDenied:
        return {}


def _rank_in(environ: dict[str, str]) -> int | None:
    rank = environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and len(rank) < 10 else None


async def read(
    process: psutil.Process, rank: int | None, user: _User, timeout_seconds: float
) -> PythonProcess:
    """It works even on a process that is stopped or holds the GIL."""
    pid = inner_pid(process.pid)
    try:
        async with asyncio.timeout(timeout_seconds):
            return PythonProcess(pid=pid, rank=rank, threads=await _threads(process.pid, user))
    except TimeoutError:
        problem = f"py-spy did not finish within {timeout_seconds:g} s"
    except _Unreadable as error:
        problem = str(error) if process.is_running() else "it has ended"
    return PythonProcess(pid=pid, rank=rank, problem=problem)


async def _threads(pid: int, user: _User) -> list[Thread]:
    argv = [str(_PY_SPY), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    # A pod's root may not look inside another user's process, but that user may.
    ways = [argv, [*as_user(user, []), *argv]] if user else [argv]
    problems = []
    for way in ways * _TRIES:
        try:
            return await _dump(way)
        except _Unreadable as problem:
            problems.append(problem)
    raise next((one for one in problems if str(one) != _NOT_ALLOWED), problems[0])


async def _dump(argv: list[str]) -> list[Thread]:
    try:
        spy = await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={"PATH": SYSTEM_PATH},  # Not the agent's, which the job's user could read.
        )
    except OSError as error:
        raise _Unreadable(f"py-spy cannot be started: {error.strerror}") from None
    try:
        with suppress(OSError):  # It has ended, or in a pod is the job's user by now.
            resource.prlimit(spy.pid, resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES,) * 2)
        printed, complaint = await _output(spy.stdout), await _output(spy.stderr)
    except (asyncio.CancelledError, _Unreadable):
        with suppress(ProcessLookupError):
            spy.kill()
        await spy.communicate()
        raise
    await spy.wait()
    if b"permission denied" in complaint.lower():
        raise _Unreadable(_NOT_ALLOWED)
    try:
        # It lists the newest thread first.
        threads = [_thread(one) for one in json.loads(printed)[::-1][:_MOST_THREADS]]
    except (ValueError, KeyError, TypeError):
        first_line = complaint.decode(errors="replace").strip().partition("\n")[0]
        raise _Unreadable(f"py-spy failed: {first_line or 'it gave no reason'}") from None
    if not any(thread.frames for thread in threads):
        raise _Unreadable("it is running no Python code")
    return threads


async def _output(pipe: asyncio.StreamReader | None) -> bytes:
    output = bytearray()
    while pipe and (data := await pipe.read(_MOST_OUTPUT_BYTES)):
        output += data
        if len(output) > _MOST_OUTPUT_BYTES:
            raise _Unreadable("its stacks are too large to read")
    return bytes(output)


def _thread(dumped: dict[str, Any]) -> Thread:
    # The short name, since the job's folder may be at another path on each node.
    frames = [
        Frame(function=one["name"], file=one["short_filename"] or one["filename"], line=one["line"])
        for one in dumped["frames"][:_MOST_FRAMES]
    ]
    return Thread(name=dumped["thread_name"], frames=frames)
