"""Finds, checks and loads the Hugging Face model that a recipe names."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.model_options import DEBUG, ModelRecipe
from gardu.train._recipes import hub
from gardu.train._recipes.debug_model import make_debug_model, make_debug_rows
from gardu.train._recipes.prepared import path_of

_NO_LIMIT_TOKENS = 10**9

transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()  # What matters is checked here, and said once.


class Pretrained:
    """For `prepare`. The weights are fetched last, so that a bad row need not wait for them."""

    def __init__(self, recipe: ModelRecipe, *, is_causal: bool, folder: Path | None = None) -> None:
        self._name, self._is_causal = recipe.model, is_causal
        self._is_on_hub = folder is None and recipe.hub_model() is not None
        if folder:
            self.folder = folder
        elif self._is_on_hub:
            self.folder = hub.fetch_settings(recipe.model, recipe.revision)
        else:
            is_debug = recipe.model == DEBUG
            self.folder = make_debug_model() if is_debug else path_of(recipe.model, "model")
        self._check_settings()
        with self._loading():
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer = load_tokenizer(self.folder)
        self._check_kind()

    @property
    def context_tokens(self) -> int:
        return context_tokens_of(self.config)

    def version(self) -> str:
        """A hub model's commit, or else what tells that a folder's weights were replaced."""
        return self.folder.name if self._is_on_hub else folder_version(self.folder)

    def checked_model(self) -> Any:
        """On the CPU, where the weights are only mapped from their files."""
        if self._is_on_hub:
            hub.fetch_weights(self._name, self.folder)
        with self._loading():
            model, report = load_model(
                self.folder, "auto", is_causal=self._is_causal, output_loading_info=True
            )
        # transformers would fill them with random numbers. An encoder's pooler is never used.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            problem = Message("recipes.weights_missing", count=len(missing), example=missing[0])
            raise self._unusable(problem)
        return model

    def _check_settings(self) -> None:
        if not (path := self.folder / "config.json").is_file():
            if (self.folder / "adapter_config.json").is_file():
                raise self._unusable(Message("recipes.is_adapter"))
            raise self._unusable(Message("recipes.no_config"))
        with self._loading():
            settings = json.loads(path.read_bytes())
            kind = settings.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            raise self._unusable(
                Message("recipes.unknown_type", kind=str(kind), version=transformers.__version__)
            )
        if settings.get("quantization_config"):
            raise self._unusable(Message("recipes.quantised_already"))

    def _check_kind(self) -> None:
        config = self.config
        if config.is_encoder_decoder:
            raise self._unusable(Message("recipes.encoder_decoder"))
        # BERT and its kin have a causal class too, which their weights were not trained for.
        is_encoder = getattr(config, "is_decoder", True) is False and (
            type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        )
        if self._is_causal and (
            is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise self._unusable(Message("recipes.not_causal", model_type=config.model_type))
        # Without its files, transformers makes a tokenizer that has only the special tokens.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise self._unusable(Message("recipes.no_tokenizer"))

    def _unusable(self, problem: Message) -> InputError:
        return InputError(Message("recipes.unusable_model", name=self._name, problem=problem))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file format's reader has errors of its own.
            raise self._unusable(Message("recipes.not_loadable", cause=in_brief(error))) from None


def context_tokens_of(config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else _NO_LIMIT_TOKENS


def data_path(recipe: ModelRecipe) -> Path:
    return path_of(recipe.data, "data") if recipe.data else make_debug_rows()


def folder_version(folder: Path) -> str:
    """Samples each file, since weights can be hundreds of gigabytes."""
    digest = hashlib.sha256()
    of_modules = folder.glob("[0-9]*_Dense/*")
    for path in sorted(path for path in [*folder.iterdir(), *of_modules] if path.is_file()):
        size_bytes = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size_bytes, max(size_bytes // 64, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()


def in_brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def load_tokenizer(folder: Path) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_model(
    folder: Path, dtype: torch.dtype | str, *, is_causal: bool = True, **options: Any
) -> Any:
    """With SDPA, which is what transformers chooses for every model that has it."""
    kind: Any = AutoModelForCausalLM if is_causal else AutoModel
    # Said outright, or a model's configuration could name an attention kernel to download.
    options |= {"attn_implementation": None, "trust_remote_code": False}
    return kind.from_pretrained(folder, dtype=dtype, **options)
