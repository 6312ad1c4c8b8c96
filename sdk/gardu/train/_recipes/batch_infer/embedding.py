"""Embeds texts, as the model's sentence-transformers settings say if it has them."""

import json
from pathlib import Path
from typing import Any

import torch

from gardu.errors import InputError
from gardu.recipes.batch_infer import BatchInfer
from gardu.train._recipes.batch_infer.batches import Result, model_inputs
from gardu.train._recipes.pretrained import Pretrained, load_model
from gardu.train._recipes.ranks import Ranks

_POOLINGS = {"mean_tokens": "mean", "mean": "mean", "cls_token": "cls", "cls": "cls"}
_POOLINGS |= {"lasttoken": "last"}
_PLAIN_STAGES = ("Transformer", "Pooling", "Normalize")


class Embedder:
    def __init__(self, folder: Path, recipe: BatchInfer, ranks: Ranks) -> None:
        self.model = load_model(folder, ranks.dtype, is_causal=False).to(ranks.device)
        self.model.config.use_cache = False
        self._device, self._normalize = ranks.device, recipe.normalize
        self._pooling = pooling_of(folder, recipe)
        self._pad_id = getattr(self.model.config, "pad_token_id", None) or 0

    def __call__(self, texts: list[list[int]]) -> list[Result]:
        inputs = model_inputs(texts, self._pad_id, "right", self._device)
        states, mask = self.model(**inputs).last_hidden_state.float(), inputs["attention_mask"]
        if self._pooling == "mean":
            vectors = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        else:
            position = 0 if self._pooling == "cls" else mask.sum(1) - 1
            vectors = states[torch.arange(len(texts), device=self._device), position]
        if self._normalize:
            vectors = torch.nn.functional.normalize(vectors)
        rounded = vectors.double().round(decimals=7).tolist()  # Half the size, in JSON.
        return [
            Result({"embedding": vector}, len(text))
            for vector, text in zip(rounded, texts, strict=True)
        ]


def pooling_of(folder: Path, recipe: BatchInfer) -> str:
    modes = []
    for stage in _settings(folder / "modules.json") or []:
        kind = stage["type"].rpartition(".")[2]
        if kind not in _PLAIN_STAGES:
            raise InputError(f"model: '{recipe.model}' has a {kind} stage, which is not supported")
        if kind == "Pooling":
            settings = _settings(folder / stage["path"] / "config.json")
            flags = [key for key, is_on in settings.items() if is_on is True]
            modes += [f.removeprefix("pooling_mode_") for f in flags if "pooling_mode_" in f]
            modes += [str(settings["pooling_mode"])] if "pooling_mode" in settings else []
    if recipe.pooling or not modes:
        return recipe.pooling or "mean"
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        own = " and ".join(modes)
        raise InputError(f"pooling: the model's own ({own}) is not supported; name another")
    return _POOLINGS[modes[0]]


def token_limit(pretrained: Pretrained, recipe: BatchInfer) -> int:
    most: int = min(pretrained.context_tokens, pretrained.tokenizer.model_max_length)
    if (recipe.max_seq_len or 0) > most:
        raise InputError(f"max_seq_len: '{recipe.model}' reads at most {most} tokens")
    if (
        recipe.max_seq_len
        and recipe.max_seq_len <= pretrained.tokenizer.num_special_tokens_to_add()
    ):
        raise InputError("max_seq_len: leaves no room for any text")
    own = _settings(pretrained.folder / "sentence_bert_config.json").get("max_seq_length")
    return recipe.max_seq_len or min(own or most, most)


def _settings(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
