"""A large fleet, a long history, the loss of the leader, and the size of the agent and the CLI.

- The fleet is 500 simulated agents in one process, on real WebSockets and the real protocol. Each
  runs one whole-node job and reports a new step with each heartbeat, while 10,000 more jobs of 20
  organisations wait. One client reads a job, a page of jobs and the wallet, in turn, for a minute.
- The history is 10,000 and then 100,000 ended jobs of the organisation that asks, which SQL copies
  from a real one. The two databases take turns, so that the machine's drift falls on both.
"""

import asyncio
import json
import multiprocessing
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil
from sqlalchemy import text
from websockets.asyncio.client import connect

from benchmarks.dashboard import copy_job
from benchmarks.versus_slurm import CREDIT_IDR, SET_UPS, platform
from gardu import service_log
from gardu.protocol.agent import Phase
from gardu_server.core.settings import Settings
from gardu_server.jobs.scheduling.service import schedule
from gardu_server.ops.schema import open_platform
from tests.support.jobs import run
from tests.support.money import run as run_scripted
from tests.support.processes import clean_env, eventually
from tests.support.servers import Postgres
from tests.support.stacks import Doubled, Embedded
from tests.support.world import World

AGENTS, WAITING, ORGS, READING_SECONDS = 500, 10_000, 20, 60
HISTORIES = 10_000, 100_000


def milliseconds(work):
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


async def simulate_agent(url, credential):
    headers, began = {"Authorization": f"Bearer {credential}"}, {}
    async with connect(url, additional_headers=headers, ping_interval=None, open_timeout=120) as ws:
        await ws.send(json.dumps({"type": "hello", "gpu_type": "cpu", "gpus": 8, "address": "x"}))
        desired = json.loads(await ws.recv())

        async def listen():
            async for message in ws:
                desired.update(json.loads(message))

        listening = asyncio.create_task(listen())
        while not listening.done():
            reports = []
            for id_ in (found["attempt_id"] for found in desired["assignments"]):
                ms = round(1000 * (time.monotonic() - began.setdefault(id_, time.monotonic())))
                steps = {"progress": {"step": ms}, "milestones": {"last_step_ms": ms}}
                reports.append(
                    {"attempt_id": id_, "phase": Phase.RUNNING, "elapsed_ms": ms} | steps
                )
            await ws.send(json.dumps({"type": "report", "attempts": reports}))
            await asyncio.sleep(desired["heartbeat_seconds"])


def simulate_fleet(url, credentials):
    async def all_of_them():
        route = f"ws{url[4:]}/v1/agent/connect"
        await asyncio.gather(*(simulate_agent(route, credential) for credential in credentials))

    asyncio.run(all_of_them())


def large_fleet(set_up):
    with platform(set_up, nodes=0) as stack, httpx.Client(base_url=stack.url) as http:
        credentials = [secrets.token_hex() for _ in range(AGENTS)]
        for number, credential in enumerate(credentials):
            joining = {"token": stack.admin.create_join_token().token, "name": f"n{number}"}
            http.post("/v1/agent/join", json=joining | {"credential": credential})
        fleet = multiprocessing.Process(target=simulate_fleet, args=(stack.url, credentials))
        fleet.start()
        try:
            eventually(lambda: [*stack.node_states().values()] == ["ready"] * AGENTS, "the fleet")
            clients = [stack.customer(CREDIT_IDR) for _ in range(ORGS)]
            grid = {"N": list(range((AGENTS + WAITING) // ORGS))}
            for client in clients:
                client.submit_sweep({"command": "x", "gpus_per_node": 8, "sweep": {"grid": grid}})

            def running():
                return [job for client in clients for job in client.jobs(state="running")]

            eventually(lambda: time.sleep(3) or len(running()) == AGENTS, "the first jobs")
            times, job_id = [], next(client.jobs(limit=1)).id
            http.headers["Authorization"] = f"Bearer {client.key}"
            deadline = time.monotonic() + READING_SECONDS
            while time.monotonic() < deadline:
                for path in (f"/v1/jobs/{job_id}", "/v1/jobs", "/v1/wallet"):
                    times.append(milliseconds(lambda p=path: http.get(p).raise_for_status()))
                    time.sleep(0.05)
            lost = AGENTS - sum(len(job.attempts) == 1 for job in running())
            assert fleet.is_alive(), "an agent was disconnected"
        finally:
            fleet.kill()
        median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        print(
            f"{set_up}: {lost} of {AGENTS} lost; reads {median:.0f} ms, p95 {slow:.0f} (target 100)"
        )


def with_history(exits, jobs, database_url):
    places = {"data_dir": Path(exits.enter_context(tempfile.TemporaryDirectory()))}
    places |= {"database_url": database_url, "rate_limit_per_second": 0}
    open_platform(Settings(**places), migrate=True).close()
    world = exits.enter_context(closing(World(**places)))
    run_scripted(customer := world.customer(CREDIT_IDR), 5)
    world.write(copy_job, next(customer.client.jobs()).id, jobs, "1")
    if database_url:  # As autovacuum would have by then.
        world.write(lambda tx: tx.execute(text("ANALYZE")))
    return customer


def one_round(customer):
    client, world, jobs = customer.client, customer.world, []
    times = {
        "submit": milliseconds(lambda: jobs.append(client.submit({"command": "x"}))),
        "scheduler pass": milliseconds(lambda: schedule(world.platform)),
        "list": milliseconds(lambda: list(client.jobs(limit=50))),
        "list by state": milliseconds(lambda: list(client.jobs(state="queued"))),
    }
    world.settle()
    world.finish(jobs[0].id)
    return times


def long_history(name, new_url):
    with ExitStack() as exits:
        customers = [with_history(exits, jobs, new_url()) for jobs in HISTORIES]
        rounds = [[one_round(customer) for customer in customers] for _ in range(160)][60:]
    for work in rounds[0][0]:
        short, long = (statistics.median(pair[n][work] for pair in rounds) for n in (0, 1))
        print(f"{name}, {work}: {short:.1f} ms, then {long:.1f}: {long / short:.2f}× (target 1.5)")


def histories():
    long_history("SQLite", lambda: None)
    with closing(Postgres()) as postgres:
        long_history("PostgreSQL", postgres.new_database)


def takeover():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Postgres()) as postgres,
        Doubled(Path(folder), postgres) as stack,
    ):
        client, times = stack.customer(), []
        for _ in range(3):
            leader = stack.services[name := eventually(stack.leader)]
            leader.kill()
            times.append(milliseconds(lambda: run(client, "true")) / 1000)
            leader.start()
            eventually(lambda name=name: stack.scrape(name))
    print(f"From the leader's death to a new job's end: at most {max(times):.1f} s (target 10)")


def footprint():
    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder), nodes=0) as stack:
        agent, client = psutil.Process(stack.join("a", slots=8).process.pid), stack.customer()
        for _ in range(20):
            run(client, "true")
        eventually(lambda: not agent.children())
        before = sum(agent.cpu_times()[:4])
        time.sleep(30)
        percent = 100 * (sum(agent.cpu_times()[:4]) - before) / 30
        print(f"An idle agent: {agent.memory_info().rss / 1e6:.0f} MB, {percent:.2f}% (60, 1)")
        env = clean_env(GARDU_URL=stack.url, GARDU_API_KEY=client.key)
        command = [Path(sys.executable).with_name("gardu"), "ps"]
        times = [milliseconds(lambda: subprocess.check_output(command, env=env)) for _ in range(21)]
        print(f"gardu ps: {statistics.median(times):.0f} ms (target 400)")


def fleets():
    for set_up in SET_UPS:
        large_fleet(set_up)


if __name__ == "__main__":
    service_log.configure("warning")
    for part in (footprint, takeover, histories, fleets):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
