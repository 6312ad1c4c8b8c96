"""`kill -9` of each part of the control plane, while jobs run and end."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.jobs import await_log, log_of, run
from tests.support.processes import eventually, is_alive
from tests.support.servers import Postgres
from tests.support.stacks import CREDIT_IDR, PRICE_IDR, Embedded, Separate

NODE_DEAD_SECONDS = 8
# Prints numbered lines until a file appears, then how long it ran by its own clock.
COUNTER = """
import os, sys, time
began, line = time.monotonic(), 0
print("supervisor", os.getppid())
while not os.path.exists(sys.argv[1]):
    line += 1
    print(line)
    with open(sys.argv[1] + ".ran", "a") as ran: ran.write(".")
    time.sleep(0.1)
print("lines", line, "seconds", time.monotonic() - began)
sys.exit(5)
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control-plane")
    # A PostgreSQL of its own, since it gets killed.
    with (
        closing(Postgres()) as postgres,
        Separate(folder, postgres, nodes=0, node_dead_seconds=NODE_DEAD_SECONDS) as made,
    ):
        made.join("a")
        yield made
        made.assert_sound()


def survives(
    stack, service, folder, *, outage_seconds=NODE_DEAD_SECONDS + 1, with_descendants=False
):
    client = stack.customer()
    ends_early, ends_late, ticks = folder / "early", folder / "late", folder / "late.ran"
    ticks.touch()
    submitted_at = time.monotonic()
    jobs = [
        client.submit({"command": ["python", "-c", COUNTER, str(flag)]})
        for flag in (ends_early, ends_late)
    ]
    supervisor, _ = (int(await_log(client, job, r"supervisor (\d+)")[0]) for job in jobs)
    following = client.logs(jobs[1].id, follow=True)
    first_piece = next(following)  # Only a stream that has begun waits for the server.
    with ThreadPoolExecutor() as pool:
        followed = pool.submit(lambda: first_piece + "".join(following))
        try:
            eventually(lambda: client.wallet().balance_idr < CREDIT_IDR, "a charge")
            service.kill(with_descendants=with_descendants)
            ends_early.touch()
            eventually(lambda: not is_alive(supervisor), "the first job's end")
            most_early_seconds = math.ceil(time.monotonic() - submitted_at)
            outlasted = ticks.stat().st_size + 10 * outage_seconds
            eventually(lambda: ticks.stat().st_size > outlasted, "the outage's end")
            service.start()
            eventually(stack.is_ready, "the restart")
            charged_idr = client.job(jobs[1].id).cost_idr
            eventually(lambda: client.job(jobs[1].id).cost_idr > charged_idr, "metering")
        finally:
            ends_late.touch()
        assert followed.result() == log_of(client, jobs[1])
    jobs = [client.wait(job.id) for job in jobs]
    for job in jobs:
        _, *numbers, summary = log_of(client, job).splitlines()
        _, lines, _, own_seconds = summary.split()
        assert numbers == [str(n + 1) for n in range(int(lines))]
        assert (job.exit_code, len(job.attempts), job.refunded_idr) == (5, 1, 0)
        [attempt] = job.attempts
        assert job.gpu_seconds == math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
        assert job.gpu_seconds >= float(own_seconds)
        assert job.cost_idr == job.gpu_seconds * PRICE_IDR // 3600
    assert jobs[0].gpu_seconds <= most_early_seconds  # So the rest of the outage is not billed.
    assert client.wallet().balance_idr == CREDIT_IDR - sum(job.cost_idr for job in jobs)
    assert run(client, "echo next")[1] == "next\n"


@pytest.mark.parametrize("part", ["api", "worker", "metering", "redis", "postgres"])
def test_nothing_is_lost_or_counted_twice_when_a_part_is_killed(stack, part, tmp_path):
    # Heartbeats do not pass through these two, so their outage need not outlast a node's silence.
    seconds = 2 if part in ("worker", "metering") else NODE_DEAD_SECONDS + 1
    survives(stack, stack.parts()[part], tmp_path, outage_seconds=seconds, with_descendants=True)


def test_nothing_is_lost_when_the_embedded_platform_is_killed(tmp_path):
    with Embedded(tmp_path, nodes=1, node_dead_seconds=NODE_DEAD_SECONDS) as stack:
        survives(stack, stack.services["up"], tmp_path)
        stack.assert_sound()


def test_jobs_still_start_while_redis_is_away(stack):
    stack.redis.service.kill()
    try:
        assert run(stack.customer(), "echo slower")[1] == "slower\n"
    finally:
        stack.redis.service.start()
        stack.redis.await_ready()
