"""The model named `debug`, with random weights and a token for each byte, and rows for it."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from gardu.train._recipes import chat_templates
from gardu.train._recipes.prepared import prepared_path

_END = "<|end|>"
_CONTEXT_TOKENS = 1024


def make_debug_model() -> Path:
    folder = prepared_path("debug")
    vocabulary = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=_CONTEXT_TOKENS,
        initializer_range=0.1,  # At the usual 0.02 it would give every prompt the same answer.
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=_END,
        chat_template=chat_templates.DEBUG,
        model_max_length=_CONTEXT_TOKENS,
    ).save_pretrained(folder)
    return folder


def make_debug_rows() -> Path:
    path = prepared_path("debug.jsonl")
    sums = ((left, right) for left in range(16) for right in range(16))
    rows = ({"prompt": f"{a} + {b}?", "completion": f"It is {a + b}."} for a, b in sums)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
