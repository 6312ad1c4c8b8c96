"""Sizes each layer of a `config.json`."""

import math
from typing import NamedTuple

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.planner import mixers
from gardu.planner.architecture import Config, Layer
from gardu.planner.families import Family

FULL, SLIDING = "full_attention", "sliding_attention"
RECURRENT, HYBRID = "linear_attention", "hybrid"
MLP, MOE = "mlp", "moe"  # With nothing that mixes tokens.
_SAME_AS = {
    **dict.fromkeys(("attention", "indexed_attention", "deepseek_sparse_attention", "*"), FULL),
    **dict.fromkeys(("mamba", "conv", "M"), RECURRENT),
    "chunked_attention": SLIDING,
    "-": MLP,
    "E": MOE,
}
_FFN = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_SHARED_FFN = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)


class Experts(NamedTuple):
    routed: int
    per_token: int
    ffn: int
    shared_ffn: int  # Of all that every token goes through.


def stack(config: Config, family: Family) -> tuple[Layer, ...]:
    layers = []
    for index, kind in enumerate(_layer_types(config)):
        own = config_of_layer(config, index, kind)
        mixer = _mixer(own, family, kind)
        mlp = _mlp(own, family, index, kind)
        parameters = mixer.parameters + mlp.parameters + 2 * config.hidden
        # A layer's own embedding comes in through a gate, and two projections.
        parameters += 3 * config.hidden * config.number("hidden_size_per_layer_input")
        layers.append(
            mixer._replace(parameters=parameters, expert_parameters=mlp.expert_parameters)
        )
    return tuple(layers)


def config_of_layer(config: Config, index: int, kind: str) -> Config:
    """With the values that differ from layer to layer, as this one has them."""
    own = Config(config)
    if isinstance(config.get("intermediate_size"), list):
        own["intermediate_size"] = config.for_each_layer("intermediate_size")[index]
    own["shares_kv"] = index >= config.layers - config.number("num_kv_shared_layers")
    if kind != FULL:
        own["attention_k_eq_v"] = False
    elif width := config.number("global_head_dim"):
        own["head_dim"] = width
        if config.flag("attention_k_eq_v"):
            own["num_key_value_heads"] = config.number("num_global_key_value_heads") or own.kv_heads
    overrides = config.get("per_layer_config")
    for key, values in overrides.items() if isinstance(overrides, dict) else ():
        if str(key).isdecimal() and int(key) == index and isinstance(values, dict):
            own.update(values)
    return own


def experts(config: Config) -> Experts | None:
    routed = config.number("num_local_experts", "num_experts", "n_routed_experts")
    if not routed:
        return None
    per_token = config.number("num_experts_per_tok", "experts_per_token", "top_k_experts")
    ffn = config.number("moe_intermediate_size") or config.required(*_FFN)
    shared_ffn = config.number(*_SHARED_FFN) or ffn * config.number("n_shared_experts")
    if config.flag("enable_moe_block"):  # The experts are beside the usual MLP.
        shared_ffn = dense_ffn(config)
    return Experts(routed, min(per_token or 2, routed), ffn, shared_ffn)


def dense_ffn(config: Config) -> int:
    ffn = config.number("intermediate_size_mlp", "shared_intermediate_size", "block_ff_dim", *_FFN)
    ffn = ffn or config.hidden * (config.number("expansion_ratio") or 4)
    if config.flag("block_auto_adjust_ff_dim"):
        multiple = config.number("block_multiple_of") or 1
        ffn = multiple * math.ceil(2 * ffn // 3 / multiple)
    return ffn * (2 if config.flag("use_double_wide_mlp") and config.flag("shares_kv") else 1)


def _mixer(config: Config, family: Family, kind: str) -> Layer:
    if kind in (MLP, MOE):
        return Layer()
    attention = mixers.latent_attention if config.get("kv_lora_rank") else mixers.attention
    if kind == FULL:
        return attention(config)
    if kind == SLIDING:
        return attention(config)._replace(window_tokens=_window_tokens(config) or None)
    if kind == RECURRENT and family.recurrent:
        return family.recurrent(config)
    if kind == HYBRID and family.recurrent:
        one, other = attention(config), family.recurrent(config)
        return one._replace(
            parameters=one.parameters + other.parameters, state_bytes=other.state_bytes
        )
    raise FieldError("layer_types", Message("planner.unknown_layer_type", kind=kind[:60]))


def _mlp(config: Config, family: Family, index: int, kind: str) -> Layer:
    if kind not in (MLP, MOE) and config.get("has_mlp") is False:
        return Layer()
    per_width = (3 if family.is_gated else 2) * config.hidden
    found = experts(config)
    if found is None or kind == MLP or not _has_experts(config, index):
        return Layer(per_width * dense_ffn(config))
    if config.get("moe_latent_size"):
        raise FieldError("moe_latent_size", Message("planner.latent_experts"))
    router = config.hidden * found.routed
    widths = found.routed * found.ffn + found.shared_ffn
    return Layer(router + per_width * widths, expert_parameters=per_width * found.ffn)


def _layer_types(config: Config) -> list[str]:
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if config.get(key):
            return [_SAME_AS.get(str(name), str(name)) for name in config.for_each_layer(key)]
    return [_by_rule(config, index) for index in range(config.layers)]


def _window_tokens(config: Config) -> int:
    """0 if there is none."""
    if "use_sliding_window" in config and not config.flag("use_sliding_window"):
        return 0
    return config.number("sliding_window", "attention_chunk_size")


def _has_experts(config: Config, index: int) -> bool:
    """Of a model that has some."""
    if config.get("mlp_layer_types"):
        return bool(config.for_each_layer("mlp_layer_types")[index] == "sparse")
    if "moe_layers" in config:
        return index in config.numbers("moe_layers")
    if period := config.number("expert_layer_period"):
        return index % period == config.number("expert_layer_offset")
    if index < config.number("first_k_dense_replace") or index in config.numbers("mlp_only_layers"):
        return False
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step") or 1
    return (index + 1) % step == 0


def _by_rule(config: Config, index: int) -> str:
    for key in ("attn_layer_indices", "full_attn_idxs"):
        if key in config:
            return FULL if index in config.numbers(key) else RECURRENT
    if period := config.number("attn_layer_period"):
        return FULL if index % period == config.number("attn_layer_offset") else RECURRENT
    if interval := config.number("full_attention_interval"):
        return RECURRENT if (index + 1) % interval else FULL
    if not _window_tokens(config):
        return str(config.get("layer_type", FULL))
    if interval := config.number("sliding_window_pattern"):
        return SLIDING if (index + 1) % interval else FULL
    return SLIDING if index >= config.number("max_window_layers") else FULL
