"""Fits jobs with no GPU into what the plan for the GPUs leaves, and stops those in its way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush

from gardu_server.fleet import spare
from gardu_server.fleet.spare import Room
from gardu_server.fleet.topology import Shape, mask_of, numbers_in
from gardu_server.jobs.scheduling.policy.allowances import Allowances
from gardu_server.jobs.scheduling.policy.decisions import Placement, Plan, StopReason, WaitReason
from gardu_server.jobs.scheduling.policy.neighbours import Earmark, Neighbours
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Request, Running, Snapshot

_SHORTEST_RUN_S = 600  # Nothing is lent that is expected to be needed back sooner.
_PATIENCE_S = 600  # After this wait, smaller jobs stop taking the room that a job needs.
_HANDOVER_S = 60  # Other organisations leave a reservation's machines this long before it begins.


def add_to_plan(
    snapshot: Snapshot,
    plan: Plan,
    allowances: Allowances,
    running: Sequence[Running],
    queue: Sequence[Request],
) -> None:
    """The snapshot and the plan are of the jobs with GPUs; the last two, of those with none."""
    leftovers = _Leftovers(snapshot, plan, running)
    arriving = {(p.job.org_id, host) for p in plan.places for host, _ in p.allocation}
    for run in leftovers.in_the_way():
        is_for_own = any((run.org_id, host) in arriving for host, _ in run.allocation)
        plan.stops[run.job_id] = StopReason.GIVES_WAY_TO_OWN if is_for_own else StopReason.GIVES_WAY
    _await_handovers(snapshot, plan, running)
    millicpus_in_use = Counter[str]()
    for run in running:
        millicpus_in_use[run.org_id] += run.quota_millicpus
    for job in _in_turns(queue, millicpus_in_use):
        reason = allowances.obstacle(job, False)
        if reason is None and allowances.would_delay_its_own(job, False):
            reason = WaitReason.EARLIER_JOB
        if reason := reason or leftovers.offer(job):
            plan.waits.append((job, reason))
        else:
            allowances.spend(job, False)
            millicpus_in_use[job.org_id] += job.shape.quota_millicpus


def _await_handovers(snapshot: Snapshot, plan: Plan, running: Iterable[Running]) -> None:
    """A machine for one organisation is the only place where a job must see another off first."""
    there, kept, delayed = Neighbours(snapshot.fleet, running), [], []
    for place in plan.places:
        if mask_of(host for host, _ in place.allocation) & there.contested_for(place.job.org_id):
            delayed.append((place.job, WaitReason.MAKING_ROOM))
            plan.starts_s[place.job.job_id] = snapshot.now_s
        else:
            kept.append(place)
    plan.places, plan.waits = kept, delayed + plan.waits


def _in_turns(queue: Iterable[Request], millicpus_in_use: Counter[str]) -> Iterator[Request]:
    """Each turn goes to the organisation that uses least, as the caller counts between turns."""
    by_org = defaultdict(list)
    for job in sorted(queue, key=lambda j: (not j.is_restarting, -j.priority, j.waiting_since_s)):
        by_org[job.org_id].append(job)

    def turn(org_id: str, place: int) -> tuple[int, float, str, int]:
        return millicpus_in_use[org_id], by_org[org_id][place].waiting_since_s, org_id, place

    turns = [turn(org_id, 0) for org_id in by_org]
    heapify(turns)
    while turns:
        *_, org_id, place = heappop(turns)
        yield by_org[org_id][place]
        if place + 1 < len(by_org[org_id]):
            heappush(turns, turn(org_id, place + 1))


def _asked(one: Running | Shape) -> Room:
    return Room.asked(one.millicpus, one.memory_mib)


class _Leftovers:
    """What the jobs with GPUs leave of each host, running or just placed."""

    def __init__(self, snapshot: Snapshot, plan: Plan, running: Sequence[Running]) -> None:
        self._snapshot, self._plan = snapshot, plan
        self._fleet, self._now_s = fleet, now_s = snapshot.fleet, snapshot.now_s
        self._running = running
        placed = [job.started(now_s, gpus, inside) for job, gpus, inside in plan.places]
        self._with_gpus = [*snapshot.running, *placed]
        self._left = [spare.whole(host) for host in fleet.hosts]
        for run in self._with_gpus:
            for host, gpus in run.footprint:
                if gpus and run.is_exclusive:
                    self._left[host] = Room(0, 0)
                elif gpus:
                    asks = gpus.bit_count(), run.millicpus, run.memory_mib
                    taken = spare.taken_by(fleet.hosts[host], *asks)
                    self._left[host] = self._left[host].less([taken])
        self._on_host: dict[int, list[Running]] = defaultdict(list)
        for run in running:
            for host, _ in run.allocation:
                self._on_host[host].append(run)
        booked = self._booked_within(_SHORTEST_RUN_S)
        self._neighbours = Neighbours(
            fleet, [*self._with_gpus, *snapshot.strays, *running, *booked], counts_resources=False
        )
        self._dedicated = self._dedicated_to(booked)
        self._wanted, self._awaited_by = self._wanted_soon(booked)
        self._kept = 0  # Hosts that are emptying for a job which has waited long.
        self._misfits: dict[tuple[Shape, str, bool], WaitReason] = {}

    def in_the_way(self) -> Iterator[Running]:
        """Those that must give way. The earliest stay, so one that began on the spare keeps it."""
        booked = self._booked_within(_HANDOVER_S)
        others = Neighbours(self._fleet, [*self._with_gpus, *booked], counts_resources=False)
        dedicated, left = self._dedicated_to(booked), list(self._left)
        for run in sorted(self._running, key=lambda run: (run.is_stopping, run.started_s)):
            hosts = [host for host, _ in run.allocation]
            closed = others.contested_for(run.org_id) | _of_others(dedicated, run.org_id)
            is_unwelcome = mask_of(host for host, _ in run.footprint) & closed
            if is_unwelcome or not all(left[host].holds(_asked(run)) for host in hosts):
                yield run
            else:
                for host in hosts:
                    left[host] = left[host].less([_asked(run)])

    def offer(self, job: Request) -> WaitReason | None:
        """Place the job, or say why it waits."""
        is_overdue = job.waiting_since_s <= self._now_s - _PATIENCE_S
        kind = job.shape, job.org_id, is_overdue
        if kind in self._misfits:  # Room only gets less during a pass.
            return self._misfits[kind]
        fleet, shape, org_id = self._fleet, job.shape, job.org_id
        area = spare.area(fleet, shape)
        closed = self._neighbours.closed_to(org_id) | _of_others(self._awaited_by, org_id)
        hosts = area & ~closed & ~_of_others(self._dedicated, org_id) & ~self._kept
        if gang := self._gang(job, hosts):
            allocation = tuple((host, 0) for host in gang)
            run = job.started(self._now_s, allocation)
            self._neighbours.add(run)
            for host in gang:
                self._on_host[host].append(run)
            self._plan.places.append(Placement(job, allocation))
            return None
        if is_overdue and not self._kept:
            self._keep_hosts_for(shape, hosts)
        reason = WaitReason.SPARE
        if not spare.gang(fleet, shape, area):
            reason = WaitReason.NO_NETWORK if shape.needs_network else reason
        elif not spare.gang(fleet, shape, area & ~fleet.closed_to(org_id)):
            reason = WaitReason.FIRST_ORG
        elif not spare.gang(fleet, shape, area & ~closed):
            reason = WaitReason.OTHER_ORG
        self._misfits[kind] = reason
        return reason

    def _gang(self, job: Request, hosts: int) -> list[int]:
        """If it can, on what is set aside, where it never has to give way."""
        fleet, asked = self._fleet, _asked(job.shape)
        fitting = safe = 0
        for host in numbers_in(hosts):
            taken = [_asked(run) for run in self._on_host[host]]
            fitting |= self._on_offer(host).less(taken).holds(asked) << host
            safe |= spare.set_aside(fleet.hosts[host]).less(taken).holds(asked) << host

        def choose(among: int, count: int) -> list[int]:
            # Of equal hosts, jobs with GPUs take the first, so the last are left longest.
            def rank(host: int) -> tuple[int, int, int]:
                return fleet.cold >> host & 1, ~job.hosts_with_data >> host & 1, -host

            return sorted(sorted(numbers_in(among), key=rank)[:count])

        trusted = fitting & ~job.suspect_hosts
        for candidates in (trusted & safe, trusted, fitting):
            if gang := spare.gang(fleet, job.shape, candidates, choose):
                return gang
        return []

    def _on_offer(self, host: int) -> Room:
        if self._wanted >> host & 1:
            return Room(*map(min, self._left[host], spare.set_aside(self._fleet.hosts[host])))
        return self._left[host]

    def _keep_hosts_for(self, shape: Shape, hosts: int) -> None:
        """Only behind jobs that have a limit, since any other may never end."""
        roomy = 0
        for host in numbers_in(hosts):
            lasting = [_asked(run) for run in self._on_host[host] if run.ends_by_s == UNKNOWN]
            roomy |= self._on_offer(host).less(lasting).holds(_asked(shape)) << host
        self._kept = mask_of(spare.gang(self._fleet, shape, roomy))

    def _wanted_soon(self, booked: Iterable[Earmark]) -> tuple[int, dict[str, int]]:
        """The hosts whose idle GPUs are about to be used, and the machines that others wait for."""
        fleet, plan = self._fleet, self._plan
        wanted = mask_of(host for earmark in booked for host, _ in earmark.allocation)
        awaited_by: dict[str, int] = defaultdict(int)
        for job, reason in plan.waits:
            is_soon = plan.starts_s.get(job.job_id, UNKNOWN) < self._now_s + _SHORTEST_RUN_S
            if is_soon and job.job_id not in plan.guessed:
                wanted |= fleet.area(job.shape)
            if reason in (WaitReason.OTHER_ORG, WaitReason.MAKING_ROOM):
                awaited_by[job.org_id] |= fleet.area(job.shape) & fleet.for_one_org
        for org_id, hosts in awaited_by.items():
            awaited_by[org_id] = sum({fleet.machine_of[host] for host in numbers_in(hosts)})
        return wanted, awaited_by

    def _booked_within(self, seconds: float) -> list[Earmark]:
        return [
            Earmark(found.start_s, found.end_s, found.allocation, found.org_id)
            for found in self._snapshot.reservations
            if found.start_s <= self._now_s + seconds
        ]

    def _dedicated_to(self, booked: Iterable[Earmark]) -> dict[str, int]:
        """By organisation, the hosts of which it has reserved every GPU."""
        found: dict[str, int] = defaultdict(int)
        for earmark in booked:
            for host, gpus in earmark.allocation:
                found[earmark.org_id] |= (gpus == self._fleet.all_gpus[host]) << host
        return found


def _of_others(hosts_by_org: dict[str, int], org_id: str) -> int:
    found = 0
    for other_id, hosts in hosts_by_org.items():
        if other_id != org_id:
            found |= hosts
    return found
