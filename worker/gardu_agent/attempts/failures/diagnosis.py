"""Says why a command ended badly, and whose fault that is."""

import errno
import re
import signal
from collections.abc import Sequence

from gardu.messages import Message, lines, sentences
from gardu.protocol.agent import Failure
from gardu_agent.attempts.failures.crash_log import Crash, read_crash
from gardu_agent.limits import failures
from gardu_agent.supervisor.client import Status


def _node_fault(message: Message, *, has_grace: bool = False) -> Failure:
    return Failure(code="node_lost", message=message, platform_fault=True, allows_grace=has_grace)


SHUTDOWN = _node_fault(Message("agent.shutting_down"), has_grace=True)
CUT_OFF = _node_fault(Message("agent.cut_off"))
VANISHED = _node_fault(Message("agent.vanished"))
SUPERVISOR_KILLED = Failure(
    code="job_failed", message=Message("agent.supervisor_killed"), exit_code=137
)
DISK_FULL = Failure(code="disk_full", message=Message("agent.disk_full"))
DISK_FULL_OF_OTHERS = Failure(
    code="disk_full", message=Message("agent.disk_full_of_others"), platform_fault=True
)

KILLED_EXIT_CODES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)

_TROUBLES = {"disk_full": DISK_FULL, "cut_off": CUT_OFF}
_CUDA_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_MEMORY = re.compile(
    r"MemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc"
)
_DISK = re.compile(r"No space left on device|Disk quota exceeded")


def unprepared(error: Exception) -> Failure:
    """The command never started, so nothing was billed, and another node may do better."""
    number, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, None)
    return Failure(
        code=DISK_FULL.code if number in (errno.ENOSPC, errno.EDQUOT) else "node_error",
        message=Message("agent.not_prepared", cause=cause or type(error).__name__),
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
    if status.passed_limit:
        return failures.of_limit(*status.passed_limit)
    if status.ended_ns is None:
        return SUPERVISOR_KILLED if may_be_the_jobs_doing and status.started_ns else VANISHED
    if status.trouble == "signalled":
        # An agent that is leaving says so itself, so only the job can have sent this one.
        return SUPERVISOR_KILLED if may_be_the_jobs_doing else VANISHED
    if status.trouble:
        return _TROUBLES[status.trouble]
    if status.started_ns is None:  # Its container ended while it waited for the gang.
        return None if status.interrupted else VANISHED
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
    who = Message("agent.the_command")
    if crash.rank is not None:
        who = Message("agent.rank", rank=crash.rank)
    if exit_code - 128 in set(signal.Signals):
        headline = Message("agent.killed", who=who, signal=signal.Signals(exit_code - 128).name)
    elif crash.exception:
        headline = Message("agent.raised", who=who, exception=crash.exception.rstrip("."))
    else:
        headline = Message("agent.exited", who=who, exit_code=exit_code)

    evidence = crash.exception or "\n".join(crash.last_lines[-3:])
    was_killed = exit_code == 128 + signal.SIGKILL or "Killed" in evidence
    code, advice = "job_failed", None
    if _CUDA_MEMORY.search(evidence):
        code, advice = "out_of_memory", Message("agent.gpu_memory_advice")
    elif _HOST_MEMORY.search(evidence) or (saw_oom_kill and was_killed):
        code, advice = "out_of_memory", Message("agent.host_memory_advice")
    elif _DISK.search(evidence):
        code, advice = DISK_FULL.code, Message("agent.disk_advice")
    details = [Message("agent.failed_at_line", line=n, text=text) for n, text in failed_lines[:1]]
    details += [Message("agent.called_at_line", line=n, text=text) for n, text in failed_lines[1:]]
    if crash.last_lines:
        details.append(Message("agent.last_lines", lines=[f"  {s}" for s in crash.last_lines]))
    return Failure(
        code=code,
        message=lines(sentences(headline, advice), *details),
        exit_code=exit_code,
        is_secondary=crash.only_lost_a_peer,
    )
