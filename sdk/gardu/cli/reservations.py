"""Commands for reservations: the customer's, and the admin's."""

from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import GpuType, Note, OrgId, connect
from gardu.cli.output import AsJson, print_json, show_list
from gardu.models import Reservation
from gardu.parsing import parse_idr
from gardu.units import format_seconds

app = typer.Typer(no_args_is_help=True, help="GPUs and machines booked for a window.")
admin = typer.Typer(no_args_is_help=True, help="Offer and cancel reservations.")
ReservationId = Annotated[str, Argument(metavar="RESERVATION", help="The reservation's id.")]


def _show_all(found: Iterable[Reservation], as_json: bool) -> None:
    show_list(
        found,
        as_json,
        "id org_id state gpus from=start until price_idr refunded_idr note",
        gpus=lambda r: f"{r.nodes}×{r.gpus_per_node} {r.gpu_type}{', dedicated' * r.is_dedicated}",
        start=lambda r: r.starts_at or "when booked",
        until=lambda r: r.ends_at or f"{format_seconds(r.duration)} later",
        refunded_idr=lambda r: r.refunded_idr or None,
        note=lambda r: r.note or None,
    )


def _show(found: Reservation, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        _show_all([found], as_json)


@app.command("ls")
def list_own(as_json: AsJson = False) -> None:
    """List reservations, and offers of one."""
    _show_all(connect().reservations(), as_json)


@app.command()
def book(reservation_id: ReservationId, as_json: AsJson = False) -> None:
    """Take an offer, and pay its whole price."""
    _show(connect().book_reservation(reservation_id), as_json)


@admin.command("ls")
def list_all(as_json: AsJson = False) -> None:
    """List every organisation's reservations and offers."""
    _show_all(connect().admin.reservations(), as_json)


@admin.command()
def offer(
    org_id: OrgId,
    price: Annotated[str, Option(help="The price of the whole window, such as 25jt.")],
    duration: Annotated[str, Option(help="The window's length, such as 12h or 30d.")],
    start: Annotated[
        str | None,
        Option(help="When it starts, such as '2027-01-31 09:00'. By default, when it is booked."),
    ] = None,
    nodes: Annotated[int, Option(help="How many nodes.")] = 1,
    gpus: Annotated[
        int | None, Option(help="GPUs on each node. Without it, whole dedicated machines.")
    ] = None,
    gpu_type: GpuType = None,
    region: Annotated[str | None, Option(help="The region that the GPUs are in.")] = None,
    note: Note = "",
    as_json: AsJson = False,
) -> None:
    """Offer an organisation GPUs for a window, at a price."""
    price_idr = parse_idr(price)
    offered = connect().admin.offer_reservation(
        org_id,
        price_idr=price_idr,
        duration=duration,
        starts_at=start,
        gpu_type=gpu_type,
        nodes=nodes,
        gpus_per_node=gpus,
        region=region,
        note=note,
    )
    _show(offered, as_json)


@admin.command()
def cancel(
    reservation_id: ReservationId,
    refund: Annotated[
        str | None,
        Option(help="The amount to refund. By default, the share for the time that is left."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Withdraw an offer, or end a reservation."""
    refund_idr = None if refund is None else parse_idr(refund)
    _show(connect().admin.cancel_reservation(reservation_id, refund_idr=refund_idr), as_json)
