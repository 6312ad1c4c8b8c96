"""The order of the queue: restarts, promises, fair share, age and size."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Account, Request, Snapshot

_ASSUMED_LIMIT_S = 86400  # Of a job that has none.
_LIMIT_OFFSET_S = 60  # So that a limit of one second buys no better place than one of ten.
_HALVINGS_FOR_WHOLE_FLEET = 10

# The classes of the queue, first to last. A job is owed if it lies within its organisation's share.
_RESTARTING, _PROMISED, _OWED_AND_AGED, _OWED, _AGED, _OTHER = range(6)
_IF_OWED = {_AGED: _OWED_AND_AGED, _OTHER: _OWED}
_Entry = tuple[int, float, Request]  # Its class, and its rank within that.
_RANK = itemgetter(0, 1)


def in_order(snapshot: Snapshot, jobs: Iterable[Request]) -> list[Request]:
    """On-demand jobs, then spot jobs. Equals keep the order in which they are given."""
    queues: dict[Account, list[Request]] = defaultdict(list)
    for job in jobs:
        queues[job.org_id, job.shape.gpu_type, job.is_spot].append(job)
    in_use: dict[Account, int] = dict.fromkeys(queues, 0)
    for run in snapshot.running if len(queues) > 1 else ():
        if run.reservation_id is None:
            account = run.org_id, run.gpu_type, run.is_spot
            in_use[account] = in_use.get(account, 0) + run.gpus
    sharers = Counter(account[1:] for account in in_use)
    tiers: tuple[list[_Entry], list[_Entry]] = [], []
    for account, queue in queues.items():
        _, gpu_type, is_spot = account
        fleet_gpus = snapshot.fleet.gpus_by_type[gpu_type] or 1
        share_gpus = fleet_gpus / sharers[gpu_type, is_spot]
        recent_gpus = snapshot.recent_gpus.get(account, 0)
        weight = math.exp2(-_HALVINGS_FOR_WHOLE_FLEET * min(1, recent_gpus / fleet_gpus))
        entries = _by_priority(_ranked(snapshot, queue, weight))
        if recent_gpus < share_gpus:
            _mark_owed(entries, share_gpus - in_use[account])
        tiers[is_spot].extend(entries)
    return [entry[2] for tier in tiers for entry in sorted(tier, key=_RANK)]


def _ranked(snapshot: Snapshot, jobs: list[Request], weight: float) -> list[_Entry]:
    now_s, aged_before_s = snapshot.now_s, snapshot.now_s - snapshot.ageing_s
    entries: list[_Entry] = []
    for job in jobs:
        since_s = job.waiting_since_s
        if job.is_restarting:
            entries.append((_RESTARTING, since_s, job))
        elif job.promise_rank:
            entries.append((_PROMISED, job.promise_rank, job))
        elif since_s <= aged_before_s:
            entries.append((_AGED, since_s, job))
        else:
            limit_s = _ASSUMED_LIMIT_S if job.limit_s == UNKNOWN else job.limit_s
            size = (limit_s + _LIMIT_OFFSET_S) * math.sqrt(job.shape.gpus)
            entries.append((_OTHER, -weight * (now_s - since_s + 1) / size, job))
    entries.sort(key=_RANK)
    return entries


def _by_priority(entries: list[_Entry]) -> list[_Entry]:
    """Put each job behind its organisation's more urgent ones, unless it is aged or restarting.

    Nothing moves forward, so a priority gains nothing against another organisation.
    """
    if len({job.priority for _, _, job in entries}) == 1:
        return entries
    lowered: list[_Entry] = []
    last = _RESTARTING, -math.inf
    entries.sort(key=lambda entry: -entry[2].priority)
    for _, level in groupby(entries, lambda entry: entry[2].priority):
        for kind, rank, job in level:
            is_behind = kind in (_PROMISED, _OTHER) and (kind, rank) < last
            lowered.append((*last, job) if is_behind else (kind, rank, job))
        last = max(last, _RANK(lowered[-1]))
    return sorted(lowered, key=_RANK)


def _mark_owed(entries: list[_Entry], owed_gpus: float) -> None:
    """However many jobs others queue, those that make up a light user's share go before them."""
    for place, (kind, rank, job) in enumerate(entries):
        if owed_gpus <= 0:
            return
        owed_gpus -= job.shape.gpus
        entries[place] = _IF_OWED.get(kind, kind), rank, job
