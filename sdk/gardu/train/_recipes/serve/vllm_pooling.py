"""Refuses an embedding model of which vLLM 0.35 would leave a part out, as it does in silence."""

from pathlib import Path

from gardu.errors import InputError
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
            raise InputError(f"model: '{name}' lacks the weights in {module.folder.name}/")
    if part := _left_out(folder, modules):
        raise InputError(f"model: vllm would ignore {part} of '{name}'; set engine: transformers")


def _left_out(folder: Path, modules: list[SentenceModule]) -> str | None:
    previous = None
    for module in modules:
        if module.kind == "Dropout":  # It does nothing outside training.
            continue
        if module.kind not in _MAY_FOLLOW.get(previous, ()):
            return f"the module {module.kind}"
        if module.kind == "Pooling" and not _is_plain_pooling(module):
            return "the pooling"
        if module.kind == "Dense" and not _is_plain_dense(module):
            return f"the settings in {module.folder.name}/"
        previous = module.kind
    settings = json_settings(folder / "config_sentence_transformers.json")
    if settings.get("prompts", {}).get(settings.get("default_prompt_name")):
        return "the default prompt"
    if settings.get("truncate_dim"):
        return "the truncate_dim"
    reading = json_settings(folder / "sentence_bert_config.json")
    if "message" in reading.get("modality_config", {}):
        return "the chat template"
    if reading.get("do_lower_case") and "max_seq_length" not in reading:
        return "the lower-casing"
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
