"""What jobs wrote to `GARDU_OUTPUT_DIR`, or made in their own folders."""

from collections.abc import Iterator

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import InstrumentedAttribute

from gardu.errors import InputError
from gardu.files.archive import safe_relative_path
from gardu.messages import Message, message_of
from gardu_server.core.errors import Invalid, TooLarge
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import get_scoped, scoped
from gardu_server.storage import blobs, unused_blobs
from gardu_server.storage.models import Output, OutputTotal
from gardu_server.storage.volumes import billing


def expect(
    tx: Tx, org_id: str, job_id: str, node_rank: int, path: str, upload: blobs.Upload
) -> None:
    """Before the file is put in its store. Money is never a reason to refuse it."""
    billing.lock(tx, org_id)
    _check(tx, job_id, node_rank, path, upload)
    unused_blobs.expect(tx, org_id, upload)


def _check(
    tx: Tx, job_id: str, node_rank: int, path: str, upload: blobs.Upload
) -> tuple[OutputTotal, str, int | None]:
    """Refuse a file that is past the limits.

    Return the totals with it, its path, and the size of the file that it replaces, if any.
    """
    try:
        path = safe_relative_path(path)
    except InputError as error:
        raise Invalid("path", message_of(error)) from None
    if not path:
        raise Invalid("path", Message("storage.empty_path"))
    total = tx.get(OutputTotal, job_id, populate_existing=True)
    files, size_bytes = (total.files, total.size_bytes) if total else (0, 0)
    same = select(Output.size_bytes).filter_by(job_id=job_id, node_rank=node_rank, path=path)
    replaced_bytes = tx.scalar(same)
    files += 1 if replaced_bytes is None else 0
    size_bytes += upload.size_bytes - (replaced_bytes or 0)
    if files > tx.settings.max_output_files:
        raise TooLarge(Message("storage.too_many_outputs", limit=tx.settings.max_output_files))
    if size_bytes > tx.settings.max_output_bytes:
        raise TooLarge(Message("storage.outputs_too_large", limit=tx.settings.max_output_bytes))
    return OutputTotal(job_id=job_id, files=files, size_bytes=size_bytes), path, replaced_bytes


def add(
    tx: Tx,
    org_id: str,
    job_id: str,
    node_rank: int,
    path: str,
    upload: blobs.Upload,
    *,
    attempt: int,
    is_from_job_folder: bool,
) -> None:
    """It replaces what an earlier attempt or try left under its name. Hold `billing.lock`."""
    total, path, replaced_bytes = _check(tx, job_id, node_rank, path, upload)
    tx.merge(total)
    if replaced_bytes is not None:
        same = Output.job_id == job_id, Output.node_rank == node_rank, Output.path == path
        unused_blobs.delete_outputs(tx, *same)
    unused_blobs.use(tx, org_id, upload)
    billing.add_bytes(tx, org_id, upload.size_bytes - (replaced_bytes or 0), "outputs")
    tx.add(
        Output(
            id=new_id("out"),
            org_id=org_id,
            job_id=job_id,
            node_rank=node_rank,
            path=path,
            store=upload.store,
            sha256=upload.sha256,
            size_bytes=upload.size_bytes,
            attempt=attempt,
            is_from_job_folder=is_from_job_folder,
        )
    )


def delete_all(tx: Tx, org_id: str, job_id: str) -> int:
    """Return their size. The caller holds `billing.lock`, and sees that nothing needs them."""
    size_bytes = int(tx.scalar(select(func.sum(Output.size_bytes)).filter_by(job_id=job_id)) or 0)
    unused_blobs.delete_outputs(tx, Output.job_id == job_id)
    if total := tx.get(OutputTotal, job_id):
        tx.delete(total)
    billing.add_bytes(tx, org_id, -size_bytes, "outputs")
    return size_bytes


def size_bytes_of(job_id: InstrumentedAttribute[str]) -> ColumnElement[int]:
    size_bytes = select(OutputTotal.size_bytes).filter_by(job_id=job_id)
    return func.coalesce(size_bytes.scalar_subquery(), 0)


def list_outputs(tx: Tx, org_id: str, job_id: str, paging: PageRequest) -> Rows[Output]:
    return paginate(tx, scoped(Output, org_id).filter_by(job_id=job_id), Output.id, paging)


def under(tx: Tx, org_id: str, location: str) -> list[Output]:
    """At `JOB_ID/path` or below it. Of two nodes' files of one name, the first node's."""
    job_id, _, path = location.partition("/")
    query = scoped(Output, org_id).filter_by(job_id=job_id).order_by(Output.node_rank.desc())
    if path:
        query = query.where(
            (Output.path == path) | Output.path.startswith(f"{path}/", autoescape=True)
        )
    return list({output.path: output for output in tx.scalars(query)}.values())


def blob_of(tx: Tx, org_id: str, job_id: str, output_id: str) -> tuple[blobs.Blob, str]:
    """Where the file lies, and its own name."""
    output = get_scoped(
        tx, Output, org_id, Message("storage.noun_output"), id=output_id, job_id=job_id
    )
    blob = blobs.named(org_id, output.sha256, output.size_bytes, output.store)
    return blob, output.path.rpartition("/")[2]


def every_blob(tx: Tx) -> Iterator[tuple[str, blobs.Blob]]:
    query = select(Output.org_id, Output.sha256, Output.size_bytes, Output.store).distinct()
    for found in tx.execute(query.execution_options(yield_per=1000)):
        yield found.sha256, blobs.named(*found)
