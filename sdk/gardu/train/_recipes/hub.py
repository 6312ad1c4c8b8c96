"""Fetches the files of a Hugging Face model that a recipe needs, and no others."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors

from gardu.errors import FieldError, InputError
from gardu.messages import Message, message_of
from gardu.train._recipes.prepared import remark

# Never *.py: code that comes with a model is not run.
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "*.index.json",
    "*processor_config.json",
    "hf_quant_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # The first that there is.
_WEIGHTED_MODULES = ("Dense", "LayerNorm", "WeightedLayerPooling")


class SentenceModule(NamedTuple):
    """A step of a sentence-transformers model."""

    kind: str  # The class's name, or the whole path of one that is not the library's.
    folder: Path

    def settings(self) -> Any:
        return json_settings(self.folder / "config.json")

    def has_weights(self) -> bool:
        return any((self.folder / name).is_file() for name in _WEIGHTS)


def sentence_modules(folder: Path) -> list[SentenceModule]:
    modules = []
    for entry in json_settings(folder / "modules.json"):
        try:
            is_own = entry["type"].startswith("sentence_transformers.")
            kind = entry["type"].rpartition(".")[2] if is_own else entry["type"]
            modules.append(SentenceModule(kind, folder / entry["path"]))
        except (TypeError, KeyError, AttributeError):
            raise InputError(Message("recipes.bad_modules_file")) from None
    return modules


def json_settings(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        problem = Message("recipes.settings_not_json", file=path.name, error=message_of(error))
        raise InputError(problem) from None


def fetch_settings(model: str, revision: str | None) -> Path:
    """The configuration and the tokenizer, which are enough to check the data."""
    with _explained(model, revision):
        try:
            huggingface_hub.model_info(model, revision=revision, timeout=30)
        except Exception as error:
            cached = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
            if _is_refusal(error) or not isinstance(cached, str):
                raise
            remark(f"The hub does not answer, so this is the node's own copy of {model}.")
            return Path(cached).parent
        return _download(model, revision, _SETTINGS)


def fetch_weights(model: str, folder: Path) -> None:
    _fetch_first(model, folder, _WEIGHTS)
    for module in sentence_modules(folder):
        path = os.path.relpath(module.folder, folder)
        if module.kind not in ("Transformer", "Normalize"):
            _fetch_first(model, folder, [f"{path}/config.json"])
        if module.kind in _WEIGHTED_MODULES:
            _fetch_first(model, folder, [f"{path}/{name}" for name in _WEIGHTS])


def _fetch_first(model: str, folder: Path, choices: Sequence[str]) -> None:
    commit = folder.name  # The branch may have moved since the settings were fetched.
    for single in choices:
        index = folder / f"{single}.index.json"
        names = [single]
        if index.exists():
            names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
        if not all((folder / name).exists() for name in names):
            with _explained(model, commit):
                _download(model, commit, names)
        if all((folder / name).exists() for name in names):
            return


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    return Path(
        huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns)
    )


def _is_refusal(error: Exception) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code in (401, 403, 404)


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise FieldError("model", Message("recipes.hub_gated", model=model)) from None
    except errors.RevisionNotFoundError:
        problem = Message("recipes.hub_no_revision", model=model, revision=revision)
        raise FieldError("revision", problem) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        if _is_refusal(error) or isinstance(error, errors.HFValidationError):
            raise FieldError("model", Message("recipes.hub_no_model", model=model)) from None
        sys.exit(f"'{model}' could not be fetched from Hugging Face: {error!r}")
