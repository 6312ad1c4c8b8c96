"""One pass of the scheduler over 10,000 GPUs and 10,000 waiting jobs, and over a tenth of each.

A pass is indexing the fleet, the plan, and every waiting job's place and estimated start. The fleet
has nodes of 8 wired GPUs, 8 nodes to an NVLink domain, 32 to a leaf and up to 640 to a fabric. The
jobs come from 100 organisations (10 at the small size), with mixed sizes, limits, priorities and
required levels; a fifth are spot. The fleet is empty, half full, or full, which makes jobs preempt.

The database's time is that of reading the full fleet's snapshot from rows that the services wrote.
"""

import random
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gardu import JobSpec, service_log
from gardu.protocol.agent import Wiring
from gardu_server.core.process import tune_the_interpreter
from gardu_server.core.settings import Settings
from gardu_server.fleet import inventory
from gardu_server.fleet.topology import Fleet, numbers_in
from gardu_server.jobs.launching import launch
from gardu_server.jobs.scheduling import queue, snapshot_reader
from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.submission import admission
from gardu_server.ops.schema import open_platform
from tests.support.servers import Postgres
from tests.support.snapshots import DAY, HOUR, NOW, hosts, job, snapshot
from tests.support.world import Node, World

RUNS = 15
TARGET_MS, TARGET_RATIO = 250, 15
LINKS = ((0xFF,), (0x03, 0x0C, 0x30, 0xC0), (0x0F, 0xF0))
WIRING = Wiring(nvlink=[0] * 8, pcie_switch=[0, 0, 1, 1, 2, 2, 3, 3], numa=[0] * 4 + [1] * 4)
SHAPES = {(1, 1): 45, (1, 2): 15, (1, 4): 15, (1, 8): 17, (2, 8): 4, (4, 8): 3, (16, 8): 1}


def location(node):
    return {"fabric": f"f{node // 640}", "leaf": f"l{node // 32}", "nvlink_domain": f"d{node // 8}"}


def random_jobs(count, orgs, chance):
    return [
        job(
            f"j{chance.random()}",
            *chance.choices(list(SHAPES), SHAPES.values())[0],
            org=f"o{chance.randrange(orgs)}",
            waited=chance.randrange(DAY),
            topology=chance.choice(["fabric"] * 9 + ["leaf"]),
            limit_s=chance.choice([900, HOUR, 4 * HOUR, DAY, 3 * DAY, float("inf")]),
            grace_s=30,
            priority=chance.choice([0] * 9 + [1]),
            is_spot=chance.random() < 0.2,
        )
        for _ in range(count)
    ]


def scene(gpus, fullness):
    chance, orgs = random.Random(1), gpus // 100
    fleet = [hosts(1, links=LINKS, **location(node))[0] for node in range(gpus // 8)]
    running, used = [], 0
    for earlier in random_jobs(gpus, orgs, chance):
        if used + earlier.shape.gpus <= gpus * fullness:
            running.append(earlier)
            used += earlier.shape.gpus
    running = [
        place.job.started(NOW - chance.randrange(800), place.allocation)
        for place in plan(snapshot(fleet, running)).places
    ]
    recent = {(f"o{n}", "h200", False): chance.uniform(0, 200) for n in range(orgs)}
    return snapshot(fleet, random_jobs(gpus, orgs, chance), running, recent_gpus=recent)


def pass_ms(taken):
    began = time.perf_counter()
    taken = replace(taken, fleet=Fleet(taken.fleet.hosts))
    forecast(taken, plan(taken))
    return (time.perf_counter() - began) * 1000


def store(world, taken):
    for number, host in enumerate(taken.fleet.hosts):
        Node(world, host.id, 8, wiring=WIRING, **location(number))
    customers = {org: world.customer(10**12) for org in taken.allowances}
    shares = {}
    with world.platform.write() as tx:
        names = inventory.names_of(tx, [host.id for host in inventory.usable(tx).hosts])
        node_ids = {name: node_id for node_id, name in names.items()}
        offers = {}
        for found in (*taken.running, *taken.queue):
            is_running = hasattr(found, "allocation")
            nodes = len(found.allocation) if is_running else found.shape.nodes
            gpus = found.gpus if is_running else found.shape.gpus
            caller = customers[found.org_id].caller
            key = caller.org_id, nodes, gpus
            if key not in offers:
                spec = JobSpec(
                    command="x", nodes=nodes, gpus_per_node=gpus // nodes, max_runtime=DAY
                )
                offers[key] = admission.admit(tx, caller, spec)[0]
            row = admission.enqueue(tx, caller, offers[key], [])
            if is_running:
                shares[row.id] = row.org_id, found.allocation
        for job_id, (org_id, allocation) in shares.items():
            gang = [inventory.Share(node_ids[f"n{h}"], numbers_in(g)) for h, g in allocation]
            job = queue.lock_waiting(tx, org_id, [job_id])[job_id]
            launch.create_attempts(tx, [launch.PlacedJob(job, gang)])


def database_ms(taken, **database):
    open_platform(Settings(**database), migrate=True).close()
    with closing(World(nodes=0, **database)) as world:
        store(world, taken)
        times = []
        for _ in range(RUNS):
            began = time.perf_counter()
            read = world.read(snapshot_reader.take).snapshot
            times.append((time.perf_counter() - began) * 1000)
        assert (len(read.queue), len(read.running)) == (len(taken.queue), len(taken.running))
    return statistics.median(times)


def main():
    tune_the_interpreter()  # As every server process does.
    for name, fullness in (("empty", 0), ("half full", 0.5), ("full", 1)):
        scenes = scene(10_000, fullness), scene(1000, fullness)
        times = [[pass_ms(taken) for taken in scenes] for _ in range(RUNS)]
        large_ms, small_ms = map(statistics.median, zip(*times, strict=True))
        met = large_ms <= TARGET_MS and large_ms <= TARGET_RATIO * small_ms
        decided = plan(scenes[0])
        print(
            f"{name}: {large_ms:.0f} ms, {large_ms / small_ms:.1f} times {small_ms:.1f} ms "
            f"({'met' if met else 'MISSED'}); {len(decided.places)} jobs start"
        )
    full = scene(10_000, 1)
    with tempfile.TemporaryDirectory() as folder, closing(Postgres()) as postgres:
        print(f"snapshot from SQLite: {database_ms(full, data_dir=Path(folder)):.0f} ms")
        url = postgres.new_database()
        print(f"snapshot from PostgreSQL: {database_ms(full, database_url=url):.0f} ms")


if __name__ == "__main__":
    service_log.configure("warning")
    main()
