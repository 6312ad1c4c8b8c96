"""Plans at a platform's prices, and recipe jobs that cannot fit."""

import re

import pytest
from ruamel.yaml import YAML

from gardu import ApiError
from gardu.protocol.agent import Hardware
from gardu_server.billing import prices
from gardu_server.identity.permissions import SYSTEM
from tests.sdk.planner.test_requests import QWEN
from tests.support.midtrans import serving
from tests.support.money import SELLER
from tests.support.world import Node

ASKED = {"model": "llama-3.1-8b", "tokens": "10B"}
LARGE = {"name": "finetune", "model": "Qwen/Qwen2.5-72B-Instruct", "data": "rows.jsonl"}


def add_nodes(world, gpu_type, count, price_idr, memory_mib=81559, ports=8, **place):
    world.write(prices.set_price, SYSTEM, gpu_type, price_idr)
    for _ in range(count):
        world.nodes.append(node := Node(world, f"n{len(world.nodes)}", 8, gpu_type, **place))
        node.hello.hardware = Hardware(
            model=gpu_type,
            memory_mib=memory_mib,
            power_limit_watts=700,
            driver="580",
            links=None,
            infiniband=[f"mlx5_{port} at 400 Gbit/s" for port in range(ports)],
        )
        node.connect()


@pytest.fixture
def world(new_world):
    add_nodes(made := new_world(nodes=1, **SELLER), "h100", 4, 50_000)
    return made


def test_plans_have_the_platforms_prices_and_availability(world):
    add_nodes(world, "a100-80gb", 2, 15_000, ports=0)
    customer = world.customer(10**9)
    customer.set_terms(discount_percent=10)
    customer.start(gpu_type="h100", nodes=2, gpus_per_node=8)
    options = {(o.gpu_type, o.gpus): o for o in customer.client.plan(ASKED).options}
    cheapest = next(iter(options.values()))
    assert (cheapest.gpu_type, cheapest.price_idr_per_gpu_hour) == ("a100-80gb", 13_500)
    assert cheapest.cost_with_ppn_idr == pytest.approx(cheapest.cost_idr * 1.11, abs=1)
    assert max(options) == ("h100", 32)
    assert options["h100", 32].best_for == ["fastest"]
    assert [options["h100", gpus].availability for gpus in (16, 24)] == ["now", "queue"]
    spread = customer.client.plan(ASKED | {"gpu_type": "a100", "layout": {"dp": 16}}).options[0]
    assert spread.bottleneck_link == "Ethernet"
    assert customer.client.estimate(cheapest.spec).price_idr_per_gpu_hour == 13_500
    assert customer.client.buy_or_rent({"gpu_type": "h100"}).renting_idr_per_month == 157_680_000

    customer.set_quota(max_gpus=8)
    assert max(option.gpus for option in customer.client.plan(ASKED).options) == 8
    answer = customer.client.plan({"model": "llama-3.1-405b", "gpu_type": "h100"})
    assert (answer.options[0].fits, answer.smallest.availability) == (False, "never")


def test_a_quota_of_nothing_still_gets_a_plan(world):
    customer = world.customer()
    customer.set_quota(max_gpus=0)
    answer = customer.client.plan(ASKED)
    assert {option.availability for option in answer.options} == {"over_quota"}
    assert answer.notes[-1].endswith("is beyond your quota.")


def test_with_no_gpus_the_price_is_the_indicative_one(new_world):
    client = new_world(nodes=1).customer().client
    answer = client.plan(ASKED)
    assert answer.options[0].price_idr_per_gpu_hour == 74_000
    assert "Rp74.000 for an h200 is an indicative price." in answer.notes
    assert client.buy_or_rent({}).renting_idr_per_month == 259_296_000


def test_a_layout_comes_back_as_it_was_sent(world):
    layout = {"dp": 8, "tp": 1, "pp": 1, "zero_stage": 0, "micro_batch": 1, "grad_accum": 1}
    layout["activation_checkpointing"] = True
    answer = world.customer().http.post("/v1/plans", json=ASKED | {"layout": layout}).json()
    assert repr(answer["options"][0]["layout"]) == repr(layout)


@pytest.mark.parametrize(
    "asked",
    [
        {"model": "qwen3-4b", "layout": {"dp": 2, "tp": 4, "pp": 3}},
        {"model": "llama-3.1-405b"},
        {"model": "debug"},
        {"model": "debug", "gpu_type": "cpu", "gpus": 2},
    ],
)
def test_the_server_takes_a_plans_endpoint(world, asked):
    customer = world.customer(10**9)
    spec = customer.client.plan(asked | {"task": "serve"}).options[0].spec
    answer = customer.http.post("/v1/endpoints", json=spec)
    assert answer.status_code == 201, answer.text


@pytest.mark.parametrize("asked", [{"layout": {"pp": 2}}, {"precision": "fp8"}])
def test_cpu_slots_serve_only_a_whole_model(world, asked):
    with pytest.raises(ApiError, match="vllm, which runs on GPUs"):
        world.customer().client.plan({"model": "debug", "task": "serve", "gpu_type": "cpu"} | asked)


def test_a_region_has_its_own_price(world):
    add_nodes(world, "h100", 1, 50_000, region="batam")
    line = prices.PriceLineIn(gpu_type="h100", price_idr_per_gpu_hour=40_000, region="batam")
    world.write(prices.schedule, SYSTEM, line)
    best = world.customer().client.plan(ASKED).options[0]
    assert (best.spec["region"], best.price_idr_per_gpu_hour) == ("batam", 40_000)


def test_a_list_gives_a_list_and_a_mistake_its_place(world):
    http, judged = world.customer().http, ASKED | {"layout": {"dp": 8}}
    answers = http.post("/v1/plans", json=[judged, ASKED | {"gpu_type": "b200"}]).json()
    assert [answer["options"][0]["availability"] for answer in answers] == ["now", "never"]
    for body, cause in (
        ([judged, judged | {"gpus": 4}], "1.layout: dp × tp × pp is"),
        ([judged, {"model": "7B", "tokens": "x"}], "1.tokens: 'x' is not a count"),
        ({"model": "config.json"}, "model: there is no such file"),
        ([ASKED] * 11, "at most 10 requests with no layout"),
        ([judged] * 2001, "at most 2000"),
        ("7B", "must be a set of"),
    ):
        refusal = http.post("/v1/plans", json=body)
        assert (refusal.status_code, cause in refusal.json()["detail"]) == (422, True), refusal.text


def test_the_server_asks_the_hub_with_no_token(new_world):
    seen = []
    with serving(lambda _, path, headers, __: seen.append(headers) or (200, QWEN)) as url:
        client = new_world(nodes=0, hub_url=url).customer().client
        answer = client.plan({"model": "lab/kecil", "task": "lora", "gpus": 1})
    assert answer.options[0].spec["recipe"]["model"] == "lab/kecil"
    assert [headers["Authorization"] for headers in seen] == [None]


def refusal_of(client, spec):
    with pytest.raises(ApiError) as raised:
        client.estimate(spec)
    assert (raised.value.status, raised.value.code) == (422, "does_not_fit")
    return raised.value.detail


@pytest.mark.parametrize(
    ("gpus", "recipe", "words"),
    [
        (8, {"name": "pretrain", "model": "qwen3-8b", "layout": {"zero_stage": 0}}, "same GPUs"),
        (1, {"name": "pretrain", "model": "qwen3-8b"}, "nearest that fits is nodes: 1"),
        (1, LARGE, "nearest that fits is nodes: 1"),
        (8, LARGE | {"method": "full", "global_batch": 50}, "nearest that fits is nodes: 3"),
    ],
)
def test_a_recipe_that_cannot_fit_is_told_what_does(world, gpus, recipe, words):
    client = world.customer().client
    spec = {"gpu_type": "h100", "gpus_per_node": gpus, "recipe": recipe}
    detail = refusal_of(client, spec)
    assert words in detail
    advice = re.search(r"(nodes: .*|layout: .*)\. To run it anyway", detail)[1]
    changes = dict(YAML(typ="safe").load(f"{{{advice}}}"))
    changed = spec | {"recipe": recipe | {"layout": changes.pop("layout")}} | changes
    assert client.estimate(changed).gpus >= gpus
    assert client.estimate(spec | {"force": True}).gpus == gpus


def test_qloras_base_must_fit_one_gpu_and_offloaded_gradients_need_not(world):
    client, spec = world.customer().client, {"gpu_type": "h100", "gpus_per_node": 8}
    huge = LARGE | {"model": "meta-llama/Llama-3.1-405B", "method": "qlora"}
    detail = refusal_of(client, spec | {"recipe": huge})
    assert "so use method: lora. The nearest that fits is nodes: 2" in detail
    offloaded = LARGE | {"model": "Qwen/Qwen3-32B", "method": "full", "engine": "deepspeed"}
    offloaded |= {"offload": "optimizer", "layout": {"zero_stage": 2}}
    assert client.estimate({"gpu_type": "h100", "recipe": offloaded}).gpus == 1


def test_the_nodes_own_memory_decides(world):
    add_nodes(world, "a10g", 1, 10_000, memory_mib=23028)
    customer = world.customer()
    client, large = customer.client, {"name": "pretrain", "model": "llama-3.1-70b"}
    infer = {"name": "batch-infer", "model": "Qwen/Qwen3-14B", "data": "rows.jsonl"}
    assert "which has 22." in refusal_of(client, {"gpu_type": "a10g", "recipe": infer})
    assert client.estimate({"gpu_type": "h100", "recipe": infer}).gpus == 1
    assert (
        client.estimate({"gpu_type": "a10g", "recipe": LARGE | {"model": "lab/unknown"}}).gpus == 1
    )
    assert client.estimate({"gpu_type": "cpu", "recipe": large}).gpus == 1
    world.nodes[0].hello.host_memory_mib = 65536
    world.nodes[0].connect()
    assert "No count of these" in refusal_of(client, {"gpu_type": "cpu", "recipe": large})
    huge = {"gpu_type": "h100", "recipe": large | {"model": "llama-3.1-405b"}}
    assert "more than you can have here: nodes: 16" in refusal_of(client, huge)
    with pytest.raises(ApiError, match="force: true"):
        client.submit({"gpu_type": "cpu", "recipe": large})
    assert client.submit({"gpu_type": "cpu", "recipe": large, "force": True}).state == "queued"


@pytest.mark.parametrize(
    ("summary", "rate"),
    [({"tokens_per_s": 9000, "shape": None}, 9000), ({"tokens_per_s": "x"}, None), (7, None)],
)
def test_predicted_beside_actual(world, summary, rate):
    customer = world.customer()
    recipe = {"name": "pretrain", "model": "llama-3.2-1b", "steps": 2}
    job = customer.client.submit({"gpu_type": "h100", "recipe": recipe})
    planned = {"model": "llama-3.2-1b", "layout": job.recipe["layout"], "tokens": 2 * 256 * 4096}
    option = customer.client.plan(planned).options[0]
    assert (job.predicted.tokens_per_s, job.predicted.cost_idr) == (
        option.tokens_per_s,
        option.cost_idr,
    )
    assert job.actual is None
    world.settle()
    world.run_for(36, 4)
    [process] = filter(None, (node.process_of(job.id) for node in world.nodes))
    process.report.progress = {"step": 2, "summary": summary}
    world.finish(job.id)
    actual = customer.job(job.id).actual
    assert (actual.tokens_per_s, actual.seconds, actual.cost_idr) == (rate, 36, 500)
