"""Says in words why a command ended badly, and whose fault that is."""

import errno
import re
import signal
from collections.abc import Sequence

from gardu.protocol.agent import Failure
from gardu_agent.attempts.failures.crash_log import Crash, read_crash
from gardu_agent.supervisor.client import Status


def _node_fault(message: str, *, allows_grace: bool = False) -> Failure:
    return Failure(
        code="node_lost", message=message, platform_fault=True, allows_grace=allows_grace
    )


SHUTDOWN = _node_fault("the agent is shutting down.", allows_grace=True)
CUT_OFF = _node_fault("the job was stopped because the node could not reach the server.")
VANISHED = _node_fault("the job's processes vanished; the node may have restarted.")
SUPERVISOR_KILLED = Failure(
    code="job_failed", message="the job's supervisor was killed.", exit_code=137
)
DISK_FULL = Failure(code="disk_full", message="the disk is full. Write less, or delete as you go.")
DISK_FULL_OF_OTHERS = Failure(
    code="disk_full", message="something else filled the disk.", platform_fault=True
)

KILLED_EXIT_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)

_TROUBLES = {"disk_full": DISK_FULL, "cut_off": CUT_OFF}
_CUDA_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(
    r"MemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc"
)
_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_DISK_ADVICE = "The disk is full. Write less, or delete as you go."
_CUDA_ADVICE = (
    "It ran out of GPU memory (CUDA out of memory). Use a smaller micro-batch with gradient "
    "accumulation, activation checkpointing or BF16, or shard the model over more GPUs."
)
_HOST_ADVICE = (
    "It ran out of host memory. Use fewer data loader workers, stream the data instead of "
    "loading it whole, or spread the job over more nodes."
)


def unprepared(error: Exception) -> Failure:
    """The command never started, so nothing was billed, and another node may do better."""
    number, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, None)
    return Failure(
        code=DISK_FULL.code if number in (errno.ENOSPC, errno.EDQUOT) else "node_error",
        message=f"the job could not be prepared: {cause or type(error).__name__}.",
        platform_fault=True,
    )


def diagnose(
    status: Status,
    log_tail: str,
    *,
    was_watched: bool = True,
    is_isolated: bool = False,
    failed_lines: Sequence[tuple[int, str]] = (),
) -> Failure | None:
    """`was_watched`: this agent saw the supervisor alive, so no reboot can have ended it."""
    may_be_the_jobs_doing = was_watched and not is_isolated
    if status.ended_ns is None:
        return SUPERVISOR_KILLED if may_be_the_jobs_doing and status.started_ns else VANISHED
    if status.trouble == "signalled":
        # An agent that is leaving says so itself, so only the job can have sent this one.
        return SUPERVISOR_KILLED if may_be_the_jobs_doing else VANISHED
    if status.trouble:
        return _TROUBLES[status.trouble]
    if not status.exit_code:
        return None
    crash = read_crash(log_tail)
    if status.interrupted and crash.rank is None:
        return None  # It ended because it was told to, unless a rank had failed already.
    exit_code = crash.exit_code or status.exit_code
    failure = _explain(crash, exit_code, status.saw_oom_kill, failed_lines)
    was_killed = failure.code == "job_failed" and failure.exit_code in KILLED_EXIT_CODES
    # Whatever killed the job took the agent too.
    return VANISHED if was_killed and not was_watched else failure


def _explain(
    crash: Crash, exit_code: int, saw_oom_kill: bool, failed_lines: Sequence[tuple[int, str]]
) -> Failure:
    exit_code = min(128 - exit_code if exit_code < 0 else exit_code, 255)
    who = "the command" if crash.rank is None else f"rank {crash.rank}"
    if exit_code - 128 in set(signal.Signals):
        headline = f"{who} was killed by {signal.Signals(exit_code - 128).name}."
    elif crash.exception:
        headline = f"{who} failed with {crash.exception.rstrip('.')}."
    else:
        headline = f"{who} exited with code {exit_code}."

    evidence = crash.exception or "\n".join(crash.last_lines[-3:])
    code = "job_failed"
    if _CUDA_MEMORY.search(evidence):
        code, headline = "out_of_memory", f"{headline} {_CUDA_ADVICE}"
    elif _HOST_MEMORY.search(evidence) or (saw_oom_kill and _was_killed(exit_code, evidence)):
        code, headline = "out_of_memory", f"{headline} {_HOST_ADVICE}"
    elif _DISK.search(evidence):
        code, headline = DISK_FULL.code, f"{headline} {_DISK_ADVICE}"
    for number, text in failed_lines[:1]:
        headline += f"\nIt failed at line {number}: {text}"
    for number, text in failed_lines[1:]:
        headline += f"\nThat was called at line {number}: {text}"
    if crash.last_lines:
        headline += "\nIts last lines:\n" + "\n".join(f"  {line}" for line in crash.last_lines)
    return Failure(
        code=code,
        message=headline.replace("\0", ""),
        exit_code=exit_code,
        is_secondary=crash.only_lost_a_peer,
    )


def _was_killed(exit_code: int, evidence: str) -> bool:
    return exit_code == 128 + signal.SIGKILL or "Killed" in evidence
