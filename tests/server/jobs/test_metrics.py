"""A job's metrics over its attempts and nodes, and jobs side by side."""

import math

import pytest
from sqlalchemy import update

from gardu.protocol.agent import Metrics
from gardu_server.jobs.comparison import ranking, service, variables
from gardu_server.jobs.models import AttemptNode
from tests.support.dashboard import HOSTILE, operators_link, signed_in
from tests.support.processes import gardu
from tests.support.recovery import on_sqlite


def node_of(world, job_id, rank=0):
    nodes = [node for node in world.nodes if node.process_of(job_id)]
    return next(node for node in nodes if node.process_of(job_id).assignment.node_rank == rank)


def points_of(customer, job_id):
    metrics = customer.client.metrics(job_id)
    return {metric.name: [(p.step, p.value) for p in metric.points] for metric in metrics}


def test_an_attempt_replaces_the_steps_that_it_did_again_but_not_the_extremes(world):
    customer = world.customer()
    job_id = customer.start(command="polite", nodes=2)
    node_of(world, job_id).measure(job_id, {"loss": {1: 5, 2: 4, 3: 1, 4: 9}, "lr": {1: 0.1}})
    node_of(world, job_id, 1).measure(job_id, {"loss": {1: 7}, "acc": {1: 0.5}})
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt").raise_for_status()
    world.run_for(60, 5)
    assert len(customer.job(job_id).attempts) == 2
    node_of(world, job_id).measure(job_id, {"loss": {3: math.inf, 4: 2}})
    assert points_of(customer, job_id) == {
        "acc": [(1, 0.5)],
        "loss": [(1, 5), (2, 4), (3, "Infinity"), (4, 2)],
        "lr": [(1, 0.1)],
    }
    [compared] = customer.client.compare([job_id]).jobs
    for _, loss, _ in customer.client.metrics(job_id), compared.metrics:
        assert (loss.last.value, loss.least.value, loss.greatest.value) == (2, 1, 9)


@on_sqlite
def test_a_node_reports_only_its_own_attempts_metrics(world):
    customer = world.customer()
    job_id = customer.start()
    own = node_of(world, job_id)
    [other] = [node for node in world.nodes if node is not own]
    curves = {"loss": {"points": [(1, 1)]}}
    other.link.receive(Metrics(attempt_id=own.process_of(job_id).report.attempt_id, curves=curves))
    assert points_of(customer, job_id) == {}


@on_sqlite
def test_the_curves_of_0_1_0_are_metrics_whether_stored_or_reported(world):
    customer = world.customer()
    job_id = customer.start()
    stored = [[1, 5, 100], [2, "NaN", None], [3, 3, 300]]
    world.write(lambda tx: tx.execute(update(AttemptNode).values(curve=stored)))
    assert points_of(customer, job_id)["tokens_per_s"] == [(1, 100), (3, 300)]
    node = node_of(world, job_id)
    report = node.process_of(job_id).report  # Its agent has restarted, and knows only the end.
    report.progress, report.curve = {"step": 4}, [(3, 2.0, 200), (4, None, 400)]
    node.sync()
    curve = customer.http.get(f"/v1/jobs/{job_id}/curve").json()["items"]
    assert [tuple(point.values()) for point in curve] == [
        *[(1, 5, None, 100), (2, None, "NaN", None), (3, 2, None, 200), (4, None, None, 400)]
    ]


def job(id_, state="succeeded", **last):
    return ranking.Trial(id_, state == "failed", last)


@pytest.mark.parametrize(
    ("names", "metric", "goal"),
    [
        ("lr loss accuracy test_acc eval_loss eval_runtime", "eval_loss", "min"),
        ("loss valAccuracy", "valAccuracy", "max"),
        ("train/loss loss acc", "loss", "min"),
        ("loss_scale F1", "F1", "max"),
        ("loss val/mAP50", "val/mAP50", "max"),
        ("lr mIoU", "mIoU", "max"),
        ("lr interval", "lr", None),
    ],
)
def test_the_default_metric_and_its_direction(names, metric, goal):
    jobs = [job("a", **dict.fromkeys(names.split(), 1))]
    assert ranking.rank(jobs, None, None)[:2] == (metric, goal)


@pytest.mark.parametrize(
    ("metric", "goal", "order"),
    [("loss", None, "cbfa"), ("loss", "max", "bfca"), ("speed", None, "cb"), ("ms", None, "bc")],
)
def test_the_order_of_jobs(metric, goal, order):
    jobs = [
        job("a", "failed", loss=0),
        job("b", loss=2, speed=1, ms=1),
        job("c", "running", loss=1, speed=2, ms=2),
        *[job("d", loss="-Infinity"), job("e"), job("f", loss=2)],
    ]
    assert ranking.rank(jobs, metric, goal).job_ids == list(order)


def test_only_what_differs_is_shown_and_nothing_like_a_secret():
    def spec(n, **more):
        env = {"SAME": "1", "MAX_TOKENS": n, "HF_TOKEN": n, "DB": f"db://me:{n}@host", **more}
        return {"env": env, "nodes": 1, "recipe": {"name": "x", "layout": {"tp": int(n)}}}

    hidden = {"HF_TOKEN": "***", "DB": "db://***@host"}
    assert variables.differing([spec("1"), spec("2", nodes="9")]) == [
        hidden | {"MAX_TOKENS": "1", "recipe.layout.tp": "1", "env.nodes": None},
        hidden | {"MAX_TOKENS": "2", "recipe.layout.tp": "2", "env.nodes": "9"},
    ]


def test_long_values_show_where_they_differ():
    specs = [{"command": f"{'x' * 300} --lr {n}", "env": {"PAD_TOKEN": n}} for n in "12"]
    assert variables.differing(specs) == [
        {"PAD_TOKEN": n, "command": f"…{'x' * 34} --lr {n}"} for n in "12"
    ]


@pytest.fixture
def swept(world):
    customer = world.customer()
    spec = {"name": "fit", "command": "x", "gpus_per_node": 1}
    sweep = customer.client.submit_sweep(spec | {"sweep": {"grid": {"LR": [1, HOSTILE, 3]}}})
    world.settle()
    world.run_for(36, 12)
    for job_id, last in zip(sweep.job_ids, (4, 1, math.nan), strict=True):
        curves = {"loss": {1: 8, 2: last}, HOSTILE: {1: 0, 2: last * 1e-5}}
        node_of(world, job_id).measure(job_id, curves)
        world.finish(job_id)
    return customer, sweep


@on_sqlite
def test_the_command_marks_the_best_trial(world, swept):
    customer, sweep = swept
    first, second, third = sweep.job_ids

    def compare(*arguments):
        return gardu("compare", *arguments, GARDU_URL=world.url, GARDU_API_KEY=customer.key)

    lines = [" ".join(line.split()) for line in compare(sweep.id).stdout.splitlines()]
    assert lines[0] == "ID NAME STATE LR loss CURVE TIME PAID"
    assert lines[1].startswith(f"* {second} fit-2 succeeded ")
    assert lines[2:] == [
        f"{first} fit-1 succeeded 1 4 █▄ 36s Rp740",
        f"{third} fit-3 succeeded 3 nan █! 36s Rp740",
        *["", f"ID {HOSTILE}", f"* {second} 1e-05", f"{first} 4e-05", f"{third} nan"],
        *["", f"* Best by the lowest last loss: fit-2 ({second})"],
    ]
    assert f'"best_job_id": "{first}"' in compare("fit-2", first, "--goal=max", "--json").stdout
    for arguments, complaint in [
        ([first, "--metric=los"], "no job has 'los'; they have"),
        ([first, sweep.id], "either jobs, or one sweep"),
    ]:
        done = compare(*arguments)
        assert (done.returncode, complaint in done.stderr) == (2, True)


@on_sqlite
def test_the_later_trials_of_a_large_sweep_have_only_the_compared_metric(swept, monkeypatch):
    customer, sweep = swept
    monkeypatch.setattr(service, "_MOST_WITH_ALL_METRICS", 1)
    jobs = customer.http.get(f"/v1/sweeps/{sweep.id}/comparison").json()["jobs"]
    names = [[metric["name"] for metric in job["metrics"]] for job in jobs]
    assert names == [[HOSTILE, "loss"], ["loss"], ["loss"]]


@on_sqlite
def test_the_pages_show_the_same_with_names_kept_as_text(world, swept):
    customer, sweep = swept
    browser = signed_in(world, operators_link(world, customer))
    page = browser.get(f"/sweeps/{sweep.id}")
    assert "fit-2 Best Succeeded" in page.text
    drawn = [found["class"] for tag, found in page.tags if tag == "path" and "class" in found]
    assert drawn == ["grid", "series-1", "series-2", "series-3"]
    assert "fit-1 Best Succeeded" in browser.get(f"/sweeps/{sweep.id}?goal=max").text
    assert "No trial has a finite" in browser.get(f"/sweeps/{sweep.id}?metric=none").text
    rest = browser.get(f"/sweeps/{sweep.id}?cursor=after.2").text
    assert ("LR=1" in rest, "LR=3" in rest) == (False, True)
    own = browser.get(f"/jobs/{sweep.job_ids[0]}")
    assert f"{HOSTILE} 4e-05 Step 2 0 Step 1 4e-05 Step 2" in own.text
    assert "<img src=x" not in page.answer.text + own.answer.text


@on_sqlite
def test_another_organisations_job_cannot_be_compared(world):
    customer = world.customer()
    job_ids = [customer.submit(), world.customer().submit()]
    assert customer.http.get("/v1/comparison", params={"job_id": job_ids}).status_code == 404
