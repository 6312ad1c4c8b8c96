"""Embeds texts with sentence-transformers, so that a model's vectors are that library's own."""

from pathlib import Path
from typing import Any

import torch

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.train._recipes.batch_infer.results import Result
from gardu.train._recipes.hub import SentenceModule, json_settings, sentence_modules
from gardu.train._recipes.pretrained import Pretrained, context_tokens_of, in_brief
from gardu.train._recipes.ranks import Ranks

_AFTER_TRANSFORMER = {"Pooling", "WeightedLayerPooling", "Dense", "LayerNorm", "Dropout"}
_AFTER_TRANSFORMER |= {"Normalize"}
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


class TextEmbedder:
    def __init__(self, folder: Path, recipe: BatchInfer, ranks: Ranks) -> None:
        self._encoder = encoder = _load(folder, recipe, ranks)
        self.model = encoder[0].model
        self.is_normalized = type(encoder[-1]).__name__ == "Normalize"
        self._prompt = recipe.prefix or encoder.prompts.get(encoder.default_prompt_name)
        if encoder.tokenizer.pad_token is None:  # Padding is masked, so any token will do.
            encoder.tokenizer.pad_token = encoder.tokenizer.convert_ids_to_tokens(0)
        own = min(encoder.max_seq_length, context_tokens_of(self.model.config))
        self.max_tokens: int = recipe.max_seq_len or own
        encoder.max_seq_length = self.max_tokens

    def __call__(self, texts: list[str]) -> list[Result]:
        lengths = self.count_tokens(texts, self.max_tokens)
        vectors = self.vectors(texts, batch_size=len(texts))
        return [
            Result({"embedding": vector}, length)
            for vector, length in zip(vectors, lengths, strict=True)
        ]

    @property
    def dimensions(self) -> int:
        return int(self._encoder.get_embedding_dimension())

    def count_tokens(self, texts: list[str], most: int) -> list[int]:
        """With the prompt and the special tokens."""
        options = {"text": {"max_length": most}}
        inputs = self._encoder.preprocess(_as_text(texts), self._prompt, processing_kwargs=options)
        counts: list[int] = inputs["attention_mask"].sum(1).tolist()
        return counts

    def vectors(
        self, texts: list[str], batch_size: int, dimensions: int | None = None
    ) -> list[list[float]]:
        made = self._encoder.encode(
            _as_text(texts),
            prompt=self._prompt,
            batch_size=batch_size,
            truncate_dim=dimensions,
            convert_to_tensor=True,
            show_progress_bar=False,
        ).double()
        if self.is_normalized:  # Again, after a cut or BF16's rounding.
            made = torch.nn.functional.normalize(made)
        rounded: list[list[float]] = made.round(decimals=7).tolist()  # Half the size, in JSON.
        return rounded


def checked_embedder(pretrained: Pretrained, recipe: BatchInfer) -> TextEmbedder:
    """For `prepare`. It fetches the weights, and embeds one text on the CPU."""
    _check_modules(pretrained.folder, recipe.model)
    pretrained.checked_model()
    try:
        embedder = TextEmbedder(pretrained.folder, recipe, Ranks(0, 1, 0, torch.device("cpu")))
        embedder.vectors(["a"], batch_size=1)
    except Exception as error:  # Each module has errors of its own.
        problem = Message("recipes.cannot_embed", model=recipe.model, cause=in_brief(error))
        raise InputError(problem) from None
    most = min(pretrained.context_tokens, pretrained.tokenizer.model_max_length)
    if recipe.max_seq_len and recipe.max_seq_len > most:
        raise InputError(Message("recipes.context_too_short", model=recipe.model, most=most))
    if embedder.count_tokens([""], embedder.max_tokens)[0] >= embedder.max_tokens:
        raise InputError(Message("recipes.no_room_for_text"))
    return embedder


def _check_modules(folder: Path, name: str) -> None:
    """The library would replace some of these with a default, and only warn."""
    kind = json_settings(folder / "config_sentence_transformers.json").get("model_type")
    if kind not in (None, "SentenceTransformer"):
        raise InputError(Message("recipes.not_an_embedder", name=name, kind=kind))
    for position, module in enumerate(sentence_modules(folder)):
        if module.kind not in (_AFTER_TRANSFORMER if position else {"Transformer"}):
            raise InputError(Message("recipes.module_unsupported", name=name, kind=module.kind))
        if module.kind == "Dense" and not _activation_of(module).startswith("torch."):
            activation = _activation_of(module)
            raise InputError(Message("recipes.bad_activation", name=name, kind=activation))


def _activation_of(dense: SentenceModule) -> str:
    return str(dense.settings().get("activation_function", "torch.nn.Tanh"))


def _load(folder: Path, recipe: BatchInfer, ranks: Ranks) -> Any:
    # It takes seconds to import, which a job that generates should not pay for.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    # As in `load_model`, so that no configuration names an attention kernel to download.
    weights = {"dtype": ranks.dtype, "attn_implementation": None}
    local: dict[str, Any] = {"device": str(ranks.device), "local_files_only": True}
    if sentence_modules(folder):
        encoder = SentenceTransformer(str(folder), model_kwargs=weights, **local)
    else:
        text: dict[str, Any] = {"modality_config": _PLAIN_TEXT, "model_kwargs": weights}
        first = Transformer(str(folder), module_output_name="token_embeddings", **text)
        stages = [first, Pooling(first.get_embedding_dimension(), "mean"), Normalize()]
        encoder = SentenceTransformer(modules=stages, **local)
    for position, module in enumerate(list(encoder)):
        if recipe.pooling and isinstance(module, Pooling):
            mode: Any = "lasttoken" if recipe.pooling == "last" else recipe.pooling
            encoder[position] = Pooling(module.embedding_dimension, mode, module.include_prompt)
    if recipe.normalize and not isinstance(encoder[-1], Normalize):
        encoder.append(Normalize())
    if not recipe.normalize and isinstance(encoder[-1], Normalize):
        del encoder[-1]
    return encoder


def _as_text(texts: list[str]) -> list[dict[str, str]]:
    """A multimodal model would fetch a bare string that looks like an image's URL or path."""
    return [{"text": text} for text in texts]
