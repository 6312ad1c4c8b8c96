"""The architectures that the planner can size, by `model_type`. Tests count their weights."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gardu.planner import mixers
from gardu.planner.architecture import Config, Layer


class Family(NamedTuple):
    defaults: Mapping[str, Any] = {}  # What a file that leaves a key out means by that.
    recurrent: Callable[[Config], Layer] | None = None  # Its layers of linear attention.
    is_gated: bool = True  # Its MLPs have three matrices.


_TIED = {"tie_word_embeddings": True}
_QWEN = {"use_sliding_window": False}
_QWEN_HYBRID = {
    "full_attention_interval": 4,
    "attn_output_gate": True,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA = _TIED | {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA2 = _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2}
_GEMMA3N = _GEMMA | {"sliding_window": 512, "sliding_window_pattern": 5, "num_key_value_heads": 2}
_GEMMA4 = _GEMMA | {"sliding_window": 512, "sliding_window_pattern": 6, "global_head_dim": 512}
_ONLY_MAMBA = {"attn_layer_indices": [], "has_mlp": False}

_PLAIN = (
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "phimoe", "glm", "glm4"),
    *("glm4_moe", "olmo", "olmo2", "olmoe", "flex_olmo", "granite", "granitemoe", "stablelm"),
    *("granitemoeshared", "exaone", "internlm3", "seed_oss", "solar_open", "minimax_m2", "helium"),
    *("bitnet", "hyperclovax", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite"),
)
_UNGATED = (
    *("phi", "gptj", "codegen", "gpt_neox", "apertus", "arcee", "jais2", "persimmon"),
    "nemotron",
)
_UNGATED_TIED = (
    *("gpt2", "gpt_neo", "gpt_bigcode", "starcoder2", "opt", "bloom", "falcon", "mpt"),
    *("bert", "roberta", "xlm-roberta"),
)
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_PLAIN, Family()),
    **dict.fromkeys(_UNGATED, Family(is_gated=False)),
    **dict.fromkeys(_UNGATED_TIED, Family(_TIED, is_gated=False)),
    **dict.fromkeys(("cohere", "ernie4_5", "minicpm3"), Family(_TIED)),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3_moe"), Family(_QWEN)),
    "qwen3": Family(_QWEN | {"head_dim": 128}),
    "smollm3": Family(_QWEN | _TIED),
    # With windows.
    "cohere2": Family(_TIED | {"sliding_window_pattern": 4}),
    **dict.fromkeys(("exaone4", "olmo3"), Family({"sliding_window_pattern": 4})),
    "gemma": Family(_TIED | {"head_dim": 256}),
    **dict.fromkeys(("gemma2", "vaultgemma"), Family(_GEMMA2)),
    "gemma3": Family(_GEMMA2 | {"sliding_window_pattern": 6, "vocab_size": 262208}),
    "gemma3n": Family(_GEMMA3N),
    "gemma4": Family(_GEMMA4),
    "gpt_oss": Family({"sliding_window_pattern": 2}),
    "llama4": Family(
        {"attention_chunk_size": 8192, "sliding_window_pattern": 4, "n_shared_experts": 1}
    ),
    # With recurrent layers.
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_moe"), Family(_QWEN_HYBRID, mixers.gated_delta_net)
    ),
    "minimax": Family({"attn_layer_period": 2}, mixers.lightning_attention),
    "jamba": Family({"attn_layer_period": 8, "attn_layer_offset": 4}, mixers.mamba),
    **dict.fromkeys(
        ("bamba", "granitemoehybrid"), Family({"attn_layer_indices": []}, mixers.mamba2)
    ),
    "falcon_h1": Family({"layer_type": "hybrid"}, mixers.mamba2),
    "nemotron_h": Family({"has_mlp": False}, mixers.mamba2, is_gated=False),
    "lfm2": Family(_TIED | {"block_auto_adjust_ff_dim": True}, mixers.short_convolution),
    **dict.fromkeys(
        ("mamba", "falcon_mamba"), Family(_ONLY_MAMBA | _TIED | {"num_heads": 1}, mixers.mamba)
    ),
    "mamba2": Family(_ONLY_MAMBA, mixers.mamba2),
}
_SAME_AS = {
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "kimi_k2": "deepseek_v3",
    "glm_moe_dsa": "deepseek_v32",
    "gemma4_unified": "gemma4",
    **dict.fromkeys(("internlm", "internlm2"), "llama"),
    **dict.fromkeys(("phi4mm", "phi4_multimodal"), "phi3"),
}


def name_of(model_type: str) -> str:
    """The language part of a multimodal model has `_text` after its family's name."""
    name = model_type.removesuffix("_text")
    return _SAME_AS.get(name, name)
