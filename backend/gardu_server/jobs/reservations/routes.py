from pydantic import Field

from gardu.models import Page, Reservation
from gardu.spec.fields import Input, Rupiah
from gardu_server.http.idempotency import IdempotencyKey
from gardu_server.http.routing import Paged, Server, page
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs.reservations import service

router = customer_router("reservations")
admin = admin_router()


class CancelIn(Input):
    refund_idr: Rupiah | None = Field(
        None, description="By default, the share of the price for the time that is left."
    )


@router.get("/reservations")
def list_reservations(server: Server, caller: CurrentCaller, window: Paged) -> Page[Reservation]:
    """Offers too, newest first."""
    with server.read() as tx:
        return page(service.list_own(tx, caller, window), Reservation)


@router.get("/reservations/{reservation_id}")
def get_reservation(reservation_id: str, server: Server, caller: CurrentCaller) -> Reservation:
    with server.read() as tx:
        return service.get(tx, caller, reservation_id)


@router.post("/reservations/{reservation_id}/book")
def book_reservation(
    reservation_id: str, caller: CurrentCaller, once: IdempotencyKey
) -> Reservation:
    """Take the offer: the GPUs are set aside, and the wallet pays the price. Safe to repeat."""
    return once.run(
        Reservation, Input(), lambda tx: service.book(tx, caller, reservation_id), Permission.BOOK
    )


@admin.post("/orgs/{org_id}/reservations", status_code=201)
def offer_reservation(
    org_id: str, body: service.OfferIn, caller: CurrentCaller, once: IdempotencyKey
) -> Reservation:
    """Offer GPUs for a window, at a price. Nothing is held or charged until it is booked."""
    return once.run(Reservation, body, lambda tx: service.offer(tx, caller, org_id, body))


@admin.get("/reservations")
def list_all_reservations(
    server: Server, caller: CurrentCaller, window: Paged
) -> Page[Reservation]:
    with server.read() as tx:
        return page(service.list_all(tx, caller, window), Reservation)


@admin.post("/reservations/{reservation_id}/cancel")
def cancel_reservation(
    reservation_id: str, caller: CurrentCaller, once: IdempotencyKey, body: CancelIn | None = None
) -> Reservation:
    """Withdraw an offer, or end a reservation with a refund. Safe to repeat."""
    wanted = body or CancelIn()
    return once.run(
        Reservation,
        wanted,
        lambda tx: service.cancel(tx, caller, reservation_id, wanted.refund_idr),
    )
