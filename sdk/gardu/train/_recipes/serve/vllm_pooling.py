"""Refuses an embedding model of which vLLM 0.35 would leave a part out, as it does in silence."""

from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message
from gardu.train._recipes.hub import SentenceModule, json_settings, sentence_modules

_POOLINGS = ("cls", "cls_token", "mean", "mean_tokens", "lasttoken")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_MAY_FOLLOW = {
    None: ("Transformer",),
    "Transformer": ("Pooling",),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}


def check(folder: Path, name: str) -> None:
    modules = sentence_modules(folder)
    for module in modules:
        if module.kind == "Dense" and not module.has_weights():
            raise InputError(
                Message("recipes.module_weights_missing", name=name, folder=module.folder.name)
            )
    if part := _left_out(folder, modules):
        raise InputError(Message("recipes.vllm_ignores", part=part, name=name))


def _left_out(folder: Path, modules: list[SentenceModule]) -> Message | None:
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
    settings = json_settings(folder / "config_sentence_transformers.json")
    if settings.get("prompts", {}).get(settings.get("default_prompt_name")):
        return Message("recipes.part_default_prompt")
    if settings.get("truncate_dim"):
        return Message("recipes.part_truncate_dim")
    reading = json_settings(folder / "sentence_bert_config.json")
    if "message" in reading.get("modality_config", {}):
        return Message("recipes.part_chat_template")
    if reading.get("do_lower_case") and "max_seq_length" not in reading:
        return Message("recipes.part_lower_casing")
    return None


def _is_plain_pooling(pooling: SentenceModule) -> bool:
    settings = pooling.settings()
    modes = [settings["pooling_mode"]] if "pooling_mode" in settings else []
    for key, is_on in settings.items():
        if key.startswith("pooling_mode_") and is_on:
            modes.append(key.removeprefix("pooling_mode_"))
    return len(modes) == 1 and modes[0] in _POOLINGS


def _is_plain_dense(dense: SentenceModule) -> bool:
    settings = dense.settings()
    package, _, activation = settings.get("activation_function", "").rpartition(".")
    is_known = package.startswith("torch.nn.modules.") and activation in _ACTIVATIONS
    return is_known and not settings.get("use_residual")
