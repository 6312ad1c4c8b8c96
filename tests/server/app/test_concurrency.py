import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import text

from gardu_server.core.errors import Conflict
from gardu_server.jobs import service as jobs
from gardu_server.jobs.reporting.metering import advance
from gardu_server.jobs.scheduling.service import schedule
from gardu_server.ops import org_data
from tests.server.storage.test_allowances import archive
from tests.support.processes import eventually


def at_once(count, work):
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_fifty_submits_with_one_idempotency_key_make_one_job(world):
    http = world.customer().http
    answers = at_once(
        50, lambda _: http.post("/v1/jobs", json={"command": "x"}, headers={"Idempotency-Key": "k"})
    )
    [job] = http.get("/v1/jobs").json()["items"]
    assert {(answer.status_code, answer.json()["id"]) for answer in answers} == {(201, job["id"])}


def test_a_credit_that_is_sent_twenty_times_is_paid_once(world):
    customer, admin = world.customer(0), world.admin
    route = f"/v1/admin/orgs/{customer.org_id}/credits"
    at_once(
        20,
        lambda n: admin.post(
            route, json={"amount_idr": 100}, headers={"Idempotency-Key": str(n % 2)}
        ),
    )
    assert customer.wallet().balance_idr == 200


def test_concurrent_submits_fill_the_queue_quota_exactly(world):
    customer = world.customer()
    customer.set_quota(max_queued_jobs=7)
    http = customer.http
    codes = at_once(30, lambda _: http.post("/v1/jobs", json={"command": "x"}).status_code)
    assert Counter(codes) == {201: 7, 403: 23}


@pytest.mark.parametrize(
    ("credit_idr", "quota"),
    [(3 * 12_950, {}), (10**7, {"max_gpus": 3}), (10**7, {"max_gpu_hours_per_month": 0.5})],
    ids=["wallet", "gpus", "hours"],
)
def test_schedulers_that_race_never_pass_a_quota_or_overdraw_a_wallet(world, credit_idr, quota):
    customer = world.customer(credit_idr)
    customer.set_quota(**quota)
    job_ids = at_once(12, lambda _: customer.submit())
    at_once(6, lambda _: schedule(world.platform))
    world.settle()
    assert Counter(customer.job(job_id).state for job_id in job_ids) == {"running": 3, "queued": 9}
    world.assert_sound()


def test_schedulers_that_race_never_book_a_gpu_twice(world):
    for _ in range(6):
        world.customer().submit(nodes=2, gpus_per_node=3)
    at_once(6, lambda _: schedule(world.platform))
    world.settle()
    for node in world.nodes:
        devices = [d for process in node.processes.values() for d in process.assignment.devices]
        assert len(devices) == len(set(devices)) == 6
    world.assert_sound()


def test_meters_and_an_exit_that_race_charge_each_second_once(world):
    customer, node = world.customer(), world.nodes[0]
    job_id = customer.start()
    attempt_id = customer.job(job_id).attempts[0].id
    world.now += timedelta(seconds=90)
    node.sync()
    node.exit(job_id)
    at_once(8, lambda n: advance(world.platform, attempt_id) if n else node.sync())
    assert (customer.job(job_id).cost_idr, customer.wallet().balance_idr) == (1850, 10**7 - 1850)
    world.assert_sound()


def waiting_for_a_lock(world):
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    return world.read(lambda tx: tx.scalar(text(f"{query} AND wait_event_type = 'Lock'")))


@pytest.fixture
def submit_against(world, monkeypatch):
    """Submits a job, and holds its transaction open until a rival has to wait for it."""
    if not world.platform.settings.database_url:
        pytest.skip("SQLite has one writer at a time")
    submit = jobs.submit

    def run(send, rival):
        rivals = []

        def submit_and_hold(*arguments, **options):
            monkeypatch.setattr(jobs, "submit", submit)
            job = submit(*arguments, **options)
            rivals.append(pool.submit(rival))
            eventually(lambda: waiting_for_a_lock(world), "the rival's wait")
            return job

        monkeypatch.setattr(jobs, "submit", submit_and_hold)
        with ThreadPoolExecutor(1) as pool:
            return send(), rivals[0]

    return run


def test_a_submit_and_its_duplicate_make_one_job_without_a_deadlock(world, submit_against):
    customer = world.customer()
    customer.set_quota(max_queued_jobs=9)  # So that a submit takes the organisation's lock.
    key = {"Idempotency-Key": "k"}
    send = partial(customer.http.post, "/v1/jobs", json={"command": "x"}, headers=key)
    answer, duplicate = submit_against(send, send)
    assert (answer.status_code, duplicate.result().json()) == (201, answer.json())
    assert len(list(customer.client.jobs())) == 1


def test_an_erasure_waits_for_a_submit_and_then_sees_its_job(world, submit_against):
    customer = world.customer()
    answer, erased = submit_against(
        partial(customer.http.post, "/v1/jobs", json={"command": "x"}),
        partial(org_data.erase, world.platform, customer.org_id),
    )
    assert answer.status_code == 201
    with pytest.raises(Conflict, match="has not ended"):
        erased.result()


def test_deleting_code_waits_for_a_submit_and_then_sees_its_job(world, submit_against):
    customer = world.customer()
    code_id = customer.http.post("/v1/code", content=archive(1)).json()["id"]
    answer, deleted = submit_against(
        partial(customer.http.post, "/v1/jobs", json={"command": "x", "code": code_id}),
        partial(customer.http.delete, f"/v1/code/{code_id}"),
    )
    assert (answer.status_code, deleted.result().json()["code"]) == (201, "in_use")
