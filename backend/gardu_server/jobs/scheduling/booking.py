"""Chooses a reservation's GPUs, under one lock, so that none is booked twice."""

from datetime import datetime

from gardu.messages import Message
from gardu_server.core import leases
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.topology import Allocation, Shape, numbers_in
from gardu_server.identity import audit
from gardu_server.jobs.models import Reservation
from gardu_server.jobs.scheduling import calendar, snapshot_reader
from gardu_server.jobs.scheduling.policy.availability import FreeGpus
from gardu_server.jobs.scheduling.policy.neighbours import Earmark, Neighbours


def _find(
    tx: Tx, wanted: Reservation, window: tuple[datetime, datetime], beside: list[str] | None = None
) -> dict[str, list[int]]:
    """All of its nodes, or one more `beside` these. Spot jobs are displaced only if need be."""
    fleet, booked = calendar.fleet_and_bookings(tx)
    running, _ = snapshot_reader.running_jobs(tx, fleet, booked)
    if not fleet.number_of.keys() >= set(beside or ()):
        return {}
    hosts = fleet.beside(fleet.number_of[node_id] for node_id in beside or ())
    if wanted.is_dedicated:
        hosts &= fleet.hosts_by_size.get(wanted.gpus_per_node, 0)
    allowed = {host: gpus if hosts >> host & 1 else 0 for host, gpus in fleet.all_gpus.items()}
    free = FreeGpus(fleet, allowed, Neighbours(fleet))
    start_s, end_s = (moment.timestamp() for moment in window)
    for other in booked:
        if other.start_s < end_s and start_s < other.end_s:
            free.take(Earmark(other.start_s, other.end_s, other.allocation, other.org_id))
    nodes = wanted.nodes if beside is None else 1
    shape = Shape(wanted.gpu_type, nodes, wanted.gpus_per_node, wanted.region)
    allocation: Allocation = ()
    for is_spot in (False, True):
        for run in running:
            if run.is_spot == is_spot and run.ends_by_s > start_s:
                free.take(run)
        allocation = free.find(wanted.org_id, shape) or allocation
    return {fleet.hosts[host].id: numbers_in(gpus) for host, gpus in allocation}


def choose(tx: Tx, wanted: Reservation, window: tuple[datetime, datetime]) -> dict[str, list[int]]:
    """GPUs that are certain to be free for the whole window."""
    leases.lock(tx, "reservations")
    if devices_by_node := _find(tx, wanted, window):
        return devices_by_node
    shape = Shape(wanted.gpu_type, wanted.nodes, wanted.gpus_per_node)
    raise Conflict(Message("jobs.window_not_free", shape=str(shape)), code="no_capacity")


def replace_lost_nodes(platform: Platform) -> bool:
    """Move reservations off nodes that are out of service, where others can take their share."""
    with platform.read() as tx:
        if _next_move(tx) is None:
            return False
    with platform.write() as tx:
        leases.lock(tx, "reservations")
        while move := _next_move(tx):
            found, old_id, new = move
            kept = {id_: d for id_, d in found.devices_by_node.items() if id_ != old_id}
            found.devices_by_node = kept | new
            names = inventory.names_of(tx, [old_id, *new])
            moved = {"before": names.pop(old_id), "after": names.popitem()[1]}
            audit.record(tx, "system", "reservation.moved", found.org_id, found.id, **moved)
    return True


def _next_move(tx: Tx) -> tuple[Reservation, str, dict[str, list[int]]] | None:
    live = calendar.live(tx)
    node_ids = {node_id for found in live for node_id in found.devices_by_node}
    lost_ids = inventory.out_of_service(tx, node_ids) if node_ids else set()
    for found in live:
        lost = sorted(lost_ids & found.devices_by_node.keys())
        if lost and found.starts_at and found.ends_at:
            kept = [node_id for node_id in found.devices_by_node if node_id not in lost]
            if new := _find(tx, found, (max(found.starts_at, tx.now), found.ends_at), kept):
                return found, lost[0], new
    return None
