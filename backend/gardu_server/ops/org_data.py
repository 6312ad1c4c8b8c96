"""Exports or erases one organisation's personal data and files. Its accounting records stay."""

import re
import zipfile
from contextlib import suppress
from typing import IO

from pydantic_core import to_json
from sqlalchemy import delete, select, update

from gardu.messages import Message
from gardu_server.billing import account_status, wallets
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.fleet import provisioning
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import SYSTEM, Caller, lock_out_submits, org_for_admin
from gardu_server.jobs import logs
from gardu_server.jobs import service as jobs
from gardu_server.jobs.reservations import service as reservations
from gardu_server.ops import org_tables
from gardu_server.ops.schema import metadata, table
from gardu_server.serving import service as serving
from gardu_server.storage import stores
from gardu_server.storage.volumes import billing as storage_billing
from gardu_server.storage.volumes import service as volumes

# Deleted at once, even while jobs are still stopping.
_CONTACT_TABLES = "api_keys", "deliveries", "webhooks", "mails", "billing_profiles"
_SECRET_COLUMNS = re.compile(r"^sealed|_hash(es)?$")
_SKIPPED_TABLES = "idempotency_keys", "log_chunks"  # Copies of other rows, and the logs' pieces.


def erase(platform: Platform, org_id: str) -> int:
    """Return the wallet's balance. If the store fails part-way, call it again."""
    with platform.write() as tx:
        if timelines.is_copy(tx):
            raise Conflict(Message("ops.erase_on_copy"))
        _close(tx, org_id)
        _require_idle(tx, org_id)
        funds = wallets.funds(tx, org_id)
        if owed_idr := funds.credit_used_idr + funds.debt_idr:
            raise Conflict(Message("ops.erase_owes", owed_idr=owed_idr))
        _erase_rows(tx, org_id)
        audit.record(tx, SYSTEM.actor, "org.erased", org_id, org_id)
        balance_idr = wallets.funds(tx, org_id).balance_idr
    _delete_files(platform, org_id)
    return balance_idr


def erase_again(tx: Tx, org_id: str) -> None:
    """In a restored database, where its jobs may still run. `finish_erasures` does the rest."""
    _close(tx, org_id)
    owner = Caller(SYSTEM.actor, "owner", org_id)
    endpoints, shared = table("endpoints").c, table("shared_models").c
    own = select(endpoints.id).filter_by(org_id=org_id)
    tx.change(delete(table("shared_models")).where(shared.endpoint_id.in_(own)))
    for name in tx.scalars(select(endpoints.name).filter_by(org_id=org_id)).all():
        if name:
            serving.delete(tx, owner, name)
    unfinished = select(table("jobs").c.id).filter_by(org_id=org_id, finished_at=None)
    for job_id in tx.scalars(unfinished).all():
        jobs.cancel(tx, owner, job_id)
    for reservation_id in reservations.live_ids(tx, org_id):
        reservations.cancel(tx, SYSTEM, reservation_id, 0)
    if tx.scalar(unfinished.limit(1)) is None:
        _erase_rows(tx, org_id)
    for name in _CONTACT_TABLES:
        tx.change(delete(table(name)).filter_by(org_id=org_id))


def finish_erasures(platform: Platform) -> None:
    """Those that a restore has begun again, each as soon as its jobs have stopped."""
    orgs, entries = table("orgs").c, table("audit_log").c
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
    attempts = table("attempts").c
    query = select(attempts.job_id).filter_by(org_id=org_id).distinct()
    return list(tx.scalars(query.order_by(attempts.job_id)))


def _close(tx: Tx, org_id: str) -> None:
    storage_billing.lock(tx, org_for_admin(tx, SYSTEM, org_id))
    lock_out_submits(tx, org_id)
    accounts.close_org(tx, org_id)


def _erase_rows(tx: Tx, org_id: str) -> None:
    account_status.set_suspension(tx, SYSTEM, org_id, Message("billing.suspended_as_erased"))
    volumes.clear_all(tx, org_id)
    storage_billing.stop_counting(tx, org_id)
    _scrub(tx, org_id)
    provisioning.record_erasure(tx, org_id)


def _delete_files(platform: Platform, org_id: str) -> None:
    for name in (None, *platform.settings.region_stores):
        stores.named(platform.settings, name).delete_under(org_id)


def _require_idle(tx: Tx, org_id: str) -> None:
    own, endpoints = table("jobs").c, table("endpoints").c
    if job_id := tx.scalar(select(own.id).filter_by(org_id=org_id, finished_at=None).limit(1)):
        raise Conflict(Message("ops.erase_has_job", job_id=job_id))
    undeleted = select(endpoints.name).filter_by(org_id=org_id).where(endpoints.name.is_not(None))
    if name := tx.scalar(undeleted.limit(1)):
        raise Conflict(Message("ops.erase_has_endpoint", name=name))
    if live_ids := reservations.live_ids(tx, org_id):
        raise Conflict(Message("ops.erase_has_reservation", reservation_id=live_ids[0]))


def _scrub(tx: Tx, org_id: str) -> None:
    users, members = table("users").c, table("members").c
    # This organisation's members have all been removed by now.
    elsewhere = select(members.id).where(members.user_id == users.id, members.removed_at.is_(None))
    own = select(members.user_id).filter_by(org_id=org_id)
    only_here = select(users.id).where(users.id.in_(own), ~users.is_admin, ~elsewhere.exists())
    user_ids = tx.scalars(only_here).all()
    for owned in reversed(metadata().sorted_tables):
        is_own = org_tables.rows_of(owned, org_id)
        if is_own is None:
            continue
        if owned.name in org_tables.DELETED:
            tx.change(delete(owned).where(is_own))
        elif owned.name in org_tables.BLANKED:
            tx.change(update(owned).where(is_own).values(org_tables.BLANKED[owned.name]))
    tx.change(update(table("members")).where(members.user_id.in_(user_ids)).values(user_id=None))
    for name in ("api_keys", "links", *org_tables.USER_TABLES):
        user_id = table(name).c["id" if name == "users" else "user_id"]
        tx.change(delete(table(name)).where(user_id.in_(user_ids)))


def export(platform: Platform, org_id: str, file: IO[bytes]) -> int:
    """A file of JSON lines for each table, and each job's log. Return the number of rows."""
    rows = 0
    with platform.write() as tx:
        audit.record(tx, SYSTEM.actor, "org.exported", org_for_admin(tx, SYSTEM, org_id), org_id)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        with platform.read() as tx:
            for name, owned in sorted(metadata().tables.items()):
                is_own = org_tables.rows_of(owned, org_id)
                if is_own is None or name in _SKIPPED_TABLES:
                    continue
                shown = [column for column in owned.c if not _SECRET_COLUMNS.search(column.name)]
                query = select(*shown).where(is_own).order_by(*owned.primary_key)
                with packed.open(f"{name}.jsonl", "w", force_zip64=True) as lines:
                    for row in tx.execute(query.execution_options(yield_per=1000)).mappings():
                        lines.write(to_json(_readable(dict(row))) + b"\n")
                        rows += 1
            logged = select(table("log_heads").c.job_id).join(table("jobs"))
            job_ids = tx.scalars(logged.filter_by(org_id=org_id)).all()
        reader = Caller(SYSTEM.actor, "viewer", org_id)
        for job_id in job_ids:
            with packed.open(f"logs/{job_id}.log", "w", force_zip64=True) as log:
                log.writelines(logs.pieces(platform, reader, job_id, 0))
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
