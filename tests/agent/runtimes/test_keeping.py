"""`keep_on_failure`, with real processes."""

import math

import pytest

from tests.support.inside import Inside
from tests.support.jobs import await_log, log_of, run

KEPT = "has failed, and is kept until"


def test_a_failed_gang_stays_with_its_files_and_variables_until_it_is_cancelled(stack):
    client = stack.customer()
    # `timeout` leaves the process group, so only the supervisor can pass SIGTERM to it.
    peer = "exec timeout 999 sh -c 'trap \"echo asked; exit\" TERM; echo up; sleep 999 & wait'"
    line = f"echo $KOTA >left\nif [ $NODE_RANK = 0 ]; then {peer}; fi\nsh -c 'exit 7'"
    spec = {"nodes": 2, "env": {"KOTA": "Solo"}, "keep_on_failure": "1h"}
    job = client.submit({"command": line, **spec})
    await_log(client, job, rf"{KEPT}|\] up", count=2)
    inside = Inside(stack, client, job)
    assert inside.output("cat left; echo $KOTA", node=1) == "Solo\nSolo\n"
    assert "asked" not in log_of(client, job)
    client.cancel(job.id)
    job = client.wait(job.id)
    assert (job.state, job.reason.code, job.exit_code) == ("failed", "job_failed", 7)
    assert "sh -c 'exit 7'" in job.reason.message
    assert "[node 0] asked" in log_of(client, job)
    [attempt] = job.attempts
    assert job.gpu_seconds == 2 * math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
    assert job.cost_idr == job.gpu_seconds * job.price_idr_per_gpu_hour // 3600
    assert job.refunded_idr == 0


@pytest.mark.runtime("sandbox")
def test_a_failed_head_is_kept_with_its_other_node_until_its_time_is_up(stack):
    spec = {"nodes": 2, "launch": "head", "keep_on_failure": 3}
    job, _ = run(stack.customer(), "exit 5", **spec)
    assert (job.state, job.reason.code, job.exit_code) == ("failed", "job_failed", 5)
    assert job.gpu_seconds >= 2 * 3


@pytest.mark.runtime("sandbox")
def test_a_job_that_succeeds_is_not_kept_and_one_past_its_memory_is(stack):
    client = stack.customer()
    job, log = run(client, ["echo", "$GARDU_ATTEMPT", "a b"], keep_on_failure="1h")
    assert (job.state, log) == ("succeeded", "1 a b\n")
    line = "head -c 1G /dev/zero | tail >/dev/null & sleep 999"
    spec = {"command": line, "memory": "96MiB", "keep_on_failure": "1h"}
    job = client.submit(spec)
    await_log(client, job, KEPT)
    assert "sleep" in Inside(stack, client, job).output("cat /proc/*/comm 2>/dev/null; true")
    client.cancel(job.id)
    assert client.wait(job.id).reason.code == "out_of_memory"
