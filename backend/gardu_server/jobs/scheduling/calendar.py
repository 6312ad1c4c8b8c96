"""The reservations that are booked and have not ended."""

from collections.abc import Sequence

from sqlalchemy import bindparam, select

from gardu.messages import Message
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.topology import Fleet, Shape
from gardu_server.identity.permissions import scoped
from gardu_server.jobs.models import Reservation
from gardu_server.jobs.scheduling.policy import snapshot

_LIVE = (
    select(Reservation)
    .where(Reservation.booked_at.is_not(None), Reservation.cancelled_at.is_(None))
    .where(Reservation.ends_at > bindparam("now"))
    .order_by(Reservation.id)
)


def live(tx: Tx) -> Sequence[Reservation]:
    return tx.scalars(_LIVE, {"now": tx.now}).all()


def fleet_and_bookings(tx: Tx) -> tuple[Fleet, list[snapshot.Reservation]]:
    found = live(tx)
    fleet = inventory.usable(tx, {node_id for one in found for node_id in one.devices_by_node})
    return fleet, on_fleet(found, fleet)


def on_fleet(found: Sequence[Reservation], fleet: Fleet) -> list[snapshot.Reservation]:
    """As the scheduler sees them."""
    result = []
    for booked in found:
        if booked.starts_at and booked.ends_at:
            located = [fleet.locate(*node) for node in booked.devices_by_node.items()]
            allocation, missing = tuple(filter(None, located)), None
            if len(allocation) < len(located):
                missing = Shape(booked.gpu_type, 1, booked.gpus_per_node, booked.region)
            window_s = booked.starts_at.timestamp(), booked.ends_at.timestamp()
            result.append(
                snapshot.Reservation(booked.id, booked.org_id, *window_s, allocation, missing)
            )
    return result


def named_by(tx: Tx, org_id: str, spec: JobSpec) -> Reservation:
    """The reservation that a job names, if it could ever run there."""
    booked = tx.scalar(scoped(Reservation, org_id).filter_by(id=spec.reservation))
    if booked is None:
        raise Invalid("reservation", Message("jobs.reservation_unknown"))
    if booked not in live(tx):
        if booked.booked_at or booked.cancelled_at:
            raise Invalid("reservation", Message("jobs.reservation_over"))
        raise Invalid("reservation", Message("jobs.reservation_not_booked"))
    if not _holds(booked, spec):
        shape = Shape(booked.gpu_type, booked.nodes, booked.gpus_per_node)
        message = Message("jobs.reservation_too_small", shape=str(shape), region=booked.region)
        raise Invalid("reservation", message, code="unschedulable")
    return booked


def could_hold(tx: Tx, org_id: str, spec: JobSpec) -> bool:
    return any(booked.org_id == org_id and _holds(booked, spec) for booked in live(tx))


def _holds(booked: Reservation, spec: JobSpec) -> bool:
    return (
        spec.gpu_type in (None, booked.gpu_type)
        and spec.region in (None, booked.region)
        and spec.nodes <= booked.nodes
        and spec.gpus_per_node <= booked.gpus_per_node
    )
