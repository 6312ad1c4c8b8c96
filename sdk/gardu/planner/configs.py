"""A Hugging Face `config.json` as a shape."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.planner import families, layers
from gardu.planner.architecture import Architecture, Config, stack_of
from gardu.spec.recipes.shapes import Shape

_MOST_LAYERS = 1000
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "n_embed")
_STYLES: dict[str, Literal["llama", "qwen2", "qwen3"]] = {
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
}
_UNMODELLED = {
    "vision_config": Message("planner.vision_left_out"),
    "audio_config": Message("planner.audio_left_out"),
    "quantization_config": Message("planner.quantised_weights"),
}


def is_config(given: Mapping[str, Any]) -> bool:
    return not given.keys().isdisjoint(("model_type", "text_config", *_WIDTH_KEYS))


def read(whole: Mapping[str, Any]) -> tuple[Shape, list[Message]]:
    """An `Architecture`, unless a plain shape says it all. With a note on what is left out."""
    model, notes = _architecture(whole)
    plain = _plain(model)
    has_window = any(layer.window_tokens for layer in model.stack)
    return (model if plain is None or has_window else plain), notes


def shape_of(whole: Mapping[str, Any]) -> tuple[Shape, list[Message]]:
    """For a job to report. Only a plain shape can travel, so any other model is refused."""
    model, notes = _architecture(whole)
    if (plain := _plain(model)) is None:
        raise FieldError("", Message("planner.not_a_plain_shape"))
    return plain, notes


def _architecture(whole: Mapping[str, Any]) -> tuple[Architecture, list[Message]]:
    inner = whole.get("text_config")
    merged = {**whole, **inner} if isinstance(inner, dict) else whole
    model_type = str(merged.get("model_type") or "llama")
    name = families.name_of(model_type)
    family = families.FAMILIES.get(name, families.Family())
    config = Config(family.defaults)
    config.update((key, value) for key, value in merged.items() if value is not None)
    if merged.get("sliding_window", ...) is None:  # Here a null means none, and not the default.
        config.pop("sliding_window", None)
    if config.flag("is_encoder_decoder"):
        raise FieldError("", Message("planner.encoder_decoder"))
    if isinstance(listed := config.get("layers_block_type"), list):
        config.setdefault("num_hidden_layers", len(listed))
    if config.layers > _MOST_LAYERS:
        raise FieldError("num_hidden_layers", Message("planner.too_many_layers", most=_MOST_LAYERS))
    if name not in families.FAMILIES:
        problem = Message("planner.unknown_architecture", model_type=model_type[:60])
        raise FieldError("model_type", problem)
    table_size = config.number("vocab_size_per_layer_input") * config.number(
        "hidden_size_per_layer_input"
    )
    # A shape's own checks are for what the pretrain recipe can build.
    model = Architecture.model_construct(
        **_sizes(config),
        gated_mlp=family.is_gated,
        style=_STYLES.get(name, "llama"),
        stack=layers.stack(config, family),
        layer_embeddings=config.layers * table_size,
    )
    if not any(layer.kv_bytes_per_token or layer.state_bytes for layer in model.stack):
        raise FieldError("", Message("planner.no_cache"))
    return model, [note for key, note in _UNMODELLED.items() if config.get(key)]


def _sizes(config: Config) -> dict[str, Any]:
    if config.heads % config.kv_heads:
        raise FieldError(
            "num_key_value_heads",
            Message("recipes.kv_heads_must_divide", kv_heads=config.kv_heads, heads=config.heads),
        )
    first = layers.config_of_layer(config, 0, "")
    sizes = {
        "layers": config.layers,
        "hidden": config.hidden,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_dim": config.number("v_head_dim", "head_dim") or None,
        "ffn": layers.dense_ffn(first),
        "vocab": config.required("vocab_size"),
        "tied_embeddings": config.flag("tie_word_embeddings"),
    }
    if experts := layers.experts(first):
        shared = experts.shared_ffn // experts.ffn
        sizes |= {
            "ffn": experts.ffn,
            "experts": experts.routed + shared,
            "experts_per_token": experts.per_token + shared,
        }
    return sizes


def _plain(model: Architecture) -> Shape | None:
    """The shape with the same weights and, but for windows, the same cache; if there is one."""
    try:
        plain = Shape.model_validate({name: getattr(model, name) for name in Shape.model_fields})
    except ValidationError:
        return None
    cached_bytes = stack_of(plain)[0].kv_bytes_per_token
    if any(layer.kv_bytes_per_token != cached_bytes or layer.state_bytes for layer in model.stack):
        return None
    unbiased = plain.model_copy(update={"style": "llama"})  # As the stack is counted.
    return plain if math.isclose(unbiased.parameters, model.parameters, rel_tol=0.002) else None
