"""Sweeps over a recipe. Those over a command are in test_pipelines.py."""

import json

from tests.support.world import Node


def post(customer, route, grid, **fields):
    spec = {"recipe": {"name": "pretrain"}, "sweep": {"grid": grid}} | fields
    return customer.http.post(f"/v1/{route}", json=spec)


def test_each_trial_runs_its_own_options(world):
    customer = world.customer()
    grid = {"LEARNING_RATE": ["1e-3", 0.01], "layout": [{"tp": 1}, {"tp": 2}]}
    made = post(customer, "sweeps", grid, gpus_per_node=2).json()
    assert made["grid"] == {"LEARNING_RATE": ["1e-3", "0.01"], "layout": ['{"tp": 1}', '{"tp": 2}']}
    world.settle()
    sent = {
        process.assignment.job_id: json.loads(process.assignment.recipe)
        for node in world.nodes
        for process in node.processes.values()
    }
    recipes = [sent[job_id] for job_id in made["job_ids"]]
    found = [(r["learning_rate"], r["layout"]["tp"], r["layout"]["dp"]) for r in recipes]
    assert found == [(0.001, 1, 2), (0.001, 2, 1), (0.01, 1, 2), (0.01, 2, 1)]


def test_one_trial_that_cannot_run_refuses_the_sweep_and_its_estimate(world):
    customer = world.customer()
    customer.volumes.create("corpus")
    customer.put("corpus", "a.txt", b"text")
    for grid, fields, complaint in [
        ({"data": ["corpus:/a.txt", "corpus:/b.txt"]}, {}, "trial 2 (data=corpus:/b.txt) is ref"),
        ({"tp": [1, 3]}, {"exclusive": True}, "trial 2 (tp=3) is refused: recipe.layout: "),
        ({"dp": [None, 8]}, {"exclusive": True}, "would do the same work"),
    ]:
        for route in ("estimates", "sweeps"):
            answer = post(customer, route, grid, **fields)
            assert (answer.status_code, complaint in answer.json()["detail"]) == (422, True)
    answer = post(customer, "sweeps", {"data": ["a.txt", "corpus:/a.txt"]})
    assert "the job needs 'code'" in answer.json()["detail"]
    assert customer.http.get("/v1/jobs").json()["items"] == []


def test_each_trial_has_the_price_of_its_datas_region(new_world, tmp_path):
    world = new_world(nodes=0, region="jakarta", region_stores={"batam": str(tmp_path)})
    world.nodes = [Node(world, region, 8, "cpu", region=region) for region in ("jakarta", "batam")]
    customer = world.customer()
    for region, price_idr in ("jakarta", 3600), ("batam", 7200):
        world.finance.schedule_price("cpu", price_idr, region=region)
        customer.volumes.create(region, region=region)
        customer.put(region, "a.txt", b"text")
    grid, limits = {"data": ["jakarta:/a.txt", "batam:/a.txt"]}, {"grace_period": 0}
    limits["max_runtime"] = 100
    estimate = post(customer, "estimates", grid, **limits).json()
    assert (estimate["max_cost_idr"], estimate["price_idr_per_hour"]) == (100 + 200, 7200)
    jobs = map(customer.job, post(customer, "sweeps", grid, **limits).json()["job_ids"])
    assert [(job.region, job.volumes, job.price_idr_per_gpu_hour) for job in jobs] == [
        ("jakarta", ["jakarta:ro"], 3600),
        ("batam", ["batam:ro"], 7200),
    ]
