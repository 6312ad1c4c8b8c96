"""Exports all that is held about one organisation."""

import re
import zipfile
from typing import IO

from pydantic_core import to_json
from sqlalchemy import select

from gardu.messages import Message
from gardu_server.core.platform import Platform
from gardu_server.identity import audit
from gardu_server.identity.permissions import SYSTEM, Caller, org_for_admin
from gardu_server.jobs.logs import reading
from gardu_server.ops import org_tables, schema

_SECRET_COLUMNS = re.compile(r"^sealed|_hash(es)?$")
_SKIPPED_TABLES = "idempotency_keys", "log_chunks"  # Copies of other rows, and the logs' pieces.


def write_zip(platform: Platform, org_id: str, file: IO[bytes]) -> int:
    """A file of JSON lines for each table, and each job's log. Return the number of rows."""
    rows = 0
    with platform.write() as tx:
        audit.record(tx, SYSTEM.actor, "org.exported", org_for_admin(tx, SYSTEM, org_id), org_id)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        with platform.read() as tx:
            for name, table in sorted(schema.metadata().tables.items()):
                is_own = org_tables.rows_of(table, org_id)
                if is_own is None or name in _SKIPPED_TABLES:
                    continue
                shown = [column for column in table.c if not _SECRET_COLUMNS.search(column.name)]
                query = select(*shown).where(is_own).order_by(*table.primary_key)
                with packed.open(f"{name}.jsonl", "w", force_zip64=True) as lines:
                    for row in tx.execute(query.execution_options(yield_per=1000)).mappings():
                        lines.write(to_json(_readable(dict(row))) + b"\n")
                        rows += 1
            jobs = schema.table("jobs")
            logged = select(schema.table("log_heads").c.job_id).join(jobs)
            job_ids = tx.scalars(logged.where(jobs.c.org_id == org_id)).all()
        reader = Caller(SYSTEM.actor, "viewer", org_id)
        for job_id in job_ids:
            with packed.open(f"logs/{job_id}.log", "w", force_zip64=True) as log:
                log.writelines(reading.pieces(platform, reader, job_id, 0))
    return rows


def _readable(value: object) -> object:
    """With messages in English, also inside JSON: the owner has no catalogue for their codes."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return str(value) if isinstance(value, Message) else value
    if value.keys() == {"code", "params"} and isinstance(value["params"], dict):
        return str(Message(str(value["code"]), **value["params"]))
    return {key: _readable(item) for key, item in value.items()}
