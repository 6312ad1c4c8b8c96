"""`make chaos`: jobs on PostgreSQL and Redis, while the processes that it started are killed."""

import argparse
import random
import re
import shutil
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from gardu import ServerUnreachable
from gardu.models import FINAL_STATES
from gardu_server.core.settings import Settings
from gardu_server.ops.schema import open_platform
from tests.support.invariants import assert_nothing_leaks
from tests.support.processes import eventually
from tests.support.servers import Postgres
from tests.support.stacks import Separate

NODES, SLOTS = ("a", "b", "c"), 2
CREDIT_IDR = 10**7
# It locks its slots, as a GPU would be held, so that a slot booked twice shows in its log.
JOB = """
import fcntl, os, sys, time
agent = os.path.join(os.getcwd(), "../../..")
locks = [open(f"{agent}/slot-{slot}", "w") for slot in os.environ["GARDU_DEVICES"].split(",")]
try:
    for lock in locks: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    print("BOOKED TWICE")
for step in range(int(sys.argv[1])):
    print(f"line {os.environ['GARDU_ATTEMPT']}/{os.environ['NODE_RANK']} {step}")
    with open(os.environ["GARDU_PROGRESS_FILE"], "a") as file:
        file.write('{"step": %d}\\n' % step + '{"checkpoint": "c"}\\n' * (step % 10 == 9))
    time.sleep(0.25)
sys.exit(int(sys.argv[2]))
"""


def submit_or_cancel(rng, clients):
    client = rng.choice(clients)
    recent = [job for job in client.jobs(limit=20) if job.state not in FINAL_STATES]
    if recent and rng.random() < 0.03:
        client.cancel(rng.choice(recent).id)
    if len(recent) < 4:
        arguments = [str(rng.randint(1, 40)), rng.choice("00003")]
        shape = {"nodes": rng.choice([1, 1, 2]), "gpus_per_node": rng.choice([1, 1, 2])}
        client.submit({"command": ["python", "-c", JOB, *arguments], "grace_period": 3, **shape})


def kill_at_random(stack, clients, rng, seconds, seen):
    victims = stack.parts() | {name: stack.services[name] for name in NODES}
    restarts_at, next_kill_at = {}, time.monotonic() + 3
    deadline = time.monotonic() + seconds
    while (now := time.monotonic()) < deadline:
        with suppress(ServerUnreachable):
            submit_or_cancel(rng, clients)
        for name, service in victims.items():
            # As a service manager would: one that starts while the database is away exits.
            if service.process.poll() is not None and now >= restarts_at.get(name, 0):
                service.start()
        if now >= next_kill_at:
            name = rng.choice(list(victims))
            loses_power = name not in NODES or rng.random() < 0.5
            victims[name].kill(with_descendants=loses_power)
            killed = "a node" if loses_power else "an agent"
            seen[f"kills of {killed if name in NODES else name}"] += 1
            restarts_at[name] = now + rng.choice([0, 1, 4, 12])
            next_kill_at = now + rng.uniform(3, 12)
        time.sleep(0.3)
    return victims


def restart_and_check_ended(victims, clients):
    for service in victims.values():
        if service.process.poll() is not None:
            service.start()
    with suppress(ServerUnreachable):
        return all(job.state in FINAL_STATES for client in clients for job in client.jobs(limit=50))


def check_job(client, job):
    log = "".join(client.logs(job.id))
    assert "BOOKED TWICE" not in log, job
    for attempt in job.attempts:
        for rank in range(job.nodes):
            steps = [int(step) for step in re.findall(rf"line {attempt.number}/{rank} (\d+)", log)]
            assert steps == list(range(len(steps) if attempt.reason else int(job.command[-2]))), job
    if job.state == "succeeded" or (job.state == "failed" and job.reason.code == "job_failed"):
        assert job.exit_code == int(job.command[-1]), job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options, seen = parser.parse_args(), Counter()
    folder = Path(tempfile.mkdtemp(prefix="gardu-chaos-"))
    print(f"seed {options.seed}; the logs stay in {folder} if a check fails", flush=True)
    with (
        closing(Postgres()) as postgres,
        Separate(folder, postgres, nodes=0, node_dead_seconds=8) as stack,
    ):
        for name in NODES:
            stack.join(name, SLOTS)
        clients = [stack.customer(CREDIT_IDR) for _ in range(2)]
        victims = kill_at_random(stack, clients, random.Random(options.seed), options.seconds, seen)
        eventually(lambda: restart_and_check_ended(victims, clients), "the end of every job", 600)

        for client in clients:
            jobs = list(client.jobs())
            for job in jobs:
                check_job(client, job)
                seen[f"jobs {job.state}"] += 1
                seen.update(f"attempts ended by {a.reason.code}" for a in job.attempts if a.reason)
            paid_idr = sum(job.cost_idr - job.refunded_idr for job in jobs)
            entries_idr = sum(entry.amount_idr for entry in client.wallet_entries())
            assert client.wallet().balance_idr == entries_idr == CREDIT_IDR - paid_idr
        settings = Settings(database_url=stack.env["GARDU_DATABASE_URL"])
        with closing(open_platform(settings)) as platform, platform.read() as tx:
            assert_nothing_leaks(tx)
        eventually(lambda: not any(folder.glob("*/attempts/*")), "the nodes' clean-up")
        stack.assert_sound()
    shutil.rmtree(folder)
    print(
        *(f"{count:6} {name}" for name, count in sorted(seen.items())),
        "All checks passed.",
        sep="\n",
    )


if __name__ == "__main__":
    main()
