"""Fetches and checks a replica's model, before the meter starts."""

import json
import os
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.job_folder import ROOT_VARIABLE
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.spec.recipes.model_options import DEBUG
from gardu.spec.recipes.serve import Serve, Source
from gardu.train._recipes import hub
from gardu.train._recipes.needs import large_imports
from gardu.train._recipes.prepared import path_of, prepared_path
from gardu.train._recipes.serve.plan import ServingPlan
from gardu.train._recipes.serve.vllm import LORA_RANKS

# What vLLM 0.35 can run of a sentence-transformers model.
_POOLINGS = ("cls", "cls_token", "mean", "mean_tokens", "lasttoken")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_MAY_FOLLOW = {
    None: ("Transformer",),
    "Transformer": ("Pooling",),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}


def check_and_fetch(recipe: Serve) -> ServingPlan:
    adapters = {name: _folder(Source(text), "adapters") for name, text in recipe.adapters.items()}
    ranks = [_rank_of(folder) for folder in adapters.values()]
    if recipe.engine == "transformers":
        return _for_transformers(recipe, adapters.get(recipe.endpoint))
    if hub_id := recipe.hub_model():
        folder = hub.fetch_settings(hub_id, recipe.revision)
        hub.fetch_weights(hub_id, folder)
    else:
        folder = _folder(Source(recipe.model), "model")
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    if (recipe.engine or hub_id) and not (has_weights and (folder / "config.json").is_file()):
        raise InputError(Message("recipes.model_incomplete", model=recipe.model))
    if recipe.engine and recipe.task == "embed":
        check_pooling(folder, recipe.model)
    return ServingPlan(model_folder=folder, adapters=adapters, highest_rank=max(ranks, default=0))


def _as_inference(recipe: Serve) -> BatchInfer:
    """The options under which `batch-infer` would load the same model."""
    return BatchInfer.model_construct(
        name="batch-infer",
        model=recipe.model,
        revision=recipe.revision,
        task=recipe.task,
        max_seq_len=recipe.max_model_len,
    )


def as_embedding(recipe: Serve, folder: Path) -> BatchInfer:
    """An endpoint scales its vectors to length 1 if the model does, or if it does not say."""
    modules = hub.sentence_modules(folder)
    is_normalized = not modules or modules[-1].kind == "Normalize"
    return _as_inference(recipe).model_copy(update={"normalize": is_normalized})


def _for_transformers(recipe: Serve, adapter: Path | None) -> ServingPlan:
    with large_imports():
        from gardu.train._recipes.batch_infer import embedding, generation
        from gardu.train._recipes.pretrained import Pretrained, load_tokenizer

    source, options = Source(recipe.model), _as_inference(recipe)
    folder = None if source.hub_id else _folder(source, "model")
    pretrained = Pretrained(options, is_causal=recipe.task == "generate", folder=folder)
    if (recipe.max_model_len or 0) > pretrained.context_tokens:
        most = pretrained.context_tokens
        raise InputError(Message("recipes.model_len_too_long", model=recipe.model, most=most))
    plan = ServingPlan(model_folder=pretrained.folder)
    if recipe.task == "embed":
        embedding.checked_embedder(pretrained, as_embedding(recipe, pretrained.folder))
    model = pretrained.checked_model()
    if adapter:  # The engine takes none. In FP32, since BF16 would round a small change away.
        plan.model_folder = prepared_path("merged")
        merged = generation.with_saved_adapter(model.float(), adapter).merge_and_unload()
        merged.save_pretrained(plan.model_folder)
        has_own = (adapter / "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(adapter) if has_own else pretrained.tokenizer
        tokenizer.save_pretrained(plan.model_folder)
    return plan


def _folder(source: Source, option: str) -> Path:
    if source.text == DEBUG:
        with large_imports():
            from gardu.train._recipes.debug_model import make_debug_model

        return make_debug_model()
    if source.job_folder:
        return Path(os.environ[ROOT_VARIABLE], str(source.job_folder))
    return path_of(source.text, option)


def _rank_of(adapter: Path) -> int:
    try:
        rank = int(json.loads((adapter / "adapter_config.json").read_bytes())["r"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(Message("recipes.not_an_adapter", name=adapter.name)) from None
    if rank > LORA_RANKS[-1]:
        raise InputError(Message("recipes.adapter_rank", name=adapter.name, most=LORA_RANKS[-1]))
    return rank


def check_pooling(folder: Path, name: str) -> None:
    """Refuse an embedding model of which vLLM would silently leave a part out."""
    modules = hub.sentence_modules(folder)
    for module in modules:
        if module.kind == "Dense" and not module.has_weights():
            raise InputError(
                Message("recipes.module_weights_missing", name=name, folder=module.folder.name)
            )
    if part := _left_out(folder, modules):
        raise InputError(Message("recipes.vllm_ignores", part=part, name=name))


def _left_out(folder: Path, modules: list[hub.SentenceModule]) -> Message | None:
    previous = None
    for module in modules:
        if module.kind == "Dropout":  # It does nothing outside training.
            continue
        if module.kind not in _MAY_FOLLOW.get(previous, ()):
            return Message("recipes.part_module", kind=module.kind)
        if module.kind == "Pooling" and not _is_plain_pooling(module):
            return Message("recipes.part_pooling")
        if module.kind == "Dense" and not _is_plain_dense(module):
            return Message("recipes.part_settings", folder=module.folder.name)
        previous = module.kind
    settings = hub.json_settings(folder / "config_sentence_transformers.json")
    if settings.get("prompts", {}).get(settings.get("default_prompt_name")):
        return Message("recipes.part_default_prompt")
    if settings.get("truncate_dim"):
        return Message("recipes.part_truncate_dim")
    reading = hub.json_settings(folder / "sentence_bert_config.json")
    if "message" in reading.get("modality_config", {}):
        return Message("recipes.part_chat_template")
    if reading.get("do_lower_case") and "max_seq_length" not in reading:
        return Message("recipes.part_lower_casing")
    return None


def _is_plain_pooling(pooling: hub.SentenceModule) -> bool:
    settings = pooling.settings()
    modes = [settings["pooling_mode"]] if "pooling_mode" in settings else []
    for key, is_on in settings.items():
        if key.startswith("pooling_mode_") and is_on:
            modes.append(key.removeprefix("pooling_mode_"))
    return len(modes) == 1 and modes[0] in _POOLINGS


def _is_plain_dense(dense: hub.SentenceModule) -> bool:
    settings = dense.settings()
    package, _, activation = settings.get("activation_function", "").rpartition(".")
    is_known = package.startswith("torch.nn.modules.") and activation in _ACTIVATIONS
    return is_known and not settings.get("use_residual")
