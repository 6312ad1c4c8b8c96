"""Chooses a reservation's GPUs, under one lock, so that none is booked twice."""

from dataclasses import dataclass
from datetime import datetime

from gardu.messages import Message
from gardu_server.core import leases
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import inventory
from gardu_server.fleet.topology import Fleet, Shape, mask_of, numbers_in
from gardu_server.identity import audit
from gardu_server.jobs.models import Reservation
from gardu_server.jobs.scheduling import calendar, job_reader
from gardu_server.jobs.scheduling.policy import availability
from gardu_server.jobs.scheduling.policy.snapshot import Reservation as Booked
from gardu_server.jobs.scheduling.policy.snapshot import Running


@dataclass(frozen=True)
class _Capacity:
    fleet: Fleet
    running: list[Running]
    booked: list[Booked]

    @classmethod
    def read(cls, tx: Tx) -> "_Capacity":
        fleet, booked = calendar.fleet_and_bookings(tx)
        running, _ = job_reader.running(tx, fleet, {found.id: found.end_s for found in booked})
        return cls(fleet, running, booked)

    def find(
        self, wanted: Reservation, nodes: int, window: tuple[datetime, datetime], hosts: int = -1
    ) -> dict[str, list[int]]:
        fleet = self.fleet
        if wanted.is_dedicated:
            hosts &= mask_of(n for n, h in enumerate(fleet.hosts) if h.gpus == wanted.gpus_per_node)
        shape = Shape(wanted.gpu_type, nodes, wanted.gpus_per_node, wanted.region)
        start_s, end_s = (moment.timestamp() for moment in window)
        allocation = availability.find_for_window(
            fleet, shape, hosts, start_s, end_s, self.running, self.booked
        )
        return {fleet.hosts[host].id: numbers_in(gpus) for host, gpus in allocation}


def choose(tx: Tx, wanted: Reservation, window: tuple[datetime, datetime]) -> dict[str, list[int]]:
    """GPUs that are certain to be free for the whole window."""
    leases.lock(tx, "reservations")
    if devices_by_node := _Capacity.read(tx).find(wanted, wanted.nodes, window):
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
    if not lost_ids:
        return None
    capacity = _Capacity.read(tx)
    for found in live:
        lost = sorted(lost_ids & found.devices_by_node.keys())
        kept = [
            capacity.fleet.number_of.get(id_) for id_ in found.devices_by_node if id_ not in lost
        ]
        if lost and found.starts_at and found.ends_at and None not in kept:
            others = capacity.fleet.beside(host for host in kept if host is not None)
            window = max(found.starts_at, tx.now), found.ends_at
            if new := capacity.find(found, 1, window, others):
                return found, lost[0], new
    return None
