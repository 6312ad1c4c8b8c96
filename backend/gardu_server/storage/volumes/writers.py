"""The nodes whose jobs can write to a volume just now, and so may hold writes that it lacks."""

import time
from collections.abc import Collection

from sqlalchemy import delete, select

from gardu.protocol.agent import WriterState
from gardu_server.core import bus
from gardu_server.core.platform import Platform, Tx
from gardu_server.storage.models import Volume, Writer
from gardu_server.storage.volumes import billing, mounts

_FLUSH_SECONDS = 15
_POLL_SECONDS = 0.05


def record(tx: Tx, writer: Writer, state: WriterState) -> None:
    if state.is_done:
        key = {name: getattr(writer, name) for name in ("volume_id", "attempt_id", "node_id")}
        tx.change(delete(Writer).filter_by(**key))
    else:
        writer.flush_number = state.flush_number
        tx.merge(writer)


def end_attempt(tx: Tx, attempt_id: str) -> None:
    """What a lost node has written to a shared mount is still there, for another to save."""
    for writer in tx.scalars(select(Writer).filter_by(attempt_id=attempt_id)).all():
        if writer.mount_id:
            mounts.request_scan(tx, writer.volume_id, writer.mount_id)
        tx.delete(writer)


def job_ids(tx: Tx, volume_id: str, mount_id: str) -> set[str]:
    query = select(Writer.job_id).filter_by(volume_id=volume_id, mount_id=mount_id)
    return set(tx.scalars(query))


def numbers(tx: Tx, volume_ids: Collection[str]) -> dict[str, tuple[int, int]]:
    """Each one's version and flush number, which tell its writers that there is work to do."""
    query = select(Volume.id, Volume.version, Volume.flush_number).where(Volume.id.in_(volume_ids))
    return {id_: (version, number) for id_, version, number in tx.rows(query)}


def flush(platform: Platform, volume: Volume) -> bool:
    """Have them save every file that is closed. Return whether all of them did so in time."""
    writers = select(Writer.node_id).filter_by(volume_id=volume.id)
    with platform.write() as tx:
        node_ids = tx.scalars(writers).all()
        if not node_ids:
            return True
        billing.lock(tx, volume.org_id)
        volume = tx.get_one(Volume, volume.id)
        volume.flush_number += 1
        tx.wake(*map(bus.node_topic, node_ids))
    deadline = time.monotonic() + _FLUSH_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        with platform.read() as tx:
            if tx.scalar(writers.where(Writer.flush_number < volume.flush_number)) is None:
                return True
    return False
