"""Export and erasure of what is held about one organisation."""

import re
import zipfile
from contextlib import suppress
from typing import IO

from pydantic_core import to_json
from sqlalchemy import delete, select, update

from gardu.money import format_idr
from gardu_server.billing import standing, wallets
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.fleet import pending_erasures
from gardu_server.identity import accounts
from gardu_server.identity.audit import service as audit
from gardu_server.identity.permissions import SYSTEM, Caller, org_for_admin
from gardu_server.jobs import log_reading
from gardu_server.jobs import service as jobs
from gardu_server.jobs.reservations import calendar
from gardu_server.jobs.reservations import service as reservations
from gardu_server.ops import org_tables
from gardu_server.ops.schema import metadata
from gardu_server.serving import service as serving
from gardu_server.storage import stores
from gardu_server.storage.volumes import billing as storage_billing
from gardu_server.storage.volumes import service as volumes

_WITHHELD_COLUMNS = re.compile(r"^sealed|_hash(es)?$")
_WITHHELD_TABLES = "idempotency_keys", "log_chunks"  # Copies of other rows, and the logs' pieces.
_WAYS_IN_AND_OUT = "api_keys", "deliveries", "webhooks", "mails", "billing_profiles"


def export(platform: Platform, org_id: str, file: IO[bytes]) -> int:
    """A zip with a file of JSON lines for each table, and each job's log. Return the rows."""
    rows, tables = 0, metadata().tables
    with platform.write() as tx:
        audit.record(tx, SYSTEM.actor, "org.exported", org_for_admin(tx, SYSTEM, org_id), org_id)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        with platform.read() as tx:
            for name, table in sorted(tables.items()):
                if (mine := org_tables.rows_of(table, org_id)) is None or name in _WITHHELD_TABLES:
                    continue
                shown = [column for column in table.c if not _WITHHELD_COLUMNS.search(column.name)]
                query = select(*shown).where(mine).order_by(*table.primary_key)
                with packed.open(f"{name}.jsonl", "w", force_zip64=True) as lines:
                    for row in tx.execute(query.execution_options(yield_per=1000)).mappings():
                        lines.write(to_json(dict(row)) + b"\n")
                        rows += 1
            logged = select(tables["log_heads"].c.job_id).join(tables["jobs"])
            job_ids = tx.scalars(logged.where(tables["jobs"].c.org_id == org_id)).all()
        for job_id in job_ids:
            with packed.open(f"logs/{job_id}.log", "w", force_zip64=True) as log:
                reader = Caller(SYSTEM.actor, "viewer", org_id)
                log.writelines(log_reading.pieces(platform, reader, job_id, 0))
    return rows


def erase(platform: Platform, org_id: str) -> int:
    """Safe to repeat, which finishes one that a store broke off. Return the wallet's balance."""
    with platform.write() as tx:
        if timelines.is_copy(tx):
            raise Conflict(
                "This database is a copy, and may share its files with the original. Erase it "
                "there, or run 'gardu admin take-over' first."
            )
        _close(tx, org_id)
        _require_idle(tx, org_id)
        funds = wallets.funds(tx, org_id)
        if owed_idr := funds.credit_used_idr + funds.debt_idr:
            raise Conflict(f"It owes {format_idr(owed_idr)}. Collect or forgive that first.")
        _erase_rows(tx, org_id)
        audit.record(tx, SYSTEM.actor, "org.erased", org_id, org_id)
        balance_idr = wallets.funds(tx, org_id).balance_idr
    _delete_files(platform, org_id)
    return balance_idr


def erase_again(tx: Tx, org_id: str) -> None:
    """In a restored database, where it may be at work. `finish_erasures` does the rest."""
    tables = metadata().tables
    _close(tx, org_id)
    owner = Caller(SYSTEM.actor, "owner", org_id)
    endpoints, shared = tables["endpoints"].c, tables["shared_models"].c
    own = select(endpoints.id).filter_by(org_id=org_id)
    tx.change(delete(tables["shared_models"]).where(shared.endpoint_id.in_(own)))
    for name in tx.scalars(select(endpoints.name).filter_by(org_id=org_id)).all():
        if name:
            serving.delete(tx, owner, name)
    unfinished = select(tables["jobs"].c.id).filter_by(org_id=org_id, finished_at=None)
    for job_id in tx.scalars(unfinished).all():
        jobs.cancel(tx, owner, job_id)
    for reservation in calendar.live(tx):
        if reservation.org_id == org_id:
            reservations.cancel(tx, SYSTEM, reservation.id, 0)
    if tx.scalar(unfinished.limit(1)) is None:
        _erase_rows(tx, org_id)
    for name in _WAYS_IN_AND_OUT:
        tx.change(delete(tables[name]).filter_by(org_id=org_id))


def finish_erasures(platform: Platform) -> None:
    """Those that a restore has begun again, each as soon as its jobs have stopped."""
    orgs, entries = (metadata().tables[name].c for name in ("orgs", "audit_log"))
    is_done = select(entries.id).where(entries.org_id == orgs.id, entries.action == "org.erased")
    with platform.read() as tx:
        begun = select(orgs.id).where(orgs.erased_at.is_not(None), ~is_done.exists())
        org_ids = tx.scalars(begun).all()
    for org_id in org_ids:
        with suppress(Conflict):
            with platform.write() as tx:
                _close(tx, org_id)
                _require_idle(tx, org_id)
                _erase_rows(tx, org_id)
            _delete_files(platform, org_id)
            with platform.write() as tx:
                audit.record(tx, SYSTEM.actor, "org.erased", org_id, org_id)


def started_job_ids(tx: Tx, org_id: str) -> list[str]:
    attempts = metadata().tables["attempts"].c
    query = select(attempts.job_id).filter_by(org_id=org_id).distinct()
    return list(tx.scalars(query.order_by(attempts.job_id)))


def _close(tx: Tx, org_id: str) -> None:
    storage_billing.lock(tx, org_for_admin(tx, SYSTEM, org_id))
    # The strongest lock first. A submit that has pinned the row may yet ask for `lock_org`.
    tx.execute(select(metadata().tables["orgs"].c.id).filter_by(id=org_id).with_for_update())
    accounts.close_org(tx, org_id)


def _erase_rows(tx: Tx, org_id: str) -> None:
    standing.set_suspension(tx, SYSTEM, org_id, "It has been erased.")
    volumes.clear_all(tx, org_id)
    _scrub(tx, org_id)
    pending_erasures.note_erasure(tx, org_id)


def _delete_files(platform: Platform, org_id: str) -> None:
    for name in (None, *platform.settings.region_stores):
        stores.named(platform.settings, name).delete_under(org_id)


def _require_idle(tx: Tx, org_id: str) -> None:
    own, endpoints = (metadata().tables[name].c for name in ("jobs", "endpoints"))
    if job_id := tx.scalar(select(own.id).filter_by(org_id=org_id, finished_at=None).limit(1)):
        raise Conflict(f"The job {job_id} has not ended. Wait for it, or cancel it.")
    living = select(endpoints.name).filter_by(org_id=org_id).where(endpoints.name.is_not(None))
    if name := tx.scalar(living.limit(1)):
        raise Conflict(f"The endpoint {name} still exists. Delete it first.")
    for reservation in calendar.live(tx):
        if reservation.org_id == org_id:
            raise Conflict(f"The reservation {reservation.id} has not ended. Cancel it first.")


def _scrub(tx: Tx, org_id: str) -> None:
    tables = metadata().tables
    users, members = tables["users"].c, tables["members"].c
    # This organisation's members have all been removed by now.
    elsewhere = select(members.id).where(members.user_id == users.id, members.removed_at.is_(None))
    own = select(members.user_id).filter_by(org_id=org_id)
    only_here = select(users.id).where(users.id.in_(own), ~users.is_admin, ~elsewhere.exists())
    user_ids = tx.scalars(only_here).all()
    for table in reversed(metadata().sorted_tables):
        if (mine := org_tables.rows_of(table, org_id)) is None:
            continue
        if table.name in org_tables.DELETED:
            tx.change(delete(table).where(mine))
        elif table.name in org_tables.BLANKED:
            tx.change(update(table).where(mine).values(org_tables.BLANKED[table.name]))
    tx.change(update(tables["members"]).where(members.user_id.in_(user_ids)).values(user_id=None))
    for table in (tables[name] for name in ("api_keys", "links", *org_tables.PEOPLE)):
        whose = table.c["id" if table.name == "users" else "user_id"]
        tx.change(delete(table).where(whose.in_(user_ids)))
