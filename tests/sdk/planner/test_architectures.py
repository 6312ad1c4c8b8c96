"""Models that are more than a stack of like attention blocks, against transformers itself."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gardu import InputError
from gardu.planner import configs, families, plans
from gardu.planner.architecture import stack_of
from gardu.planner.hardware import GIB
from gardu.planner.request import PlanRequest
from gardu.train._recipes.speed import ModelFlops

QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 151936,
}
# Where a family's default config builds no model, or leaves out what the family is for.
CHANGES = {
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "bamba": {"attn_layer_indices": [9, 18]},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "gemma4": {
        "num_kv_shared_layers": 6,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 512,
    },
}
MULTIMODAL = "gemma3", "gemma3n", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe"


def config_of(family, **changes):
    return AutoConfig.for_model(f"{family}_text" if family in MULTIMODAL else family, **changes)


def file_of(config):
    return json.loads(config.to_json_string())


def served(model, layout, **asked):
    request = {"model": model, "task": "serve", "gpu_type": "h200", "layout": layout} | asked
    return plans.plan(PlanRequest.model_validate(request)).options[0]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_has_the_weights_that_transformers_builds(family):
    config = config_of(family, **CHANGES.get(family, {}))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    file = file_of(config)
    shape, _ = configs.read(file)
    assert shape.parameters == pytest.approx(count, rel=0.015)  # Learned positions are left out.
    if family not in CHANGES:  # Older files give only the rule for their layers.
        older = {k: v for k, v in file.items() if k not in ("layer_types", "per_layer_config")}
        assert family == "nemotron_h" or stack_of(configs.read(older)[0]) == stack_of(shape)


@pytest.mark.parametrize("is_nested", [False, True])
def test_only_the_attention_layers_of_a_hybrid_have_a_cache(is_nested):
    model = {"model_type": "other", "text_config": QWEN3_NEXT} if is_nested else QWEN3_NEXT
    option = served(model, {"tp": 1}, seq_len="128k", concurrency=32)
    assert (option.memory.kv_cache, option.serving.kv_cache_bytes_per_token) == (96, 24_576)
    state_bytes = 4 * 32 * 128 * 128 + 2 * 8192 * 4
    assert option.memory.recurrent_state * GIB == 32 * 36 * state_bytes
    # Two KV heads go to two ranks, and more ranks hold copies.
    assert served(model, {"tp": 8}, seq_len="128k", concurrency=32).memory.kv_cache == 48
    # Stages of 6 layers have one attention layer or two.
    assert served(model, {"pp": 8}, seq_len="128k", concurrency=32).memory.kv_cache == 16


@pytest.mark.parametrize(
    ("family", "tp", "tokens", "cache_bytes"),
    [
        ("gpt_oss", 1, 8192, 18 * (8192 + 128) * 2 * 8 * 64 * 2),
        ("gpt_oss", 1, 100, 36 * 100 * 2 * 8 * 64 * 2),
        ("mistral", 1, 32768, 32 * 4096 * 2 * 8 * 128 * 2),
        ("llama4", 1, 32768, (12 * 32768 + 36 * 8192) * 2 * 8 * 128 * 2),
        ("gemma3n", 1, 8192, (4 * 8192 + 16 * 512) * 2 * 2 * 256 * 2),
        ("deepseek_v3", 8, 8192, 61 * 8192 * (512 + 64) * 2),
        ("mamba2", 1, 8192, 0),
    ],
)
def test_windows_shared_caches_and_latent_attention(family, tp, tokens, cache_bytes):
    option = served(file_of(config_of(family)), {"tp": tp}, seq_len=tokens, concurrency=1)
    assert option.memory.kv_cache * GIB == cache_bytes


@pytest.mark.parametrize("family", ["glm_moe_dsa", "gemma4_unified_text"])
def test_a_family_under_another_name_has_its_weights(family):
    test_each_family_has_the_weights_that_transformers_builds(family)


def test_a_hybrid_is_not_passed_to_the_pretrain_recipe():
    answer = plans.plan(PlanRequest.model_validate({"model": QWEN3_NEXT, "gpus": 64, "limit": 1}))
    assert "recipe" not in answer.options[0].spec
    assert answer.active_parameters == pytest.approx(3.9e9, rel=0.02)


@pytest.mark.parametrize("family", ["qwen3_next", "rwkv"])
def test_a_recipe_goes_on_with_no_prediction_for_a_model_that_is_no_plain_shape(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(family))
    flops = ModelFlops(model)
    assert (flops.shape, flops.training([8]) > 0) == (None, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "rwkv"}, "model.model_type: 'rwkv' is not an architecture"),
        ({"layer_types": ["new_attention"] * 48}, "model.layer_types: has 'new_attention'"),
        ({"layer_types": ["full_attention"]}, "an item for each of the 48 layers"),
        ({"model_type": None}, "model.layer_types: has 'linear_attention'"),
        ({"linear_key_head_dim": 0}, "has no 'linear_key_head_dim'"),
        ({"num_hidden_layers": 10**8}, "must be at most 1000"),
    ],
)
def test_what_cannot_be_sized_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        served(QWEN3_NEXT | change, {"tp": 1})
