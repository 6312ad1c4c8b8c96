"""What must hold on both set-ups, with real processes."""

import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from gardu import ApiError
from tests.support.jobs import await_log, run
from tests.support.processes import FAST_START, ROOT, eventually, gardu
from tests.support.stacks import CREDIT_IDR, PRICE_IDR


def test_the_demos_job_trains_on_two_nodes_and_is_charged_by_the_formula(stack, tmp_path):
    client = stack.customer()
    shutil.copy(ROOT / "sdk/gardu/train/_demo.py", tmp_path / "train.py")
    code_id = client.upload_code(tmp_path).id
    job, log = run(client, "torchrun train.py", nodes=2, code=code_id, env=FAST_START)

    assert (job.state, job.exit_code) == ("succeeded", 0), log
    digests = dict(re.findall(r"\[node (\d)\] rank \d weights sha256 (\w+)", log))
    assert digests == {"0": digests["0"], "1": digests["0"]}
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    assert losses[-1] < losses[0] / 10
    assert job.progress["step"] == 300
    assert [file.name for file in client.download(job.id, tmp_path / "out")] == ["model.pt"]

    [attempt] = job.attempts
    assert sorted(attempt.nodes) == ["local-0", "local-1"]
    assert job.gpu_seconds == 2 * math.ceil((attempt.ended_at - attempt.started_at).total_seconds())
    assert (job.cost_idr, job.refunded_idr) == (job.gpu_seconds * PRICE_IDR // 3600, 0)
    wallet = client.wallet()
    assert (wallet.balance_idr, wallet.held_idr) == (CREDIT_IDR - job.cost_idr, 0)
    assert sum(entry.amount_idr for entry in client.wallet_entries()) == wallet.balance_idr
    assert (client.usage().gpu_seconds, client.usage().cost_idr) == (job.gpu_seconds, job.cost_idr)
    checked = gardu("admin", "check-books", GARDU_URL=stack.url, GARDU_API_KEY=stack.admin_key)
    assert checked.returncode == 0, checked


def test_logs_stream_and_the_wallet_falls_while_the_job_runs(stack):
    client = stack.customer()
    job = client.submit({"command": "echo first; sleep 600"})
    following = client.logs(job.id, follow=True)
    assert next(following) == "first\n"
    eventually(lambda: client.wallet().balance_idr < CREDIT_IDR, "a charge")
    assert client.job(job.id).state == "running"
    client.cancel(job.id)
    assert (list(following), client.job(job.id).state) == ([], "cancelled")


def test_no_line_is_lost_doubled_or_mixed_up_to_the_very_last(stack):
    client = stack.customer()
    job, log = run(client, "seq 40000; printf end >&2", nodes=2)
    for rank in (0, 1):
        assert re.findall(rf"(?m)^\[node {rank}\] (.*)$", log) == [
            *map(str, range(1, 40001)),
            "end",
        ]
    assert "".join(client.logs(job.id, offset=len(log) - 1000)) == log[-1000:]


def test_a_job_whose_money_runs_out_is_stopped_gracefully(stack):
    credit_idr = PRICE_IDR * 65 // 3600  # The grace period, and a few seconds before it.
    client = stack.customer(credit_idr)
    job, log = run(client, "trap 'echo saved; exit' TERM; sleep 600 & wait", grace_period=60)
    assert (job.state, job.reason.code, log) == ("failed", "insufficient_funds", "saved\n")
    assert client.wallet().balance_idr == credit_idr - job.cost_idr + job.refunded_idr


def test_a_job_cancelled_while_queued_costs_nothing(stack):
    client = stack.customer()
    blocker = client.submit({"command": "echo up; sleep 600", "nodes": 2, "gpus_per_node": 2})
    await_log(client, blocker, "up")
    waiting = client.submit({"command": "true"})
    assert eventually(lambda: client.job(waiting.id).reason).code == "no_capacity"
    cancelled = client.cancel(waiting.id)
    assert (cancelled.state, cancelled.cost_idr, cancelled.attempts) == ("cancelled", 0, [])
    client.wait(client.cancel(blocker.id).id)


def test_concurrent_jobs_never_hold_more_gpus_than_the_quota(stack, tmp_path):
    client = stack.customer()
    stack.admin.set_quota(client.org_id, max_gpus=2)
    command = f"echo 1 >> {tmp_path}/steps; sleep 0.3; echo -1 >> {tmp_path}/steps"
    with ThreadPoolExecutor(10) as pool:
        jobs = list(pool.map(lambda _: run(client, command)[0], range(10)))
    assert {job.state for job in jobs} == {"succeeded"}
    assert max(accumulate(map(int, (tmp_path / "steps").read_text().split()))) <= 2
    with pytest.raises(ApiError) as refusal:
        client.submit({"command": "true", "nodes": 2, "gpus_per_node": 2})
    assert (refusal.value.status, refusal.value.code) == (403, "quota_exceeded")
