"""Each layer's type, from whichever way a `config.json` has of saying it."""

from gardu.planner.config_values import Config

FULL, SLIDING, RECURRENT, HYBRID = (
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "hybrid",
)
MLP, MOE = "mlp", "moe"  # With nothing that mixes tokens.
_SAME_AS = {
    **dict.fromkeys(("attention", "indexed_attention", "deepseek_sparse_attention", "*"), FULL),
    **dict.fromkeys(("mamba", "conv", "M"), RECURRENT),
    "chunked_attention": SLIDING,
    "-": MLP,
    "E": MOE,
}


def of(config: Config) -> list[str]:
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if config.get(key):
            return [_SAME_AS.get(str(name), str(name)) for name in config.for_each_layer(key)]
    return [_by_rule(config, index) for index in range(config.layers)]


def window_tokens(config: Config) -> int:
    """0 if there is none."""
    if "use_sliding_window" in config and not config.flag("use_sliding_window"):
        return 0
    return config.number("sliding_window", "attention_chunk_size")


def has_experts(config: Config, index: int) -> bool:
    """Of a model that has some."""
    if config.get("mlp_layer_types"):
        return bool(config.for_each_layer("mlp_layer_types")[index] == "sparse")
    if "moe_layers" in config:
        return index in config.numbers("moe_layers")
    if period := config.number("expert_layer_period"):
        return index % period == config.number("expert_layer_offset")
    if index < config.number("first_k_dense_replace") or index in config.numbers("mlp_only_layers"):
        return False
    return (index + 1) % (
        config.number("decoder_sparse_step", "interleave_moe_layer_step") or 1
    ) == 0


def _by_rule(config: Config, index: int) -> str:
    for key in ("attn_layer_indices", "full_attn_idxs"):
        if key in config:
            return FULL if index in config.numbers(key) else RECURRENT
    if period := config.number("attn_layer_period"):
        return FULL if index % period == config.number("attn_layer_offset") else RECURRENT
    if interval := config.number("full_attention_interval"):
        return RECURRENT if (index + 1) % interval else FULL
    if not window_tokens(config):
        return str(config.get("layer_type", FULL))
    if interval := config.number("sliding_window_pattern"):
        return SLIDING if (index + 1) % interval else FULL
    return SLIDING if index >= config.number("max_window_layers") else FULL
