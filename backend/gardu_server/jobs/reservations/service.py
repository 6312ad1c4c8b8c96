"""An admin offers a reservation at a price; the organisation books it, and pays once."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field
from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Moment, Note, Rupiah, Seconds, Slug
from gardu_server.billing import ledger, quotas, wallets
from gardu_server.billing.chart import Kind
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.fleet import feasibility, inventory
from gardu_server.identity import audit, permissions
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped
from gardu_server.jobs.models import Reservation
from gardu_server.jobs.reservations import earning
from gardu_server.jobs.scheduling import booking, calendar
from gardu_server.notifications.events import Event

_NOUN = Message("jobs.noun_reservation")
_FURTHEST_START = timedelta(days=3 * 366)


class OfferIn(Input):
    price_idr: Rupiah = Field(description="For the whole window.")
    duration: Annotated[Seconds, Field(ge=1)]
    starts_at: Moment | None = Field(
        None, description="By default, when it is booked. With no zone, in the operator's."
    )
    gpu_type: Slug | None = None
    nodes: Annotated[Count, Field(ge=1, le=4096)] = 1
    gpus_per_node: Annotated[Count, Field(ge=1, le=1024)] | None = Field(
        None, description="Leave it out for dedicated machines."
    )
    region: Slug | None = None
    note: Note = ""


def offer(tx: Tx, caller: Caller, org_id: str, terms: OfferIn) -> answers.Reservation:
    """An offer holds no GPUs, but one that could not be booked now is refused."""
    lock_org(tx, permissions.org_for_admin(tx, caller, org_id))
    wanted = terms.gpu_type, terms.nodes, terms.gpus_per_node, terms.region
    shape = feasibility.check(tx, org_id, feasibility.ShapeRequest(*wanted))
    starts_at = terms.starts_at
    if starts_at:
        starts_at = starts_at.replace(tzinfo=starts_at.tzinfo or tx.settings.time_zone)
        if starts_at < tx.now:
            raise Invalid("starts_at", Message("jobs.start_in_past"))
        if starts_at > tx.now + _FURTHEST_START:
            raise Invalid("starts_at", Message("jobs.start_too_far"))
    offered = Reservation(
        id=new_id("res"),
        org_id=org_id,
        gpu_type=shape.gpu_type,
        region=shape.region,
        nodes=shape.nodes,
        gpus_per_node=shape.gpus_per_node,
        is_dedicated=terms.gpus_per_node is None,
        duration_seconds=terms.duration,
        starts_at=starts_at and starts_at.astimezone(tx.now.tzinfo),
        price_idr=terms.price_idr,
        refunded_idr=0,
        note=terms.note,
        devices_by_node={},
        created_at=tx.now,
    )
    window = _window(tx, offered)
    offered.ends_at = starts_at and window[1]
    _check_quota(tx, offered)
    booking.choose(tx, offered, window)
    tx.add(offered)
    _record(tx, caller, "offered", offered, price_idr=offered.price_idr)
    return _view(tx, offered)


def book(tx: Tx, caller: Caller, reservation_id: str) -> answers.Reservation:
    org_id = caller.require(Permission.BOOK)
    lock_org(tx, org_id)
    found = get_scoped(tx, Reservation, org_id, _NOUN, id=reservation_id)
    if found.booked_at:
        return _view(tx, found)
    if _state(tx, found) != "offered":
        raise Conflict(Message("jobs.offer_gone"))
    _check_quota(tx, found)
    wallet_idr = wallets.available_for_new_idr(tx, org_id)
    if wallet_idr < found.price_idr:
        raise InsufficientFunds(
            Message("jobs.price_over_wallet", price_idr=found.price_idr, wallet_idr=wallet_idr)
        )
    window = _window(tx, found)
    found.devices_by_node = booking.choose(tx, found, window)
    found.starts_at, found.ends_at = window
    found.booked_at = tx.now
    found.region = inventory.region_of(tx, next(iter(found.devices_by_node)))
    if found.price_idr:
        cause = f"{Kind.RESERVATION}:{found.id}"
        wallets.charge(tx, org_id, Kind.RESERVATION, found.price_idr, cause, note=_note(found))
    _record(tx, caller, "booked", found, amount_idr=found.price_idr)
    return _view(tx, found)


def cancel(
    tx: Tx, caller: Caller, reservation_id: str, refund_idr: int | None
) -> answers.Reservation:
    """Withdraw an offer or end a reservation. Even one that is over can be refunded, once."""
    caller.require_admin()
    found = permissions.get_locked(tx, Reservation, _NOUN, reservation_id)
    if found.cancelled_at:
        if refund_idr not in (None, found.refunded_idr):
            raise Conflict(Message("jobs.already_cancelled", refunded_idr=found.refunded_idr))
        return _view(tx, found)
    paid_idr = found.price_idr if found.booked_at else 0
    if refund_idr is None:
        refund_idr = paid_idr and earning.share_left_idr(found, _window(tx, found)[1], tx.now)
    if refund_idr > paid_idr:
        raise Invalid("refund_idr", Message("jobs.refund_too_large", paid_idr=paid_idr))
    found.cancelled_at, found.refunded_idr = tx.now, refund_idr
    if refund_idr:
        _refund(tx, found)
    _record(tx, caller, "cancelled", found, refund_idr=refund_idr)
    return _view(tx, found)


def get(tx: Tx, caller: Caller, reservation_id: str) -> answers.Reservation:
    org_id = caller.require(Permission.SEE_ACCOUNT)
    return _view(tx, get_scoped(tx, Reservation, org_id, _NOUN, id=reservation_id))


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Reservation]:
    query = scoped(Reservation, caller.require(Permission.SEE_ACCOUNT))
    rows = paginate(tx, query, Reservation.id, paging, newest_first=True)
    return Rows(_views(tx, rows.items), rows.next_cursor)


def list_all(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Reservation]:
    caller.require_admin()
    rows = paginate(tx, select(Reservation), Reservation.id, paging, newest_first=True)
    return Rows(_views(tx, rows.items), rows.next_cursor)


def live_ids(tx: Tx, org_id: str) -> list[str]:
    return [found.id for found in calendar.live(tx) if found.org_id == org_id]


def booked_from(tx: Tx) -> dict[str, datetime]:
    """When each booked node's first reservation begins."""
    starts = [(_window(tx, r)[0], id_) for r in calendar.live(tx) for id_ in r.devices_by_node]
    return {node_id: start for start, node_id in sorted(starts, reverse=True)}


def _window(tx: Tx, found: Reservation) -> tuple[datetime, datetime]:
    starts_at = found.starts_at or tx.now
    return starts_at, starts_at + timedelta(seconds=found.duration_seconds)


def _check_quota(tx: Tx, wanted: Reservation) -> None:
    gpus, most = wanted.nodes * wanted.gpus_per_node, quotas.limits_of(tx, wanted.org_id).max_gpus
    if most is not None and gpus > most:
        raise QuotaExceeded(Message("jobs.reservation_over_quota", gpus=gpus, most=most))


def _note(found: Reservation) -> str:
    return f"{found.id}: {found.nodes} × {found.gpus_per_node} {found.gpu_type}"


def _refund(tx: Tx, found: Reservation) -> None:
    org_id, amount_idr, kind = found.org_id, found.refunded_idr, Kind.RESERVATION_REFUND
    charge = ledger.find(tx, f"{Kind.RESERVATION}:{found.id}")
    paid_idr = min(amount_idr, charge.amount_idr - charge.promo_idr if charge else 0)
    cause = f"{kind}:{found.id}"
    wallets.receive(tx, org_id, kind, amount_idr, cause, paid_idr=paid_idr, note=_note(found))
    facts = {"amount_idr": amount_idr, "subject_id": found.id, "cause": "reservation_cancelled"}
    wallets.announce(tx, org_id, Event.WALLET_REFUNDED, **facts)


def _record(tx: Tx, caller: Caller, action: str, found: Reservation, **details: int) -> None:
    audit.record(tx, caller.actor, f"reservation.{action}", found.org_id, found.id, **details)
    tx.wake(bus.SCHEDULER)


def _state(tx: Tx, found: Reservation) -> answers.ReservationState:
    starts_at, ends_at = _window(tx, found)
    if found.cancelled_at:
        return "cancelled"
    if not found.booked_at:
        return "ended" if found.starts_at and starts_at < tx.now else "offered"
    if tx.now < starts_at:
        return "booked"
    return "active" if tx.now < ends_at else "ended"


def _view(tx: Tx, found: Reservation) -> answers.Reservation:
    return _views(tx, [found])[0]


def _views(tx: Tx, found: Sequence[Reservation]) -> list[answers.Reservation]:
    names = inventory.names_of(tx, {id_ for one in found for id_ in one.devices_by_node})
    views = []
    for one in found:
        fields = vars(one) | {"state": _state(tx, one), "duration": one.duration_seconds}
        fields["node_names"] = sorted(names[id_] for id_ in one.devices_by_node)
        views.append(answers.Reservation.model_validate(fields))
    return views
