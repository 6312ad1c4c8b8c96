"""Finds, in a node's last log lines, the rank that failed first and what it printed.

torchrun exits 1 whatever happened. The rank and its signal are only in its closing summary, and
the exception is in the rank's own traceback, further up.
"""

import re
from dataclasses import dataclass

OWN_SIGNAL_REMARK = "death signal"  # torchrun says so when it is signalled itself.

_TRACEBACK = "Traceback (most recent call last):"
_RANK_PREFIX = re.compile(r"\[rank(\d{1,7})\]: ?")
_HOST_LABEL = re.compile(r"(?m)^(node-\d+|\d+(\.\d+){3}): ")  # From DeepSpeed's pdsh.
_RAISED = re.compile(f"(?m)^{_RANK_PREFIX.pattern}{re.escape(_TRACEBACK)}$")
_SUMMARY_ENTRY = re.compile(
    r"rank +: (\d{1,7}) \(local_rank: \d+\)\n +exitcode +: (-?\d{1,3}) \(pid: (\d{1,10})"
)
_SIGNALLED = re.compile(r"Sending process (\d{1,10}) closing signal")
_TORCHRUN_REMARK = re.compile(r"[IWE]\d{4} [\d:.]+ +\d+ .*torch/distributed/|\*{20,}$")
_TORCHRUN_ERRORS = ("ChildFailedError", "SignalException")
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError|DistNetworkError"
    r"|remote process exited|Failed to recv"
)
_EXCEPTION = re.compile(r"(\w+\.)*_?[A-Z]\w*(: |:?$)")
_LAST_LINES = 10


@dataclass(frozen=True)
class Crash:
    rank: int | None
    exit_code: int | None  # The rank's own; negative for a signal.
    exception: str | None
    last_lines: list[str]

    @property
    def only_lost_a_peer(self) -> bool:
        output = [self.exception] if self.exception else self.last_lines
        return any(map(_LOST_PEER.search, output))


def read_crash(log_tail: str) -> Crash:
    log_tail = _HOST_LABEL.sub("", log_tail)
    lines, summary = _split_off_torchrun(log_tail.splitlines())
    by_rank: dict[int, list[str]] = {}
    for line in lines:
        if prefix := _RANK_PREFIX.match(line):
            by_rank.setdefault(int(prefix[1]), []).append(line[prefix.end() :])
    # torchrun lists its own idea of the root cause last.
    listed = _SUMMARY_ENTRY.findall(summary)
    signalled = _SIGNALLED.findall(log_tail)
    ranks: list[tuple[int, int | None]] = [
        (int(rank), int(code))
        for rank, code, pid in listed[-1:] + listed[:-1]
        if pid not in signalled
    ]
    ranks = ranks or [(rank, None) for rank, output in by_rank.items() if _TRACEBACK in output]
    # A rank that had raised already may be signalled while it exits, after its victim has gone.
    ranks += [(int(rank), None) for rank in _RAISED.findall(_SIGNALLED.split(log_tail)[0])]
    unclaimed = [line for line in lines if not _RANK_PREFIX.match(line)]
    crashes = [_crash(rank, code, by_rank.get(rank, []), unclaimed) for rank, code in ranks]
    unranked = _crash(None, None, [], lines)
    return min(crashes, key=lambda crash: crash.only_lost_a_peer, default=unranked)


def signalled_after_a_failure(log_tail: str) -> set[int]:
    """The ranks that torchrun is ending of its own accord, not because it was signalled itself."""
    return set(map(int, _SIGNALLED.findall(log_tail.partition(OWN_SIGNAL_REMARK)[0])))


def _crash(rank: int | None, exit_code: int | None, own: list[str], unclaimed: list[str]) -> Crash:
    # Until it joins a process group, a rank's lines carry no prefix.
    output = [line for line in (own if _TRACEBACK in own else unclaimed) if line.strip()]
    exception = _last_exception(output)
    if exit_code is not None and exit_code < 0 and _TRACEBACK not in own:
        exception = None  # A signal ended it, so an unmarked traceback is someone else's.
    return Crash(rank, exit_code, exception, [line[:300] for line in output[-_LAST_LINES:]])


def _last_exception(lines: list[str]) -> str | None:
    starts = [index for index, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    after = lines[starts[-1] + 1 :] if starts else []
    unindented = [line for line in after if not line[0].isspace()]
    # A traceback that much else follows was caught, and is not why the program ended.
    if not 0 < len(unindented) <= _LAST_LINES:
        return None
    # Through a pipe, such as `| tee`, earlier output can arrive in the middle of it.
    return next(filter(_EXCEPTION.match, unindented), unindented[0])[:500]


def _split_off_torchrun(lines: list[str]) -> tuple[list[str], str]:
    """The job's own lines, and torchrun's last traceback with its summary."""
    lines = [line for line in lines if not _TORCHRUN_REMARK.match(line)]
    for start in reversed(range(len(lines))):
        if lines[start] == _TRACEBACK:
            ending = "\n".join(lines[start:])
            if any(name in ending for name in _TORCHRUN_ERRORS):
                return lines[:start], ending
            break
    return lines, ""
