"""What the answers say about memory, speed, money and serving."""

import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gardu import InputError
from gardu.planner import ownership, plans
from gardu.planner.hardware import GIB, GPUS
from gardu.planner.market import Market, Stock
from gardu.planner.request import PlanRequest
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.job import JobSpec
from gardu.spec.recipes.shapes import KNOWN

PARAMETERS = KNOWN["llama-3.1-8b"].parameters
LARGE_FINETUNE = {"task": "finetune", "tokens": 2e9}


@pytest.mark.parametrize(
    ("engine", "stage", "each"),
    [
        ("torch", 0, 18),
        ("torch", 1, 6 + 12 / 8),
        ("torch", 2, 2 + 16 / 8),
        ("torch", 3, 16 / 8),
        ("deepspeed", 1, 4 + 12 / 8),
        ("megatron", 1, 6 + 12 / 8),
        ("nanotron", 0, 20),
    ],
)
def test_bytes_for_a_parameter(best, engine, stage, each):
    used = best(engine=engine, layout={"dp": 8, "zero_stage": stage}).memory
    assert (used.weights + used.gradients + used.optimizer) * GIB == pytest.approx(
        each * PARAMETERS
    )


def test_what_saves_memory(best):
    def used(model="llama-3.1-8b", layout=(), **asked):
        return best(model, layout={"zero_stage": 3, **dict(layout)}, **asked).memory

    plain = used()
    assert used(layout={"activation_checkpointing": True}).activations < plain.activations / 8
    assert used(layout={"tp": 4}).logits == plain.logits / 4
    assert used({"like": "llama-3.1-8b", "kv_heads": 32}).activations > plain.activations
    lora, qlora = (used(task=method) for method in ("lora", "qlora"))
    assert (round(lora.weights), round(qlora.weights), round(lora.optimizer, 1)) == (15, 5, 0.3)
    assert used(task="finetune", offload="optimizer").optimizer == 0
    assert used(task="finetune", offload="optimizer", gpu_type="gb10").optimizer == plain.optimizer


def test_experts_take_the_memory_of_all_and_the_time_of_a_few(plan):
    asked = {"gpus": 8, "layout": {"micro_batch": 8, "activation_checkpointing": True}}
    sparse, dense = (plan(name, **asked) for name in ("qwen3-30b-a3b", "qwen3-32b"))
    assert sparse.active_parameters == pytest.approx(3.35e9, rel=0.01)
    sparse, dense = sparse.options[0], dense.options[0]
    assert sparse.memory.optimizer == pytest.approx(dense.memory.optimizer, rel=0.1)
    assert sparse.tokens_per_s > 2.5 * dense.tokens_per_s


@pytest.mark.parametrize(
    ("asked", "bottleneck", "link"),
    [
        ({"layout": {"dp": 8, "micro_batch": 2}}, "compute", None),
        ({"layout": {"dp": 32}, "network": "ethernet"}, "data_parallel", "Ethernet"),
        ({"layout": {"tp": 8, "micro_batch": 4}, "gpu_type": "l40s"}, "tensor_parallel", "PCIe"),
        ({"layout": {"tp": 32, "micro_batch": 16}}, "tensor_parallel", "InfiniBand"),
        ({"layout": {"tp": 8, "micro_batch": 16}}, "tensor_parallel", "NVLink"),
        ({"layout": {"pp": 8, "grad_accum": 8}}, "pipeline", None),
        ({"layout": {}, "model": "debug"}, "kernel_launches", None),
    ],
)
def test_the_bottleneck_is_named(best, asked, bottleneck, link):
    option = best(**asked)
    assert (option.bottleneck, option.bottleneck_link) == (bottleneck, link)


def test_fp8_is_faster_but_not_twice(best):
    bf16, fp8 = (best(gpus=8, precision=precision).tokens_per_s for precision in ("bf16", "fp8"))
    assert 1.15 < fp8 / bf16 < 1.6


def test_more_gpus_stop_paying_sooner_on_ethernet(plan):
    fast, slow = (plan(tokens="100B", network=kind) for kind in ("infiniband", "ethernet"))
    assert slow.stops_paying_above_gpus < fast.stops_paying_above_gpus


def test_hours_and_rupiah_can_be_worked_out_by_hand(best):
    option = best("llama-3.1-70b", **LARGE_FINETUNE, price_idr_per_gpu_hour="Rp50.000")
    assert option.hours == pytest.approx(2e9 / option.tokens_per_s / 3600, rel=0.02)
    assert option.cost_idr == math.floor(option.gpu_hours * 50_000)
    assert option.cost_with_ppn_idr == round(option.cost_idr * 1.11)
    assert option.kwh == pytest.approx(option.gpu_hours * 0.7 * 0.85, rel=0.01)
    assert option.cost_range_idr[0] < option.cost_idr < option.cost_range_idr[1]
    assert best(tokens=2e9, gpu_type="h100").cost_idr is None


def test_faults_at_llama_3s_scale(best):
    option = best("llama-3.1-405b", tokens="15T", gpus=16384, gpu_type="h100", engine="megatron")
    assert option.faults.expected / (option.hours / 24) == pytest.approx(419 / 54, rel=0.1)
    assert 0.02 < option.faults.lost_hours / option.hours < 0.1
    assert option.faults.checkpoint_interval_seconds < 300
    assert option.gpu_hours < option.hours * 16384


def test_deadlines_and_budgets(plan):
    def asked(**limits):
        return plan("llama-3.1-70b", **LARGE_FINETUNE, **limits)

    options = asked().options
    assert options[0].best_for == ["cheapest"]
    assert options[0].cost_idr == min(option.cost_idr for option in options)
    assert asked(goal="fastest").options[0].hours == min(option.hours for option in options)
    in_time = asked(deadline="20h").options[0]
    assert in_time.best_for == ["deadline"]
    assert in_time.cost_idr == min(option.cost_idr for option in options if option.hours <= 20)
    affordable = [option for option in options if option.cost_with_ppn_idr <= 50 * 10**6]
    assert 1 < len(affordable) < len(options)
    assert asked(budget_idr="50jt").options[0].hours == min(option.hours for option in affordable)
    assert asked(deadline="1h").reason.startswith("Nothing meets the deadline. The fastest")
    assert "The cheapest" in asked(budget_idr="1jt").reason


def test_what_fits_nowhere_gets_the_reason_and_the_smallest_set_up(plan, best):
    answer = plan("llama-3.1-70b", task="finetune", gpu_type="h100", max_gpus=8)
    assert not answer.options[0].fits
    assert "for optimizer state, and has 78.1" in answer.reason
    assert f"The smallest set-up that holds it is {answer.smallest.gpus} × h100" in answer.reason
    assert answer.smallest.gpus == 24
    assert best(
        "llama-3.1-70b", task="finetune", gpu_type="h100", layout=answer.smallest.layout
    ).fits
    assert "On the same GPUs, {dp:" in plan(layout={"dp": 8, "zero_stage": 0}).reason
    assert "No count up to" in plan("llama-3.1-405b", task="finetune", seq_len="1024k").reason


def test_a_tight_fit_is_offered_where_there_is_no_other(plan):
    answer = plan("llama-3.1-70b", max_gpus=8)
    assert (answer.options[0].fits, answer.options[0].gpus, answer.reason) == (True, 8, None)
    assert any("under 10% to spare" in note for note in answer.notes)
    stocks = [Stock(GPUS["h200"], None, 8, 1, 8), Stock(GPUS["b200"], None, 8, 1, 8)]
    market = Market(stocks, {("h200", "on_demand", None): 1, ("b200", "on_demand", None): 100})
    options = plans.plan(PlanRequest(model="llama-3.1-70b"), market).options
    assert [option.gpu_type for option in options] == ["b200", "h200"]


def test_a_search_tries_its_limit_and_more_gpus_than_the_usual_batch(best):
    assert [best(max_gpus=most, goal="fastest").gpus for most in (6, 40)] == [6, 40]
    large = best("llama-3.1-405b", task="finetune", gpu_type="h100", seq_len=4096)
    assert (large.fits, large.gpus > 128, large.global_batch >= large.gpus) == (True, True, True)


def test_a_ring_that_straddles_two_nodes_uses_the_network(best):
    asked = {"layout": {"dp": 3, "tp": 4, "micro_batch": 8}, "network": "ethernet"}
    inside, across = (best(**asked, gpus_per_node=each) for each in (4, 6))
    assert inside.time_shares["tensor_parallel"] < 0.2
    assert (across.bottleneck, across.bottleneck_link) == ("tensor_parallel", "Ethernet")


def test_adapters_and_offload_take_what_the_recipe_keeps(best):
    def used(model="llama-3.1-8b", stage=3, dp=1, **asked):
        return best(model, layout={"dp": dp, "zero_stage": stage}, **asked).memory

    assert round(used(task="lora", stage=0).weights) == 2 * 15
    assert round(used("mixtral-8x7b", task="qlora").weights) == 85
    # Two 4-bit blocks or the embedding, and one unpacked matrix.
    assert used("llama-3.1-405b", task="qlora", dp=8).buffers == pytest.approx(7.1, abs=0.1)
    offloaded = {"task": "finetune", "engine": "deepspeed", "offload": "optimizer"}
    assert [round(used(stage=stage, **offloaded).gradients) for stage in (1, 2)] == [15, 0]


def test_qlora_is_a_recipe_only_where_the_base_fits_one_gpu(plan):
    small, large = (plan("llama-3.1-70b", task="qlora", gpu_type=gpu) for gpu in ("l4", "l40s"))
    assert ("recipe" in small.options[0].spec, "recipe" in large.options[0].spec) == (False, True)
    assert any("whole 4-bit base" in note for note in small.notes)


@pytest.mark.parametrize(
    ("precision", "gpu_type", "gpus", "fits"),
    [
        ("fp8", "h200", 8, True),
        ("bf16", "h100", 8, False),
        ("bf16", "h100", 16, True),
        ("int4", "gb10", 2, True),
        ("int4", "gb10", 1, False),
    ],
)
def test_serving_405b(best, precision, gpu_type, gpus, fits):
    asked = {"precision": precision, "gpu_type": gpu_type, "gpus": gpus}
    assert best("llama-3.1-405b", task="serve", **asked).fits == fits


def test_the_kv_cache_decides_the_gpus(best):
    few = best(task="serve", seq_len="8k", concurrency=16)
    assert (few.gpus, few.memory.kv_cache, few.serving.kv_cache_bytes_per_token) == (1, 16, 2**17)
    assert few.serving.idr_per_million_tokens == round(74_000 / (few.tokens_per_s * 3600) * 1e6)
    assert best(task="serve", seq_len="8k", concurrency=few.serving.max_concurrency).gpus == 1
    assert best(task="serve", seq_len="8k", concurrency=few.serving.max_concurrency + 1).gpus == 2
    alone = best(task="serve", concurrency=1, gpus=1)
    assert alone.bottleneck == "memory_bandwidth"
    assert alone.tokens_per_s < 4800e9 / (2 * PARAMETERS)


@settings(max_examples=120)
@given(
    st.fixed_dictionaries(
        {
            "model": st.sampled_from([*KNOWN, "70M", "20B"]),
            "task": st.sampled_from(["pretrain", "finetune", "lora", "qlora", "serve"]),
        },
        optional={
            "gpu_type": st.sampled_from(list(GPUS)),
            "gpus": st.sampled_from([1, 2, 3, 8, 12, 13, 64, 1000]),
            "gpus_per_node": st.sampled_from([1, 4, 6, 8]),
            "seq_len": st.sampled_from([2, 512, 32768]),
            "tokens": st.sampled_from([1, 2e9]),
            "global_batch": st.sampled_from([1, 24, 256]),
            "engine": st.sampled_from(["deepspeed", "megatron", "nanotron"]),
        },
    )
)
def test_every_option_adds_up_and_has_a_spec_that_is_valid(asked):
    if asked["task"] == "serve":
        asked = {k: v for k, v in asked.items() if k not in ("tokens", "global_batch", "engine")}
    options = []
    with suppress(InputError):
        options = plans.plan(PlanRequest(**asked, max_gpus=256, limit=3)).options
    assert options or "gpus" in asked
    for option in options:
        layout = option.layout
        assert layout["dp"] * layout["tp"] * layout["pp"] == option.nodes * option.gpus_per_node
        assert option.gpus == asked.get("gpus", option.gpus)
        assert option.global_batch == asked.get("global_batch", option.global_batch)
        assert sum(size for _, size in option.memory) == pytest.approx(option.memory_gib_per_gpu)
        assert sum(option.time_shares.values()) == pytest.approx(1)
        assert option.fits == (option.memory_gib_per_gpu <= option.usable_gib_per_gpu)
        assert 0 <= (option.mfu or 0) < 1
        spec = (EndpointSpec if option.serving else JobSpec).model_validate(option.spec)
        assert spec.nodes * spec.gpus_per_node * getattr(spec, "min_replicas", 1) == option.gpus
        assert "engine" in asked or spec.command is None


def compare(**assumptions):
    return ownership.compare(ownership.BuyOrRentRequest(**assumptions))


def test_buying_worked_out_by_hand():
    answer = compare(
        gpus=10,
        utilisation_percent=50,
        rent_idr_per_gpu_hour="50rb",
        purchase_idr_per_gpu="400jt",
        life_months=40,
        resale_percent=20,
        interest_percent=12,
        maintenance_percent=3,
        gpu_watts=700,
        host_watts_per_gpu=300,
        idle_power_percent=20,
        pue="1,5",
        power_idr_per_kwh=1000,
        space_idr_per_kw_month="1jt",
        staff_idr_per_month="5jt",
    )
    assert answer.monthly_idr == {
        "depreciation": 80_000_000,
        "interest": 24_000_000,
        "power": 4_380_000,
        "cooling": 2_190_000,
        "space": 10_000_000,
        "maintenance": 10_000_000,
        "staff": 5_000_000,
    }
    assert (answer.renting_idr_per_month, answer.cheaper) == (182_500_000, "buy")
    assert answer.break_even_month == math.ceil(4000 / (182.5 - 55.57))
    assert all(assumption.is_given for assumption in answer.assumptions)
    assert len(answer.assumptions) == len(ownership.BuyOrRentRequest.model_fields) - 1


def test_at_the_break_even_both_cost_the_same():
    even = compare(utilisation_percent=round(compare().break_even_utilisation_percent, 2))
    assert even.owning_idr_per_month == pytest.approx(even.renting_idr_per_month, rel=1e-3)
    never = compare(rent_idr_per_gpu_hour=1000)
    assert (never.break_even_utilisation_percent, never.break_even_month) == (None, None)


@pytest.mark.parametrize(("gpus", "tariff_idr"), [(8, 1444.7), (512, 1114.74), (20_000, 996.74)])
def test_plns_tariff_follows_the_load(gpus, tariff_idr):
    values = {assumption.name: assumption.value for assumption in compare(gpus=gpus).assumptions}
    assert values["power_idr_per_kwh"] == tariff_idr
