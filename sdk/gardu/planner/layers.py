"""Sizes each layer of a `config.json`."""

import math
from typing import NamedTuple

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.planner import layer_types, mixers
from gardu.planner.architecture import Layer
from gardu.planner.config_values import Config
from gardu.planner.families import Family
from gardu.planner.layer_types import FULL, HYBRID, MLP, MOE, RECURRENT, SLIDING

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
    for index, kind in enumerate(layer_types.of(config)):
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
        return attention(config)._replace(window_tokens=layer_types.window_tokens(config) or None)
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
    if found is None or kind == MLP or not layer_types.has_experts(config, index):
        return Layer(per_width * dense_ffn(config))
    if config.get("moe_latent_size"):
        raise FieldError("moe_latent_size", Message("planner.latent_experts"))
    router = config.hidden * found.routed
    widths = found.routed * found.ffn + found.shared_ffn
    return Layer(router + per_width * widths, expert_parameters=per_width * found.ffn)
