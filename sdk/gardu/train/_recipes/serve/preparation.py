"""Fetches and checks a replica's model, before the meter starts."""

import json
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message
from gardu.protocol.agent import OUTPUTS_FOLDER
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.spec.recipes.model_options import DEBUG
from gardu.spec.recipes.serve import Serve, Source
from gardu.train._recipes import hub
from gardu.train._recipes.prepared import path_of, prepared_path
from gardu.train._recipes.serve import vllm_pooling
from gardu.train._recipes.serve.plan import ServingPlan
from gardu.train._recipes.serve.vllm import LORA_RANKS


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
        vllm_pooling.check(folder, recipe.model)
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
        from gardu.train._recipes.debug_model import make_debug_model

        return make_debug_model()
    if source.is_output:
        return Path.home() / OUTPUTS_FOLDER / source.text
    return path_of(source.text, option)


def _rank_of(adapter: Path) -> int:
    try:
        rank = int(json.loads((adapter / "adapter_config.json").read_bytes())["r"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(Message("recipes.not_an_adapter", name=adapter.name)) from None
    if rank > LORA_RANKS[-1]:
        raise InputError(Message("recipes.adapter_rank", name=adapter.name, most=LORA_RANKS[-1]))
    return rank
