"""Limits what may be stored, counts bytes times seconds, and charges for them each day.

The bytes are all those in volumes, and those of code, outputs and checkpoints over an allowance.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime, time, timedelta

from sqlalchemy import func, select

from gardu import models as answers
from gardu.messages import Message
from gardu.models import AllowanceKind
from gardu_server.billing import quotas, wallets
from gardu_server.billing.chart import Kind
from gardu_server.billing.reconciliation import LedgerTotals
from gardu_server.core.errors import InsufficientFunds, QuotaExceeded, TooLarge
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, lock_org, org_for_admin, scoped
from gardu_server.notifications import events
from gardu_server.storage import allowances
from gardu_server.storage.allowances import Allowances
from gardu_server.storage.models import Account, Allowance, Charge, Chunk, Space

GB = allowances.GB
GB_MONTH = GB * 30 * 86400  # In byte-seconds.
_OVERSHOOT_BYTES = 20 * 2**30
_COLLECT_AGAIN = timedelta(minutes=1)


def lock(tx: Tx, org_id: str) -> Account:
    """Storage has its own lock, so a large change holds up no job. Take it before `lock_org`."""
    account = tx.get(Account, org_id, with_for_update=True)
    if account is None:
        now = _now(tx)
        tx.insert_if_absent(
            Account,
            org_id=org_id,
            counted_at=now,
            started_at=now,
            price_idr_per_gb_month=tx.settings.storage_price_idr_per_gb_month,
            due_at=_next_midnight(tx, now),
        )
    return account or tx.get_one(Account, org_id, with_for_update=True)


def add_bytes(tx: Tx, org_id: str, more_bytes: int, kind: AllowanceKind | None = None) -> None:
    """With no `kind`, they are in a volume."""
    account = lock(tx, org_id)
    by_kind = _count_until_now(tx, account)
    if kind is None:
        account.stored_bytes += more_bytes
    else:
        by_kind[kind].stored_bytes += more_bytes
        _announce_if_passed(tx, account, by_kind[kind])


def stop_counting(tx: Tx, org_id: str) -> None:
    """For an erasure, which deletes all the code, outputs and checkpoints."""
    for allowance in _count_until_now(tx, lock(tx, org_id)).values():
        allowance.stored_bytes = 0


def overrides(tx: Tx, caller: Caller, org_id: str) -> answers.FreeStorage:
    by_kind = allowances.of_org(tx, org_for_admin(tx, caller, org_id))
    sizes_gb = {
        f"{kind}_gb": None if allowance.override_bytes is None else allowance.override_bytes / GB
        for kind, allowance in by_kind.items()
    }
    return answers.FreeStorage(**sizes_gb)


def set_overrides(
    tx: Tx, caller: Caller, org_id: str, sizes_gb: Mapping[AllowanceKind, float | None]
) -> answers.FreeStorage:
    """They hold from this second. None goes back to the setting."""
    account = lock(tx, org_for_admin(tx, caller, org_id))
    before = overrides(tx, caller, org_id)
    for kind, allowance in _count_until_now(tx, account).items():
        size_gb = sizes_gb[kind]
        override_bytes = None if size_gb is None else round(size_gb * GB)
        if override_bytes != allowance.override_bytes:
            allowance.override_bytes = override_bytes
            _renew(tx, account, allowance)
    after = overrides(tx, caller, org_id)
    change = {"before": before.model_dump(), "after": after.model_dump()}
    audit.record(tx, caller.actor, "allowances.set", org_id, org_id, **change)
    return after


def _renew(tx: Tx, account: Account, allowance: Allowance) -> None:
    allowance.free_bytes = allowances.granted_bytes(tx.settings, allowance)
    # Only here, so that checkpoints which rise and fall all day cause one notice.
    allowance.is_announced = allowance.is_announced and allowance.billed_bytes > 0
    _announce_if_passed(tx, account, allowance)


def _announce_if_passed(tx: Tx, account: Account, allowance: Allowance) -> None:
    if allowance.billed_bytes and not allowance.is_announced:
        allowance.is_announced = True
        facts = _describe(tx, allowance, account.price_idr_per_gb_month).model_dump()
        facts["price_idr_per_gb_month"] = account.price_idr_per_gb_month
        events.emit(tx, account.org_id, events.Event.STORAGE_ALLOWANCE_PASSED, facts)


def limit_bytes(tx: Tx, space: Space, is_jobs: bool) -> int | None:
    """A job may go a little over the quota, so that results that were paid for are not lost."""
    if space.holds_outputs:  # Their limit is on each job's.
        return None
    if not space.is_billed:
        return tx.settings.max_checkpoint_bytes
    quota_gb = quotas.limits_of(tx, space.org_id).max_storage_gb
    if quota_gb is None:
        return None
    overshoot_bytes = min(_OVERSHOOT_BYTES, tx.settings.max_output_bytes) if is_jobs else 0
    return round(quota_gb * GB) + overshoot_bytes


def used_bytes(tx: Tx, space: Space) -> int:
    return usage(tx, space.org_id).stored_bytes if space.is_billed else space.stored_bytes


def require_allowed(tx: Tx, space: Space, total_bytes: int, is_jobs: bool = False) -> None:
    max_bytes = limit_bytes(tx, space, is_jobs)
    if max_bytes is not None and total_bytes > max_bytes:
        if not space.is_billed:
            raise TooLarge(Message("storage.checkpoints_too_large", limit=max_bytes))
        quota_gb = quotas.limits_of(tx, space.org_id).max_storage_gb
        raise QuotaExceeded(
            Message("storage.over_quota", stored_gb=total_bytes / GB, quota_gb=quota_gb)
        )
    if space.is_billed and not is_jobs:
        require_funds(tx, space.org_id, total_bytes)


def require_funds(tx: Tx, org_id: str, stored_bytes: int) -> None:
    """Enough for what is owed and for one day, with so many bytes in volumes."""
    used = usage(tx, org_id)
    needed_idr = _needed_idr(used, stored_bytes - used.stored_bytes)
    available_idr = wallets.available_for_new_idr(tx, org_id)
    if available_idr < needed_idr:
        raise InsufficientFunds(
            Message(
                "storage.insufficient_funds", needed_idr=needed_idr, available_idr=available_idr
            )
        )


def require_room(tx: Tx, org_id: str, more_bytes: Mapping[AllowanceKind, int]) -> None:
    """Refuse to go past these allowances, unless the organisation can pay for the rest."""
    used = usage(tx, org_id)
    for allowance in used.allowances:
        if allowance.kind not in more_bytes:
            continue
        stored_bytes = allowance.stored_bytes + more_bytes[allowance.kind]
        over_bytes = stored_bytes - allowance.free_bytes
        if over_bytes <= 0:
            continue
        facts = {
            "kind": Message(f"storage.kind_{allowance.kind}"),
            "stored_gb": round(stored_bytes / GB, 3),
            "free_gb": allowance.free_bytes / GB,
        }
        if not used.price_idr_per_gb_month:  # More is not for sale, so the allowance is a limit.
            raise QuotaExceeded(Message("storage.over_allowance", **facts))
        needed_idr = max(1, _needed_idr(used, over_bytes - allowance.billed_bytes))
        available_idr = wallets.available_for_new_idr(tx, org_id)
        if available_idr < needed_idr:
            money = {"needed_idr": needed_idr, "available_idr": available_idr}
            raise InsufficientFunds(Message("storage.cannot_pay_over_allowance", **facts, **money))


def _needed_idr(used: answers.Storage, more_bytes: int) -> int:
    billed_bytes = used.billed_bytes + more_bytes
    return used.owed_idr + billed_bytes * used.price_idr_per_gb_month // (30 * GB)


def usage(tx: Tx, org_id: str) -> answers.Storage:
    account = tx.get(Account, org_id)
    price_idr = tx.settings.storage_price_idr_per_gb_month
    stored_bytes = owed_idr = 0
    if account:
        price_idr, stored_bytes = account.price_idr_per_gb_month, account.stored_bytes
        owed_idr = account.owed_idr
    described = [_describe(tx, one, price_idr) for one in allowances.of_org(tx, org_id).values()]
    return answers.Storage(
        stored_bytes=stored_bytes,
        price_idr_per_gb_month=price_idr,
        owed_idr=owed_idr,
        allowances=described,
        billed_bytes=stored_bytes + sum(allowance.billed_bytes for allowance in described),
    )


def _describe(tx: Tx, allowance: Allowance, price_idr: int) -> answers.Allowance:
    free_bytes = allowance.free_bytes
    if free_bytes is None:
        free_bytes = allowances.granted_bytes(tx.settings, allowance)
    billed_bytes = max(0, allowance.stored_bytes - free_bytes)
    return answers.Allowance(
        kind=allowance.kind,
        stored_bytes=allowance.stored_bytes,
        free_bytes=free_bytes,
        billed_bytes=billed_bytes,
        cost_idr_per_month=billed_bytes * price_idr // GB,
    )


def list_charges(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[Charge]:
    query = scoped(Charge, caller.require(Permission.SEE_ACCOUNT))
    return paginate(tx, query, Charge.number, paging, newest_first=True)


def charge_due(platform: Platform) -> None:
    _start_allowances(platform)
    with platform.read() as tx:
        due = tx.scalars(select(Account.org_id).where(Account.due_at <= tx.now).limit(100)).all()
    for org_id in due:
        with suppress_and_log("storage bill", org_id=org_id), platform.write() as tx:
            account = lock(tx, org_id)
            _count_until_now(tx, account)
            _collect(tx, account)


def _start_allowances(platform: Platform) -> None:
    """After an upgrade from 0.1.0. The time before this moment stays free."""
    with platform.read() as tx:
        waiting = select(Allowance.org_id).filter_by(free_bytes=None).distinct()
        org_ids = tx.scalars(waiting.limit(100)).all()
    for org_id in org_ids:
        with suppress_and_log("starting allowances", org_id=org_id), platform.write() as tx:
            account = lock(tx, org_id)
            by_kind = _count_until_now(tx, account)
            # Again, since older servers may have stored more after the migration.
            for kind, stored_bytes in allowances.count_stored(tx, org_id).items():
                by_kind[kind].stored_bytes = stored_bytes
                _renew(tx, account, by_kind[kind])


def _count_until_now(tx: Tx, account: Account) -> Allowances:
    """Return the allowances, which may then be changed."""
    by_kind = allowances.of_org(tx, account.org_id)
    tx.add_all(by_kind.values())

    def count(until: datetime) -> None:
        seconds = max(0, (until - account.counted_at) // timedelta(seconds=1))
        billed_bytes = account.stored_bytes
        for one in by_kind.values():
            one.byte_seconds = str(int(one.byte_seconds) + one.billed_bytes * seconds)
            billed_bytes += one.billed_bytes
        account.byte_seconds = str(int(account.byte_seconds) + billed_bytes * seconds)
        account.counted_at = max(until, account.counted_at)

    now = _now(tx)
    while (midnight := _next_midnight(tx, account.counted_at)) <= now:
        count(midnight)
        _close_day(tx, account, by_kind)
    count(now)
    return by_kind


def _close_day(tx: Tx, account: Account, by_kind: Allowances) -> None:
    if byte_seconds := int(account.byte_seconds):
        exact = int(account.remainder) + byte_seconds * account.price_idr_per_gb_month
        cost_idr, remainder = divmod(exact, GB_MONTH)
        account.charges += 1
        tx.add(
            Charge(
                org_id=account.org_id,
                number=account.charges,
                started_at=account.started_at,
                ended_at=account.counted_at,
                byte_seconds=account.byte_seconds,
                code_byte_seconds=by_kind["code"].byte_seconds,
                outputs_byte_seconds=by_kind["outputs"].byte_seconds,
                checkpoints_byte_seconds=by_kind["checkpoints"].byte_seconds,
                price_idr_per_gb_month=account.price_idr_per_gb_month,
                cost_idr=cost_idr,
            )
        )
        account.owed_idr += cost_idr
        account.byte_seconds, account.remainder = "0", str(remainder)
    account.started_at = account.counted_at
    account.price_idr_per_gb_month = tx.settings.storage_price_idr_per_gb_month
    for allowance in by_kind.values():
        allowance.byte_seconds = "0"
        if allowance.free_bytes is not None:
            _renew(tx, account, allowance)


def _collect(tx: Tx, account: Account) -> None:
    """Never from money that running jobs hold."""
    org_id = account.org_id
    lock_org(tx, org_id)
    if amount_idr := min(account.owed_idr, wallets.funds(tx, org_id).available_idr):
        last_second = account.started_at - timedelta(seconds=1)
        day = last_second.astimezone(tx.settings.time_zone).date()
        cause = f"storage:{org_id}:{account.paid_idr}"
        note = Message("billing.note_storage", day=day)
        # Arrears count when they are paid, or the money that pays them would come too late.
        counts_at = last_second if account.due_at == account.started_at else None
        wallets.charge(tx, org_id, Kind.STORAGE, amount_idr, cause, note=note, counts_at=counts_at)
        account.owed_idr -= amount_idr
        account.paid_idr += amount_idr
    wallets.set_owes_for_storage(tx, org_id, account.owed_idr > 0)
    account.due_at = tx.now + _COLLECT_AGAIN if account.owed_idr else _next_midnight(tx, tx.now)


def _now(tx: Tx) -> datetime:
    return tx.now.replace(microsecond=0)


def _next_midnight(tx: Tx, after: datetime) -> datetime:
    zone = tx.settings.time_zone
    return datetime.combine(after.astimezone(zone).date() + timedelta(days=1), time(), zone)


def compare(tx: Tx, totals: LedgerTotals) -> Iterator[str]:
    """For `check-books`."""
    in_use = select(Space.org_id, func.sum(Chunk.size_bytes)).join(Chunk)
    in_use = in_use.where(Space.is_billed, Chunk.uses > 0).group_by(Space.org_id)
    stored_bytes = dict(tx.execute(in_use).all())
    paid_idr = dict(totals.of_kind_idr(Kind.STORAGE))
    for account in tx.scalars(select(Account)).all():
        org_id, exact, cost_idr = account.org_id, 0, 0
        for charge in tx.scalars(scoped(Charge, org_id).order_by(Charge.number)):
            exact += int(charge.byte_seconds) * charge.price_idr_per_gb_month
            cost_idr += charge.cost_idr
        if divmod(exact, GB_MONTH) != (cost_idr, int(account.remainder)):
            yield f"{org_id}: storage was charged {cost_idr}, and comes to {exact // GB_MONTH}"
        posted_idr, owed_idr = paid_idr.pop(org_id, 0), account.owed_idr
        if posted_idr + owed_idr != cost_idr:
            yield f"{org_id}: of {cost_idr} for storage, {posted_idr} is paid and {owed_idr} owed"
        found_bytes = stored_bytes.get(org_id, 0)
        if found_bytes != account.stored_bytes:
            yield f"{org_id}: is billed for {account.stored_bytes} bytes, and stores {found_bytes}"
        by_kind = allowances.of_org(tx, org_id)
        for kind, found_bytes in allowances.count_stored(tx, org_id).items():
            counted = by_kind[kind].stored_bytes
            if counted != found_bytes:
                yield f"{org_id}: {counted} bytes of {kind} are counted, and {found_bytes} stored"
    yield from (f"{org_id}: has paid for storage with no meter" for org_id in sorted(paid_idr))
