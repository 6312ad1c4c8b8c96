"""A power budget, as the GPUs of a pool that are on offer.

To the rest of the scheduler the pool is simply that much smaller, so promises, reservations and
preemption all respect the budget without knowing of it.
"""

from collections.abc import Collection, Mapping, Sequence

from gardu_server.fleet.topology import Host


def within(
    hosts: Sequence[Host], gpus: int, claimed: Mapping[str, int], booked_ids: Collection[str]
) -> list[Host]:
    """The hosts, cut down so that no more than `gpus` work even if every offered one is taken."""
    left = gpus - sum(mask.bit_count() for mask in claimed.values())
    offered = {}
    by_priority = sorted(
        hosts, key=lambda h: (h.id not in booked_ids, h.id not in claimed, h.is_cold)
    )
    for host in by_priority:
        count, claimed_mask = 0, claimed.get(host.id, 0)
        for device in range(host.gpus):
            if not claimed_mask >> device & 1:
                if left <= 0:
                    break
                left -= 1
            count += 1
        offered[host.id] = host._replace(gpus=count, is_partial=count < host.gpus)
    return [offered[host.id] for host in hosts if offered[host.id].gpus]
