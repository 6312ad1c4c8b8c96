"""Turns text into tokens: as bytes, or with a Hugging Face tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gardu.errors import FieldError, InputError
from gardu.messages import Message
from gardu.spec.recipes.pretrain import BYTE_TOKENS, BYTES, Pretrain
from gardu.train._recipes.needs import require_packages
from gardu.train._recipes.prepared import path_of

_END = "<|endoftext|>"


class ByteTokenizer:
    size = BYTE_TOKENS
    end_token = BYTE_TOKENS - 1

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        return [text.encode() for text in texts]

    def save(self, folder: Path) -> None:
        """As a byte-level BPE with no merges, which spells unprintable bytes from U+0100 on."""
        hidden = [*range(33), *range(127, 161), 173]
        vocab = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
        bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": self.end_token, "content": _END, "special": True, **flags}],
            "pre_tokenizer": bytewise,
            "decoder": bytewise,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))


class PretrainedTokenizer:
    def __init__(self, name: str, folder: Path) -> None:
        self._tokenizer = _loaded(name, folder)
        if self._tokenizer.eos_token_id is None:
            raise InputError(Message("recipes.no_end_token", name=name))
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.end_token: int = self._tokenizer.eos_token_id

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        return list(encoded["input_ids"])

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


Tokenizer = ByteTokenizer | PretrainedTokenizer


def tokenizer_of(recipe: Pretrain) -> Tokenizer:
    if recipe.tokenizer == BYTES:
        return ByteTokenizer()
    require_packages("transformers")
    hub_id = recipe.hub_model()
    folder = _fetched(hub_id) if hub_id else path_of(recipe.tokenizer, "tokenizer")
    return PretrainedTokenizer(recipe.tokenizer, folder)


def _fetched(hub_id: str) -> Path:
    from gardu.train._recipes.hub import fetch_settings

    try:
        return fetch_settings(hub_id, None)
    except FieldError as error:
        raise FieldError("tokenizer", error.problem) from None


def _loaded(name: str, folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        problem = Message("recipes.tokenizer_not_loadable", name=name, cause=cause)
        raise InputError(problem) from None
