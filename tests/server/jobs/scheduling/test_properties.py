"""What holds of every plan, on seeded random fleets and queues."""

import copy
import random
from collections import Counter
from dataclasses import replace

import pytest

from gardu_server.fleet.topology import Fleet
from gardu_server.jobs.scheduling.policy.decisions import StopReason, WaitReason
from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Allowance
from gardu_server.jobs.scheduling.simulator.replay import Cluster, TraceJob, replay
from tests.support.snapshots import DAY, HOUR, NOW, booked, hosts, job, run, snapshot

PAIRS = ((0b0011, 0b1100), (), ())


def random_snapshot(seed):
    """With an odd seed, jobs ask for processors and memory, and some hosts lack protections."""
    taken = snapshot_of_gpus(seed)
    if seed % 2 == 0:
        return taken
    pick = random.Random(-seed).choice
    machines = [None, None, frozenset("a"), frozenset("a"), frozenset("b")]
    fleet = [
        host._replace(
            millicpus=8000,
            memory_mib=pick([4000, 8000]),
            machine=pick(machines),
            has_gang_network=pick([True, True, False]),
        )
        for host in taken.fleet.hosts
    ]
    running = [
        found._replace(org_id=pick("xy"), millicpus=pick([None, None, 500, 3500]))
        for found in taken.running
    ]
    asks = [{}, {}, {"millicpus": 500}, {"millicpus": 5000}, {"memory_mib": 3000}]
    queue = [found._replace(shape=found.shape._replace(**pick(asks))) for found in taken.queue]
    return replace(taken, fleet=Fleet(fleet), running=running, queue=queue)


def snapshot_of_gpus(seed):
    chance = random.Random(seed)
    pick = chance.choice
    fleet, running, reservations = [], [], []
    for host in range(chance.randint(1, 9)):
        fleet += hosts(
            1,
            gpus=4,
            gpu_type=pick(["h200"] * 7 + ["l4"]),
            region=pick(["jakarta"] * 5 + ["batam"]),
            fabric=pick([None] * 5 + ["b"]),
            leaf=pick([None, "a", "b"]),
            nvlink_domain=pick([None, "a"]),
            links=pick([(), PAIRS]),
        )
        if chance.random() < 0.2:
            found = booked({host: range(pick([2, 4]))}, pick("xy"), pick([-1, 20, HOUR]), 2 * HOUR)
            reservations.append(found._replace(id=f"res{host}"))
        for devices in pick([[], [[0]], [[0, 1, 2, 3]], [[0], [1, 2]], [[1], [3]]]):
            fields = {"is_spot": chance.random() < 0.4, "is_stopping": chance.random() < 0.1}
            left = pick([10, HOUR, UNKNOWN])
            running.append(
                run(f"r{len(running)}", {host: devices}, left=left, grace_s=30, **fields)
            )
    queue = [
        job(
            f"j{number}",
            pick([1, 1, 2, 3]),
            pick([1, 2, 4]),
            org=(org := pick("xyz")),
            waited=pick([0, HOUR, 5 * DAY]),
            region=pick([None, None, "batam"]),
            topology=pick(["fabric", "fabric", "leaf", "nvlink"]),
            limit_s=pick([60, HOUR, DAY, UNKNOWN]),
            priority=pick([0, 0, 1]),
            is_spot=chance.random() < 0.3,
            is_restarting=chance.random() < 0.05,
            hold_idr=pick([0, 100]),
            least_gpu_seconds=10,
            hold_gpu_seconds=10,
            sweep_id=pick([None, "sweep"]) if org == "z" else None,
        )
        for number in range(chance.randint(0, 14))
    ]
    allowances = {"x": Allowance(250, gpus=6, max_gpus=8), "y": Allowance(999, gpu_seconds=30)}
    fields = {"reservations": reservations, "sweep_room": {"sweep": 2}}
    return snapshot(fleet, queue, running, allowances, **fields)


@pytest.fixture(scope="module")
def plans():
    found = [(taken, plan(taken)) for taken in map(random_snapshot, range(1500))]
    assert sum(len(decided.places) for _, decided in found) > 1500
    assert sum(bool(decided.stops) for _, decided in found) > 150
    return found


def test_no_gpu_is_overbooked_and_every_job_gets_one_answer(plans):
    for taken, decided in plans:
        free = dict(taken.free)
        for place in decided.places:
            for host, gpus in place.allocation:
                assert gpus & ~free[host] == 0
                free[host] ^= gpus
        answered = [found[0] for found in (*decided.places, *decided.waits)]
        assert sorted(j.job_id for j in answered) == sorted(j.job_id for j in taken.queue)


def test_gangs_are_whole_and_within_the_level_that_they_require(plans):
    for taken, decided in plans:
        for placed, allocation, _ in decided.places:
            shape, gang = placed.shape, [taken.fleet.hosts[host] for host, _ in allocation]
            assert len(set(gang)) == shape.nodes
            assert {gpus.bit_count() for _, gpus in allocation} == {shape.gpus_per_node}
            [(gpu_type, region, _)] = {(host.gpu_type, host.region, host.fabric) for host in gang}
            assert (gpu_type, region) == (shape.gpu_type, shape.region or region)
            assert len({host.has_gang_network for host in gang}) == 1
            domains, leaves = {h.nvlink_domain for h in gang}, {h.leaf for h in gang}
            allowed = {"nvlink": [domains], "leaf": [domains, leaves]}.get(shape.topology)
            if allowed and shape.nodes > 1:
                assert any(len(names) == 1 and None not in names for names in allowed)
            if shape.topology == "nvlink" and shape.gpus_per_node > 1:
                assert all(gpus in taken.fleet.nvlink(host) for host, gpus in allocation)


def assert_may_share(fleet, runs, new_runs):
    for new in new_runs:
        for number, _ in new.allocation:
            host = fleet.hosts[number]
            there = [(r, gpus) for r in runs for at, gpus in r.allocation if at == number]
            for field in ("millicpus", "memory_mib") if host.millicpus else ():
                each = getattr(host, field) / host.gpus
                used = sum(getattr(r, field) or each * gpus.bit_count() for r, gpus in there)
                assert used <= getattr(host, field)
            for other in runs if host.machine else ():
                if any(fleet.hosts[at].machine == host.machine for at, _ in other.allocation):
                    assert other.org_id == new.org_id


def test_no_job_starts_without_its_processors_and_memory_or_beside_a_stranger(plans):
    for taken, decided in plans:
        placed = [job.started(NOW, gpus) for job, gpus, _ in decided.places]
        assert_may_share(taken.fleet, [*taken.running, *placed], placed)
    reasons = Counter(reason for _, decided in plans for _, reason in decided.waits)
    assert min(reasons[WaitReason.RESOURCES], reasons[WaitReason.OTHER_ORG]) > 20


def test_quotas_wallets_and_caps_are_kept(plans):
    for taken, decided in plans:
        for org, allowance in taken.allowances.items():
            own = [place for place in decided.places if place.job.org_id == org]
            assert sum(place.job.shape.gpus for place in own) <= allowance.gpus
            assert sum(place.job.hold_gpu_seconds for place in own) <= allowance.gpu_seconds
            held_idr = sum(place.job.hold_idr for place in own if not place.reservation_id)
            assert held_idr <= allowance.available_idr
        assert Counter(place.job.sweep_id for place in decided.places)["sweep"] <= 2


def test_reserved_gpus_go_to_their_owner_alone(plans):
    for taken, decided in plans:
        for placed, allocation, reservation_id in decided.places:
            for found in taken.reservations:
                inside = [gpus & dict(found.allocation).get(host, 0) for host, gpus in allocation]
                if found.id == reservation_id:
                    assert (found.org_id, inside) == (
                        placed.org_id,
                        [gpus for _, gpus in allocation],
                    )
                    assert found.start_s <= NOW
                elif any(inside):
                    keeps_for_s = min(placed.limit_s, 600) if placed.is_spot else placed.limit_s
                    assert NOW + keeps_for_s <= found.start_s


def test_only_spot_jobs_are_preempted(plans):
    for taken, decided in plans:
        spot = {found.job_id for found in taken.running if found.is_spot and not found.is_stopping}
        assert {
            id_ for id_, cause in decided.stops.items() if cause is StopReason.PREEMPTED
        } <= spot


def test_a_snapshot_is_left_as_it_was_and_gives_the_same_plan(plans):
    for seed, (taken, decided) in enumerate(plans[:400]):
        again = random_snapshot(seed)
        assert replace(again, fleet=taken.fleet) == taken
        assert plan(copy.deepcopy(again)) == decided
        assert all(start_s >= NOW for _, start_s in forecast(again, decided))


def random_trace(seed):
    chance = random.Random(seed)
    return [
        TraceJob(
            str(number),
            chance.choice("abc"),
            chance.randrange(2 * DAY),
            chance.choice([1, 1, 2, 4, 8, 16, 24]),
            round(chance.lognormvariate(8, 1.5)),
        )
        for number in range(120)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_the_first_job_starts_no_later_than_it_was_promised(seed):
    promised_s = {}

    def watched(taken):
        decided = plan(taken)
        for job_id in list(decided.promised)[:1]:
            assert decided.starts_s[job_id] <= promised_s.get(job_id, UNKNOWN)
            promised_s[job_id] = decided.starts_s[job_id]
        return decided

    runs = replay(random_trace(seed), Cluster(4, 8), watched)
    assert promised_s
    assert all(found.start_s <= promised_s.get(found.job.job_id, UNKNOWN) for found in runs)


@pytest.mark.parametrize("seed", range(6))
def test_promises_hold_where_jobs_ask_for_memory_and_machines_serve_one_organisation(seed):
    promised_s, started_s, running = {}, {}, []
    pick = random.Random(seed).choice
    fleet = hosts(1, millicpus=8000, memory_mib=8000, machine=frozenset("a")) * 2
    fleet += hosts(2, millicpus=8000, memory_mib=8000)
    queue = [
        job(
            str(number),
            pick([1, 1, 1, 2]),
            pick([1, 2, 4]),
            org=pick("abc"),
            limit_s=pick([1, 2, 5]) * HOUR,
            memory_mib=pick([None, None, 500, 5000]),
        )._replace(waiting_since_s=NOW + number // 3 * HOUR)
        for number in range(60)
    ]
    for now_s in range(NOW, NOW + 200 * HOUR, HOUR):
        running = [found for found in running if found.ends_by_s > now_s]
        arrived = [found for found in queue if found.waiting_since_s <= now_s]
        taken = replace(snapshot(fleet, arrived, running), now_s=now_s)
        decided = plan(taken)
        for job_id in list(decided.promised)[:1]:
            promised_s.setdefault(job_id, decided.starts_s[job_id])
        placed = [found.started(now_s, gpus) for found, gpus, _ in decided.places]
        running += placed
        assert_may_share(taken.fleet, running, placed)
        started_s |= {found.job_id: now_s for found in placed}
        queue = [
            found._replace(promise_rank=decided.promised.get(found.job_id))
            for found in queue
            if found.job_id not in started_s
        ]
    assert (queue, bool(promised_s)) == ([], True)
    assert all(started_s[job_id] <= at_s for job_id, at_s in promised_s.items())


@pytest.mark.parametrize("light_s", [60, DAY])
@pytest.mark.parametrize(("flood_s", "arrives_s"), [(600, 1), (600, 5000), (DAY, 5 * DAY + 1)])
def test_a_flood_does_not_delay_a_light_tenant_beyond_its_share(flood_s, arrives_s, light_s):
    flood = [TraceJob(f"f{n}", "flood", 0, 4, flood_s) for n in range(200)]
    light = [TraceJob(f"l{n}", "light", arrives_s, 4, light_s) for n in range(2)]
    runs = replay(flood + light, Cluster(2, 8), plan)
    # Half of the GPUs are its share, and it has them as soon as any come free.
    next_end_s = -(-arrives_s // flood_s) * flood_s
    assert [found.start_s for found in runs[-2:]] == [next_end_s] * 2


def test_a_large_job_is_not_starved_by_a_stream_of_short_ones():
    stream = [TraceJob(str(n), "busy", n * 400, 8, 900) for n in range(1300)]
    large = TraceJob("large", "busy", 1000, 16, 10 * DAY)
    assert replay([*stream, large], Cluster(2, 8), plan)[-1].start_s <= 1000 + 4 * DAY + 900


def test_nor_does_an_aged_flood_keep_every_node_that_comes_free():
    sizes = [8, 1, 8, 2, 8, 4] * 40
    flood = [
        TraceJob(str(n), "flood", 0, gpus, DAY - 977 * (n % 7)) for n, gpus in enumerate(sizes)
    ]
    light = TraceJob("light", "light", 6 * DAY, 8, DAY)
    assert replay([*flood, light], Cluster(3, 8), plan)[-1].start_s <= 8 * DAY
