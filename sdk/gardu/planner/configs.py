"""A Hugging Face `config.json` as a shape."""

from collections.abc import Mapping
from typing import Any

from gardu.planner.errors import BadField
from gardu.recipes.shapes import Shape

_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "vocab": ("vocab_size",),
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_FFN = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_UNGATED = (
    *("gpt2", "gptj", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "starcoder"),
    *("bert", "roberta", "xlm-roberta", "nemotron"),
)
# A file leaves out `tie_word_embeddings` where it is true, except in these families.
_UNTIED = ("llama", "mistral", "mixtral", "qwen", "phi", "deepseek", "olmo")
_STYLES = {"qwen2": "qwen2", "qwen2_moe": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3"}
_UNMODELLED = {
    "kv_lora_rank": "latent attention, so its KV cache is far smaller",
    "first_k_dense_replace": "some dense blocks, which are counted as blocks of experts",
    "vision_config": "a vision part, which is left out",
    "quantization_config": "quantised weights; `precision` or `method` says how they are counted",
}


def is_config(given: Mapping[str, Any]) -> bool:
    return not given.keys().isdisjoint(("model_type", "text_config", *_KEYS["hidden"]))


def shape_of(whole: Mapping[str, Any]) -> tuple[Shape, list[str]]:
    """With a note on each thing that the shape cannot say."""
    inner = whole.get("text_config")
    config = {**whole, **inner} if isinstance(inner, dict) else whole
    family = str(config.get("model_type", "llama"))
    if _flag(config, "is_encoder_decoder"):
        raise BadField("", "has an encoder and a decoder; the planner knows only decoders")
    sizes: dict[str, Any] = {name: _number(config, keys) for name, keys in _KEYS.items()}
    for name in (name for name, size in sizes.items() if not size):
        raise BadField("", f"has no '{_KEYS[name][0]}'; is it a transformer's config.json?")
    ffn = _number(config, _FFN) or sizes["hidden"] * (_number(config, ("expansion_ratio",)) or 4)
    if experts := _number(config, _EXPERTS):
        ffn = _number(config, ("moe_intermediate_size",)) or ffn
        shared = _number(config, ("n_shared_experts",))
        shared += _number(config, ("shared_expert_intermediate_size",)) // ffn
        used = _number(config, ("num_experts_per_tok", "experts_per_token")) or 2
        sizes |= {"experts": experts + shared, "experts_per_token": used + shared}
    has_one_kv = _flag(config, "multi_query") and not _flag(config, "new_decoder_architecture")
    kv_heads = 1 if has_one_kv else _number(config, ("num_key_value_heads", "num_kv_heads"))
    sizes |= {
        "ffn": ffn,
        "kv_heads": kv_heads or None,
        "head_dim": _number(config, ("v_head_dim", "head_dim")) or None,
        "tied_embeddings": config.get("tie_word_embeddings", not family.startswith(_UNTIED)),
        "gated_mlp": family != "phi" and not family.startswith(_UNGATED),
        "style": _STYLES.get(family, "llama"),
    }
    notes = [f"The model has {what}." for key, what in _UNMODELLED.items() if config.get(key)]
    return Shape.model_validate(sizes), notes


def _flag(config: Mapping[str, Any], key: str) -> bool:
    return str(config.get(key)).lower() == "true"


def _number(config: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    """The first that is there, or 0."""
    for key in (key for key in keys if config.get(key) is not None):
        text = str(config[key]).removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 10):
            raise BadField(key, "must be a whole number")
        return int(text)
    return 0
