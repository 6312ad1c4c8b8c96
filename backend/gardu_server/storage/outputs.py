"""What jobs wrote to `GARDU_OUTPUT_DIR`, or made in their own folders."""

from collections.abc import Iterator

from sqlalchemy import delete, select

from gardu.errors import InputError
from gardu.files.archive import safe_relative_path
from gardu.messages import Message, message_of
from gardu_server.core.errors import Invalid, TooLarge
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import get_scoped, lock_org, scoped
from gardu_server.storage import blobs
from gardu_server.storage.models import Output, OutputTotal


def check(
    tx: Tx, job_id: str, node_rank: int, path: str, upload: blobs.Upload
) -> tuple[OutputTotal, str]:
    """Refuse a file that is past the limits, or return the totals with it, and its path."""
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
    return OutputTotal(job_id=job_id, files=files, size_bytes=size_bytes), path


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
    """It replaces what an earlier attempt, or an earlier try, left under its name."""
    lock_org(tx, org_id)
    total, path = check(tx, job_id, node_rank, path, upload)
    tx.merge(total)
    tx.change(delete(Output).filter_by(job_id=job_id, node_rank=node_rank, path=path))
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
