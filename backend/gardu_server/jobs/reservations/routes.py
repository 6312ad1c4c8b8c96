from functools import partial

from pydantic import Field

from gardu.models import Page, Reservation
from gardu.spec.fields import Input, Rupiah
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs.reservations import service

router = customer_router("reservations")
admin = admin_router()


class CancelIn(Input):
    refund_idr: Rupiah | None = Field(
        None, description="By default, the share of the price for the time that is left."
    )


@router.get("/reservations")
def list_reservations(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Reservation]:
    """Offers too, newest first."""
    with platform.read() as tx:
        return page(service.list_own(tx, caller, paging), Reservation)


@router.get("/reservations/{reservation_id}")
def get_reservation(
    reservation_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> Reservation:
    with platform.read() as tx:
        return service.get(tx, caller, reservation_id)


@router.post("/reservations/{reservation_id}/book")
def book_reservation(
    reservation_id: str, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Reservation:
    """Take the offer: the GPUs are set aside, and the wallet pays the price. Safe to repeat."""
    book = partial(service.book, caller=caller, reservation_id=reservation_id)
    return idempotency.run(Reservation, Input(), book, Permission.BOOK)


@admin.post("/orgs/{org_id}/reservations", status_code=201)
def offer_reservation(
    org_id: str, body: service.OfferIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Reservation:
    """Offer GPUs for a window, at a price. Nothing is held or charged until it is booked."""
    return idempotency.run(Reservation, body, lambda tx: service.offer(tx, caller, org_id, body))


@admin.get("/reservations")
def list_all_reservations(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Reservation]:
    with platform.read() as tx:
        return page(service.list_all(tx, caller, paging), Reservation)


@admin.post("/reservations/{reservation_id}/cancel")
def cancel_reservation(
    reservation_id: str,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
    body: CancelIn | None = None,
) -> Reservation:
    """Withdraw an offer, or end a reservation with a refund. Safe to repeat."""
    wanted = body or CancelIn()
    return idempotency.run(
        Reservation,
        wanted,
        lambda tx: service.cancel(tx, caller, reservation_id, wanted.refund_idr),
    )
