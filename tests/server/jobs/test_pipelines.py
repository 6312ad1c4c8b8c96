import pytest

from gardu_server.core.errors import Invalid
from tests.support.invariants import assert_nothing_leaks
from tests.support.recovery import on_sqlite

GRID = {"LR": ["1e-3", 0.5], "SEED": [1, 2, 3]}


def states(customer, job_ids):
    return [customer.job(job_id).state for job_id in job_ids]


def sweep(customer, **fields):
    spec = {"command": "polite", "name": "try", "sweep": {"grid": GRID, "max_concurrent": 2}}
    return customer.http.post("/v1/sweeps", json=spec | fields)


def test_a_job_starts_when_all_before_it_have_succeeded(world):
    customer = world.customer()
    first, second = customer.start(), customer.start()
    last = customer.start(after=[first, second, first])
    world.finish(first)
    assert (customer.reason(last), customer.wallet().held_idr > 0) == ("dependency", True)
    world.finish(second)
    assert states(customer, [last, customer.start(after=first)]) == ["running"] * 2


@pytest.mark.parametrize("ending", ["failed", "was cancelled"])
def test_a_failure_is_passed_all_the_way_on_and_costs_nothing(world, ending):
    customer = world.customer()
    first, unrelated = customer.start(command="polite"), customer.start()
    left, right = customer.submit(after=first), customer.submit(after=[first, unrelated])
    last = customer.start(after=[left, right])
    if ending == "failed":
        world.finish(first, exit_code=1)
    else:
        customer.cancel(first)
        world.settle()
    late = customer.start(after=first)
    for job in map(customer.job, (left, right, last, late)):
        assert (job.state, job.reason.code, job.attempts) == ("failed", "dependency_failed", [])
    assert customer.job(left).reason.message == f"It was to run after {first}, which {ending}."
    world.finish(unrelated)
    world.read(assert_nothing_leaks)


@on_sqlite
def test_a_retry_is_not_yet_a_failure_and_a_long_first_job_does_not_time_the_next_out(new_world):
    world = new_world(queue_timeout_seconds=5)
    customer = world.customer()
    first = customer.start(retries=1)
    last = customer.start(after=first)
    world.finish(first, exit_code=1)
    world.run_for(12)
    world.finish(first)
    assert states(customer, [first, last]) == ["succeeded", "running"]


@on_sqlite
def test_a_sweep_runs_each_point_under_its_cap(world):
    customer = world.customer()
    made = sweep(customer, env={"LR": "0", "KEPT": "yes"}).json()
    summary = customer.start(after=made["id"])
    jobs = [customer.job(job_id) for job_id in made["job_ids"]]
    assert [(job.name, job.env["LR"], job.env["SEED"]) for job in jobs[2:4]] == [
        ("try-3", "1e-3", "3"),
        ("try-4", "0.5", "1"),
    ]
    assert (jobs[5].reason.code, jobs[5].env["KEPT"], jobs[5].queue.position) == (
        "sweep_limit",
        "yes",
        4,
    )
    for done, job in enumerate(jobs):
        assert states(customer, made["job_ids"]).count("running") == min(2, 6 - done)
        assert customer.reason(summary) == "dependency"
        world.run_for(1)
        world.finish(job.id)
    found = customer.http.get(f"/v1/sweeps/{made['id']}").json()
    assert (found["state"], found["jobs_by_state"]) == ("succeeded", {"succeeded": 6})
    assert found["cost_idr"] == sum(customer.job(job.id).cost_idr for job in jobs) > 0
    assert customer.job(summary).state == "running"


def test_a_sweep_is_cancelled_as_one(world):
    customer = world.customer()
    made = sweep(customer).json()
    world.settle()
    route = f"/v1/sweeps/{made['id']}/cancel"
    assert customer.http.post(route).json()["jobs_by_state"] == {"stopping": 2, "cancelled": 4}
    world.settle()
    assert customer.http.post(route).json()["state"] == "cancelled"
    world.read(assert_nothing_leaks)


def test_a_sweeps_estimate_covers_all_of_its_jobs(world):
    spec = {"command": "x", "max_cost_idr": 5000, "sweep": {"grid": GRID}}
    estimate = world.customer().http.post("/v1/estimates", json=spec).json()
    assert (estimate["jobs"], estimate["max_cost_idr"]) == (6, 30_000)


def test_a_bad_sweep_or_pipeline_queues_nothing(world):
    customer = world.customer()
    for fields, complaint in [
        ({"sweep": None}, "sweep: is required"),
        ({"sweep": {"grid": {}}}, "sweep.grid: "),
        ({"sweep": {"grid": {"LR": []}}}, "sweep.grid.LR: "),
        ({"sweep": {"grid": {"NNODES": [1]}}}, "is set by Gardu"),
        ({"sweep": {"grid": GRID, "max_concurent": 2}}, "did you mean 'max_concurrent'"),
        ({"sweep": {"grid": dict.fromkeys("ABCD", (1,) * 6)}}, "makes 1296 jobs"),
        ({"sweep": {"grid": {"A": [1] * 999}}, "env": {"B": "x" * 10**5}}, "pass 32 MiB together"),
    ]:
        answer = sweep(customer, **fields)
        assert (answer.status_code, complaint in answer.json()["detail"]) == (422, True), (
            answer.text
        )
    with pytest.raises(Invalid, match="POST /v1/sweeps"):
        customer.submit(sweep={"grid": GRID})
    with pytest.raises(Invalid, match="after: 'train' is not the id"):
        customer.submit(after="train")
    customer.set_quota(max_queued_jobs=5)
    assert sweep(customer).json()["code"] == "quota_exceeded"
    assert customer.http.get("/v1/jobs").json()["items"] == []


@on_sqlite
def test_time_behind_its_sweeps_cap_does_not_time_a_job_out(new_world):
    world = new_world(queue_timeout_seconds=3)
    customer = world.customer()
    job_ids = sweep(customer).json()["job_ids"]
    world.run_for(8)
    assert states(customer, job_ids) == ["running"] * 2 + ["queued"] * 4
