"""Reads and searches a job's log, whether it is still in the database or in the store."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from gardu.messages import Message
from gardu.models import FINAL_STATES
from gardu_server.core.platform import Platform
from gardu_server.identity.permissions import Caller, Permission, get_scoped
from gardu_server.jobs import logs
from gardu_server.jobs.models import Job

_PIECES_PER_READ = 4
_AROUND_BYTES = 200


class Match(NamedTuple):
    offset: int  # Of the text.
    text: bytes


def read_next(platform: Platform, caller: Caller, job_id: str, start: int) -> tuple[bytes, bool]:
    """The next bytes, and whether the job has ended."""
    # One snapshot, and a job ends only after its last line is stored: no line can be missed.
    with platform.read() as tx:
        org_id = caller.require(Permission.SEE_JOBS)
        job = get_scoped(tx, Job, org_id, Message("jobs.noun_job"), id=job_id)
        has_ended = job.state in FINAL_STATES
        blob = logs.archived(tx, org_id, job_id) if has_ended else None
        if blob is None:
            return logs.read(tx, job_id, start), has_ended
    return b"".join(islice(blob.read(platform.settings, start), _PIECES_PER_READ)), True


def window(platform: Platform, caller: Caller, job_id: str, start: int, size_bytes: int) -> bytes:
    data = b""
    for piece in pieces(platform, caller, job_id, start):
        data += piece
        if len(data) >= size_bytes:
            break
    return data[:size_bytes]


def search(
    platform: Platform, caller: Caller, job_id: str, words: str, start: int
) -> Iterator[Match]:
    """Each line that holds the words, cut short if it is long. Case counts only beyond ASCII."""
    wanted, rest, offset = words.encode().lower(), b"", start
    for piece in chain(pieces(platform, caller, job_id, start), [b""]):
        data = rest + piece
        # An unfinished line waits for the next piece, unless it is too long to.
        end = data.rfind(b"\n") + 1 if piece else len(data)
        end = max(end, len(data) - len(wanted) - 2 * _AROUND_BYTES)
        lowered, done = data.lower(), 0
        while 0 <= (found := lowered.find(wanted, done)) < end:
            first = max(data.rfind(b"\n", done, found) + 1, found - _AROUND_BYTES, done)
            line, _, _ = data[first : found + len(wanted) + _AROUND_BYTES].partition(b"\n")
            yield Match(offset + first, line)
            done = first + len(line)
        end = max(end, done)
        rest, offset = data[end:], offset + end


def pieces(platform: Platform, caller: Caller, job_id: str, start: int) -> Iterator[bytes]:
    while data := read_next(platform, caller, job_id, start)[0]:
        yield data
        start += len(data)
