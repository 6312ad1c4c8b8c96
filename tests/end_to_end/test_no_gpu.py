"""Jobs with no GPU on `gardu up`, with real processes."""

import json

from gardu_agent.limits import resources
from tests.support.jobs import await_log, log_of
from tests.support.processes import gardu

RANKS = """
import os
print("rank {RANK} of {WORLD_SIZE} {CUDA_VISIBLE_DEVICES!r}".format(**os.environ))
"""


def test_a_bare_torchrun_spans_its_nodes_at_the_demo_price(embedded, tmp_path):
    customer = embedded.customer()
    (tmp_path / "ranks.py").write_text(RANKS)
    arguments = "run", tmp_path / "ranks.py", "--gpus=0", "--nodes=2", "--cpus=0.5", "--detach"
    as_customer = {"GARDU_URL": embedded.url, "GARDU_API_KEY": customer.key}
    submitted = gardu(*arguments, "--json", **as_customer)
    assert submitted.returncode == 0, submitted.stderr
    job = customer.wait(json.loads(submitted.stdout)["id"])
    log = log_of(customer, job)
    assert job.state == "succeeded", log
    assert "rank 0 of 2 ''" in log
    assert "rank 1 of 2 ''" in log
    assert (job.gpu_seconds, job.price_idr_per_hour) == (0, 5000)
    assert job.cost_idr == job.billed_seconds * 5000 // 3600 > 0
    shown = gardu("show", job.id, **as_customer).stdout
    seconds = "1 second" if job.billed_seconds == 1 else f"{job.billed_seconds} seconds"
    assert f"{seconds} with no GPU at Rp5.000 an hour" in shown
    assert "none (2×0.5 vCPU, 1GiB)" in gardu("ps", **as_customer).stdout


def test_one_that_has_borrowed_gives_way_and_one_on_the_spare_stays(embedded):
    customer = embedded.customer()
    command = '[ "$GARDU_ATTEMPT" = 2 ] || { echo up; sleep 600; }'
    spec = {"command": command, "gpus_per_node": 0, "cpus": 0.1}
    small = customer.submit(spec | {"memory": "64MiB"})
    await_log(customer, small, "up")
    # More than the spare, which is a quarter of a node's memory, and less than the node's.
    memory_mib = resources.of_this_process().memory_mib // 5
    large = customer.submit(spec | {"memory": f"{memory_mib}MiB"})
    await_log(customer, large, "up")
    training = customer.submit({"command": "true", "nodes": 2, "gpus_per_node": 2})
    assert customer.wait(training.id).state == "succeeded"
    first, _ = customer.wait(large.id).attempts
    assert (first.reason.code, first.refunded_idr) == ("preempted", 0)
    assert [attempt.reason for attempt in customer.job(small.id).attempts] == [None]
    customer.cancel(small.id)
    customer.wait(small.id)
