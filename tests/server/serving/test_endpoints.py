"""The life of endpoints, with a fake clock and scripted nodes."""

import io
import json
from collections import Counter
from datetime import timedelta
from zipfile import ZipFile

import pytest
from sqlalchemy import update

from gardu import ApiError, EndpointSpec, load_endpoint
from gardu.protocol.agent import Phase
from gardu.spec.recipes.serve import Serve
from gardu.train._recipes.serve import vllm
from gardu.train._recipes.serve.plan import ServingPlan
from gardu_server.billing import prices
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import org_data
from gardu_server.serving import service, traffic
from gardu_server.serving.controller import Controller
from gardu_server.serving.models import Endpoint
from tests.support.processes import ROOT
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR, Node


class Serving:
    def __init__(self, world, credit_idr=10_000_000):
        self.world, self.customer = world, world.customer(credit_idr)
        self.controller = Controller(world.platform)
        self.load, self.is_healthy = None, lambda job: True

    def deploy(self, change=service.create, **spec):
        spec = {"name": "chat"} | ({} if "model" in spec else {"command": "polite"}) | spec
        name = ["chat"] * (change is service.update)
        self.id = self.world.write(change, self.customer.caller, *name, EndpointSpec(**spec)).id
        return self.run_for(1)

    def update(self, **spec):
        return self.deploy(service.update, **spec)

    def get(self):
        return self.world.read(service.get, self.customer.caller, "chat")

    def run_for(self, seconds, step_seconds=1):
        for _ in range(0, seconds, step_seconds):
            loads = {} if self.load is None else {self.id: self.load}
            self.world.write(traffic.report, "gateway", traffic.Batch(1), loads)
            self.controller.step()
            self.world.run_for(step_seconds, step_seconds)
            for process in self.processes():
                job = process.assignment
                is_well = process.report.phase == Phase.RUNNING and self.is_healthy(job)
                process.report.is_serving = is_well and not job.is_retiring
            self.world.settle()
        return self.get()

    def processes(self):
        return [process for node in self.world.nodes for process in node.processes.values()]

    def crash(self):
        self.world.finish(self.get().newest_job_id, 1)
        return self.run_for(1)


@pytest.fixture
def serving(world):
    yield Serving(world)
    world.assert_sound()


@on_sqlite
def test_it_grows_with_load_within_its_bounds_and_shrinks_after_the_delay(serving):
    scaling = {"min_replicas": 0, "max_replicas": 3, "target_in_flight": 10, "scale_down_delay": 30}
    assert (serving.deploy(**scaling).state, serving.processes()) == ("idle", [])
    serving.load = 0.01
    assert serving.run_for(1).ready_replicas == 1
    serving.load = 500
    assert serving.run_for(4).ready_replicas == 3
    serving.load = None
    assert serving.run_for(28, 2).ready_replicas == 3
    idle = serving.run_for(5)
    assert (idle.state, idle.replicas, serving.customer.wallet().held_idr) == ("idle", [], 0)
    assert 10_000_000 - serving.customer.wallet().balance_idr == idle.cost_idr > 0


def test_a_crash_loop_backs_off_then_stops_with_its_reason_and_its_bill(serving):
    serving.deploy()
    for pause_seconds in (5, 10, 20, 40):
        assert serving.crash().reason.code == "crashed"
        assert serving.run_for(pause_seconds - 2, pause_seconds - 2).replicas == []
        assert serving.run_for(2).ready_replicas == 1
    stopped = serving.crash()
    assert (stopped.state, stopped.reason.code) == ("stopped", "crash_loop")
    assert "it failed" in stopped.reason.message
    assert stopped.newest_job_id in stopped.reason.message
    assert serving.run_for(600, 300).cost_idr == stopped.cost_idr
    assert serving.update().state == "ready"


def test_a_reason_is_in_the_language_asked_for_unless_it_was_stored_as_english(serving):
    def reason():
        answer = serving.customer.http.get("/v1/endpoints/chat", headers={"Accept-Language": "id"})
        return answer.json()["reason"]["message"]

    serving.deploy()
    job_id = serving.crash().newest_job_id
    assert reason().startswith("Salah satu replika gagal. ")
    assert reason().endswith(f"\nLihat 'gardu logs {job_id}'.")
    old = {"code": "crashed", "message": "A replica failed. It was {old}."}
    serving.world.write(lambda tx: tx.execute(update(Endpoint).values(failure=old)))
    assert reason() == old["message"]


@on_sqlite
def test_an_export_has_its_reason_in_english(serving):
    serving.deploy()
    reason = serving.crash().reason
    org_data.export(serving.world.platform, serving.customer.org_id, file := io.BytesIO())
    assert json.loads(ZipFile(file).read("endpoints.jsonl"))["failure"] == reason.model_dump()


@on_sqlite
def test_crashes_far_apart_never_stop_it(new_world):
    serving = Serving(new_world(max_replica_crashes=2, node_dead_seconds=86400))
    serving.deploy()
    for _ in range(3):
        serving.crash()
        assert serving.run_for(1500, 300).state == "ready"


def test_an_update_that_fails_is_undone_while_the_old_replica_serves(serving):
    [old] = serving.deploy().replicas
    serving.is_healthy = lambda job: not job.env
    updating = serving.update(env={"A": "1"})
    assert (updating.state, [r.state for r in updating.replicas]) == (
        "updating",
        ["ready", "starting"],
    )
    for node in serving.world.nodes:
        if node.process_of(updating.newest_job_id):
            node.fail(updating.newest_job_id, code="bad_input", retriable=False)
    undone = serving.run_for(2)
    assert (undone.state, undone.reason.code, undone.replicas) == ("ready", "rolled_back", [old])
    assert undone.spec["env"] == {}


@on_sqlite
def test_an_update_that_serves_for_a_moment_is_undone_too_and_keeps_the_notice(new_world):
    serving = Serving(world := new_world(max_replica_crashes=1))
    serving.deploy()
    world.write(prices.set_price, SYSTEM, "cpu", 90_000)
    change = serving.run_for(1).price_change
    serving.update(env={"A": "1"})
    assert [replica.is_current for replica in serving.run_for(3).replicas] == [True]
    serving.crash()
    undone = serving.run_for(2)
    assert (undone.state, undone.spec["env"], undone.price_change) == ("ready", {}, change)


@on_sqlite
def test_a_key_that_an_older_release_did_not_store_is_no_change(serving):
    def store_without_new_keys(tx):
        endpoint = tx.get(Endpoint, serving.id)
        job = dict(endpoint.template["job"])
        del job["schedule"], job["labels"]
        endpoint.template = endpoint.template | {"job": job}

    serving.deploy(min_replicas=0)
    serving.world.write(store_without_new_keys)
    serving.update(min_replicas=1)
    assert "schedule" not in serving.world.read(
        lambda tx: tx.get(Endpoint, serving.id).template["job"]
    )
    [replica] = serving.run_for(1).replicas
    assert serving.update(min_replicas=1, max_replicas=2).replicas == [replica]
    assert serving.update(env={"A": "1"}).state == "updating"


def test_replicas_that_serve_go_on_when_no_more_can_be_made(serving):
    http = serving.customer.http
    http.put("/v1/secrets/TOKEN", json={"value": "hunter2"})
    [replica] = serving.deploy(max_replicas=2, secrets=["TOKEN"]).replicas
    http.delete("/v1/secrets/TOKEN")
    serving.load = 500
    found = serving.run_for(4)
    assert (found.state, found.replicas, "TOKEN" in found.reason.message) == (
        "ready",
        [replica],
        True,
    )


def test_a_shared_model_that_is_made_to_crash_comes_back(new_world):
    serving = Serving(world := new_world(max_replica_crashes=1))
    prices_idr = {"input_price_idr_per_million": 1, "output_price_idr_per_million": 1}
    world.admin.put(
        "/v1/admin/shared-models/m", json={"endpoint_id": serving.deploy().id} | prices_idr
    )
    assert serving.customer.http.delete("/v1/endpoints/chat").status_code == 409
    serving.crash()
    assert serving.run_for(6).state == "ready"


@on_sqlite
def test_a_request_waits_for_a_replica_that_is_paid_for(new_world):
    serving = Serving(world := new_world(), 20_000)
    serving.is_healthy = lambda job: False
    serving.deploy(min_replicas=2, queue_timeout=1)
    assert serving.run_for(2).reason.code == "insufficient_funds"
    answer = serving.customer.http.post(
        "/openai/v1/completions", json={"model": "chat", "prompt": "a"}
    )
    assert answer.json()["error"]["code"] == "queue_timeout"
    world.assert_sound()


@on_sqlite
def test_callers_learn_that_it_stopped_but_not_what_it_printed(new_world):
    serving = Serving(new_world(max_replica_crashes=1))
    serving.deploy()
    assert "it failed" in serving.crash().reason.message
    asked = {"model": "chat", "prompt": "a"}
    answer = serving.customer.http.post("/openai/v1/completions", json=asked)
    assert (answer.status_code, "crash_loop" in answer.text) == (503, True)
    assert "it failed" not in answer.text


@on_sqlite
def test_an_update_on_a_full_fleet_gives_up_one_replica_at_a_time(new_world):
    serving, ready = Serving(new_world(nodes=1, gpus=2, node_dead_seconds=86400)), []
    serving.deploy(min_replicas=2)
    serving.update(min_replicas=2, env={"A": "1"})
    while (found := serving.run_for(20, 20)).state != "ready" or found.ready_replicas < 2:
        ready.append(found.ready_replicas)
        assert len(ready) < 20
    assert min(ready) == 1


def test_a_lost_replica_is_refunded_only_its_start_up_and_comes_back(serving):
    world, serving.is_healthy = serving.world, lambda job: False
    [replica] = serving.deploy().replicas
    serving.run_for(6)
    serving.is_healthy = lambda job: True
    serving.run_for(30, 1)
    next(node for node in world.nodes if node.process_of(replica.job_id)).is_silent = True
    healed = serving.run_for(17)
    assert [(r.job_id, r.state) for r in healed.replicas] == [(replica.job_id, "ready")]
    job = serving.customer.job(replica.job_id)
    assert (job.attempts[0].gpu_seconds, job.attempts[0].reason.code) == (36, "node_lost")
    assert healed.refunded_idr == 7 * PRICE_IDR // 3600
    assert (job.goodput.starting_seconds >= 7, job.goodput.lost_seconds) == (True, 0)


def test_a_new_price_is_announced_and_applies_a_day_later(new_world):
    serving = Serving(world := new_world(node_dead_seconds=86400, hold_seconds=90_000), 10**9)
    serving.deploy()
    world.write(prices.set_price, SYSTEM, "cpu", 90_000)
    announced_at, change = world.now, serving.run_for(1).price_change
    assert (change.price_idr_per_hour, change.at - announced_at) == (90_000, timedelta(days=1))

    def replica_prices():
        jobs = (serving.customer.job(replica.job_id) for replica in serving.get().replicas)
        return [job.price_idr_per_gpu_hour for job in jobs]

    serving.update(min_replicas=2)
    serving.run_for(86390, 8639)
    assert replica_prices() == [PRICE_IDR] * 2
    assert serving.run_for(16).price_change is None
    assert replica_prices() == [90_000] * 2
    world.assert_sound()


@on_sqlite
def test_a_replica_with_no_gpu_is_priced_by_its_size_and_gets_the_same_notice(new_world):
    serving = Serving(world := new_world(node_dead_seconds=86400, hold_seconds=90_000), 10**9)
    world.price_cpus(cpu_idr=1000, gib_idr=100)
    assert serving.deploy(gpus_per_node=0).price_idr_per_hour == 1100
    assert serving.update(gpus_per_node=0, cpus=2).price_idr_per_hour == 2200
    world.price_cpus(cpu_idr=2000, gib_idr=100)
    assert serving.run_for(1).price_change.price_idr_per_hour == 4200

    def replica_prices():
        return [serving.customer.job(r.job_id).price_idr_per_hour for r in serving.get().replicas]

    serving.run_for(86390, 8639)
    assert replica_prices() == [2200]
    assert (serving.run_for(16).state, replica_prices()) == ("ready", [4200])
    answer = serving.customer.http.post(
        "/v1/endpoints", json={"name": "model", "model": "debug", "gpus_per_node": 0}
    )
    assert answer.json()["detail"].startswith("model: needs a GPU")
    world.assert_sound()


def test_an_empty_wallet_pauses_it_until_a_top_up(new_world):
    serving = Serving(world := new_world(hold_seconds=5), 300)
    serving.deploy(grace_period=1)
    paused = serving.run_for(18)
    assert (paused.replicas, paused.reason.code) == ([], "insufficient_funds")
    refusal = world.http(serving.customer.key).post(
        "/openai/v1/completions", json={"model": "chat", "prompt": "a"}
    )
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (402, "insufficient_funds")
    serving.customer.credit(1000)
    assert (serving.run_for(1).state, serving.get().reason) == ("ready", None)


def test_replicas_share_the_quota_with_jobs(serving):
    serving.customer.set_quota(max_gpus=2)
    serving.customer.start()
    found = serving.deploy(min_replicas=2)
    assert (found.ready_replicas, serving.run_for(1).reason.code) == (1, "quota_exceeded")
    with pytest.raises(ApiError, match="needs 3 GPUs"):
        serving.update(min_replicas=3)


REFUSED_SPECS = [
    ({}, "model: is required"),
    (
        {"model": "debug", "min_replicas": 3, "max_replicas": 2},
        "max_replicas: must be at least",
    ),
    ({"model": "debug", "engine": "vllm"}, "engine: vllm needs GPUs"),
    ({"model": "debug", "nodes": 2}, "nodes: must be 1"),
    ({"model": "debug", "fp8": True}, "fp8: needs the engine vllm"),
    ({"model": "debug", "port": 8000}, "port: applies only to a 'command'"),
    ({"model": "debug", "engine_args": "--enable_log_req"}, "prompts in the log"),
    ({"model": "debug", "engine_args": ["--host=0.0.0.0"]}, "--host is set by Gardu"),
    ({"model": "absent:/model"}, "model: there is no volume 'absent'"),
    ({"model": "./model"}, "model: 'model' is in no volume"),
    ({"model": f"job_{'0' * 24}"}, "is not one of your jobs"),
    ({"command": "x", "health_path": "http://elsewhere/"}, "health_path: must be a path"),
    ({"command": "x", "tp": 2}, "tp: does not apply"),
]


@on_sqlite
def test_a_spec_that_cannot_serve_is_refused(world):
    http = world.customer().http
    for spec, cause in REFUSED_SPECS:
        answer = http.post("/v1/endpoints", json={"name": "chat"} | spec)
        assert (answer.status_code, cause in answer.json()["detail"]) == (422, True), answer.text


@on_sqlite
def test_a_405b_replica_is_one_gang_with_vllms_options_on_each_node(new_world, tmp_path):
    serving = Serving(world := new_world(nodes=0))
    world.write(prices.set_price, SYSTEM, "h100", 1000)
    world.nodes += [Node(world, name, 8, "h100") for name in "ab"]
    serving.customer.volumes.create("weights")
    for path in ("Llama-3.1-405B-Instruct/config.json", "id/adapter_config.json"):
        serving.customer.put("weights", path, b"{}")
    spec = load_endpoint(ROOT / "examples/serve/llama-405b.yaml", name="chat")
    serving.deploy(**spec.model_dump(exclude_unset=True), adapters={"id": "weights:/id"})
    jobs = sorted((p.assignment for p in serving.processes()), key=lambda job: job.node_rank)
    assert Counter((j.requirements[0], j.volumes[0].is_writable) for j in jobs) == {
        ("vllm==0.35.*", False): 2
    }
    plan = ServingPlan(model_folder="/m", adapters={"chat:id": "/a"}, highest_rank=20)
    gang = {"NNODES": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "2", "TMPDIR": "/tmp"}
    first, second = (
        vllm.argv(Serve.model_validate_json(job.recipe), plan, gang | {"NODE_RANK": str(rank)})
        for rank, job in enumerate(jobs)
    )
    assert {*first} - {*second} == {"--node-rank=0", "--uds=/tmp/engine.sock"}
    assert " ".join(second) == (
        "vllm serve /m --served-model-name=chat --tensor-parallel-size=8 "
        "--pipeline-parallel-size=2 --max-model-len=32768 --quantization=fp8_per_tensor "
        "--distributed-executor-backend=mp "
        "--nnodes=2 --node-rank=1 --master-addr=10.0.0.1 --master-port=2 --max-lora-rank=32 "
        "--max-loras=1 --disable-uvicorn-access-log --headless --lora-modules chat:id=/a "
        "--enable-lora"
    )
