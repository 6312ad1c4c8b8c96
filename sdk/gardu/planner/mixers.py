"""The part of a layer that mixes tokens: its matrices, and what it keeps of a request."""

import math

from gardu.planner.architecture import Config, Layer, kv_bytes_per_token

_VALUE_BYTES = 2
_STATE_BYTES = 4  # A recurrence adds up in FP32.


def attention(config: Config) -> Layer:
    query_width, kv_width = config.heads * config.head_width, config.kv_heads * config.head_width
    widths = query_width * (3 if config.flag("attn_output_gate") else 2)
    if config.flag("shares_kv"):
        return Layer(config.hidden * widths, has_attention=True)
    widths += kv_width * (1 if config.flag("attention_k_eq_v") else 2)
    return Layer(
        config.hidden * widths,
        kv_bytes_per_token=kv_bytes_per_token(config.kv_heads, config.head_width),
        kv_heads=config.kv_heads,
        has_attention=True,
    )


def latent_attention(config: Config) -> Layer:
    """MLA caches one vector for all heads, so every rank holds the whole of it."""
    hidden, heads, query_rank = config.hidden, config.heads, config.number("q_lora_rank")
    rank, rotary = config.required("kv_lora_rank"), config.required("qk_rope_head_dim")
    key, value = config.required("qk_nope_head_dim"), config.required("v_head_dim")
    query_width = heads * (key + rotary)
    parameters = query_rank * (hidden + query_width) if query_rank else hidden * query_width
    parameters += hidden * (rank + rotary) + heads * (rank * (key + value) + value * hidden)
    # Sparse attention picks its tokens with an indexer, which caches a key of its own.
    index_key = config.number("index_head_dim")
    parameters += index_key * (hidden + query_rank * config.number("index_n_heads"))
    cached_bytes = _VALUE_BYTES * (rank + rotary + index_key)
    return Layer(parameters, kv_bytes_per_token=cached_bytes, has_attention=True)


def gated_delta_net(config: Config) -> Layer:
    key = config.required("linear_key_head_dim")
    value_heads = config.required("linear_num_value_heads")
    key_width = config.required("linear_num_key_heads") * key
    value_width = value_heads * config.required("linear_value_head_dim")
    convolved = (2 * key_width + value_width) * config.required("linear_conv_kernel_dim")
    parameters = config.hidden * (2 * key_width + 3 * value_width + 2 * value_heads)
    return _recurrent(parameters, convolved, key * value_width)


def lightning_attention(config: Config) -> Layer:
    width = config.heads * config.head_width
    return _recurrent(5 * config.hidden * width, 0, width * config.head_width)


def mamba(config: Config) -> Layer:
    width = config.required("mamba_expand", "expand") * config.hidden
    state = config.required("mamba_d_state", "state_size")
    step_rank = config.number("mamba_dt_rank", "time_step_rank") or math.ceil(config.hidden / 16)
    parameters = width * (3 * config.hidden + 2 * step_rank + 3 * state)
    return _recurrent(
        parameters, width * config.required("mamba_d_conv", "conv_kernel"), width * state
    )


def mamba2(config: Config) -> Layer:
    heads = config.required("mamba_n_heads", "mamba_num_heads", "num_heads")
    width = config.number("mamba_d_ssm") or heads * config.number("mamba_head_dim")
    width = width or config.required("mamba_expand", "expand") * config.hidden
    state = config.required("mamba_d_state", "ssm_state_size", "state_size")
    channels = width + 2 * config.required("mamba_n_groups", "n_groups") * state
    convolved = channels * config.required("mamba_d_conv", "conv_kernel")
    return _recurrent(config.hidden * (2 * width + channels + heads), convolved, width * state)


def short_convolution(config: Config) -> Layer:
    return _recurrent(4 * config.hidden**2, config.hidden * config.required("conv_L_cache"), 0)


def _recurrent(parameters: int, convolved_values: int, state_values: int) -> Layer:
    """A convolution has a weight for each value that it keeps."""
    state_bytes = _VALUE_BYTES * convolved_values + _STATE_BYTES * state_values
    return Layer(parameters + convolved_values, state_bytes=state_bytes)
