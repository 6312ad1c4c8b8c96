"""A job's log: one byte stream over all nodes and attempts, which only ever grows.

It is in the database until `cleanup` moves it to a store.
"""

from collections.abc import Iterator
from datetime import timedelta
from itertools import chain, islice
from typing import NamedTuple

from sqlalchemy import Text, bindparam, func, select

from gardu.models import FINAL_STATES
from gardu.protocol.agent import LOG_TAIL_BYTES, LogPiece
from gardu_server.core import bus
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import lookup
from gardu_server.jobs.models import Attempt, AttemptNode, Job, LogChunk, LogHead
from gardu_server.storage import blobs

_CHUNKS_PER_READ = 32
_PIECES_PER_READ = 4
_AROUND_BYTES = 200
_END = select(func.max(LogChunk.source_end))
_RECEIVED = _END.filter_by(source=bindparam("source"))
# The same, as a column of a query for `AttemptNode`.
RECEIVED_BYTES = _END.where(
    LogChunk.source == AttemptNode.attempt_id + "/" + AttemptNode.node_rank.cast(Text)
).scalar_subquery()


class LogGap(Exception):
    """A piece is missing. Dropping the connection makes the agent resume at the right place."""


class Match(NamedTuple):
    offset: int  # Of the text.
    text: bytes


def size_bytes(tx: Tx, job_id: str) -> int:
    return tx.scalar(select(LogHead.size_bytes).filter_by(job_id=job_id)) or 0


def received_bytes(tx: Tx, node: AttemptNode) -> int:
    return tx.scalar(_RECEIVED, {"source": _source(node)}) or 0


def append(tx: Tx, attempt: Attempt, node: AttemptNode, piece: LogPiece) -> None:
    """Store each byte of a node's log exactly once, however often it is sent."""
    head = _lock_head(tx, attempt.job_id)
    received = received_bytes(tx, node)
    if piece.end <= received:
        return
    if piece.start != received:
        raise LogGap(f"{_source(node)} sent bytes from {piece.start}, not {received}")
    # The node keeps to the limit itself, but a trusted job can write past it into the file.
    within_limit = piece.start <= attempt.log_limit_bytes + 4 * LOG_TAIL_BYTES
    if within_limit and piece.text:
        _add(tx, head, piece.text.encode(), source=_source(node), source_end=piece.end)
    else:
        last = select(LogChunk).filter_by(source=_source(node), source_end=received)
        tx.scalars(last).one().source_end = piece.end


def note(tx: Tx, job_id: str, text: str) -> None:
    _add(tx, _lock_head(tx, job_id), f"[gardu] {text}\n".encode())


def is_archived(tx: Tx, job: Job) -> bool:
    """Or about to be, or deleted. Nothing can be added then."""
    delay = timedelta(seconds=tx.settings.log_archive_seconds)
    return job.finished_at is not None and job.finished_at + delay <= tx.now


def read(tx: Tx, job_id: str, offset: int) -> bytes:
    """The next part of the log from a byte offset; empty at its end, or if it is archived."""
    query = select(LogChunk.end_offset, LogChunk.data).filter_by(job_id=job_id)
    query = query.where(LogChunk.end_offset > offset).order_by(LogChunk.end_offset)
    chunks = tx.execute(query.limit(_CHUNKS_PER_READ)).all()
    if not chunks:
        return b""
    return b"".join(data for _, data in chunks)[offset - chunks[-1].end_offset :]


def read_next(platform: Platform, caller: Caller, job_id: str, start: int) -> tuple[bytes, bool]:
    """The next bytes, and whether the job has ended."""
    # One snapshot, and a job ends only after its last line is stored: no line can be missed.
    with platform.read() as tx:
        job = lookup.job(tx, caller, job_id)
        has_ended = job.state in FINAL_STATES
        head = tx.get(LogHead, job_id) if has_ended else None
        if head is None or head.archived_at is None:
            return read(tx, job_id, start), has_ended
    stored = in_store(job.org_id, head).read(platform.settings, start)
    return b"".join(islice(stored, _PIECES_PER_READ)), True


def pieces(platform: Platform, caller: Caller, job_id: str, start: int) -> Iterator[bytes]:
    while data := read_next(platform, caller, job_id, start)[0]:
        yield data
        start += len(data)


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


def in_store(org_id: str, head: LogHead) -> blobs.Blob:
    """Named by its job and not its content, so that deleting it touches no other."""
    return blobs.Blob(head.store, f"{org_id}/logs/{head.job_id}", head.size_bytes)


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    query = select(Job.org_id, LogHead).join(Job).where(LogHead.archived_at.is_not(None))
    for org_id, head in tx.execute(query.execution_options(yield_per=1000)):
        yield str(head.sha256), in_store(org_id, head)


def _source(node: AttemptNode) -> str:
    return f"{node.attempt_id}/{node.node_rank}"


def _lock_head(tx: Tx, job_id: str) -> LogHead:
    tx.insert_if_absent(LogHead, job_id=job_id, size_bytes=0)
    return tx.get_one(LogHead, job_id, with_for_update=True)


def _add(tx: Tx, head: LogHead, data: bytes, **source: object) -> None:
    head.size_bytes += len(data)
    tx.add(LogChunk(job_id=head.job_id, end_offset=head.size_bytes, data=data, **source))
    tx.wake(bus.job_topic(head.job_id))
