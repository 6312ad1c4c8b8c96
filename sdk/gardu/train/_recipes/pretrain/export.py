"""Writes the model as `transformers` reads it. A rank holds one file's weights at a time."""

import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from gardu.spec.recipes.shapes import Shape
from gardu.train._recipes.pretrain.corpus import Corpus
from gardu.train._recipes.pretrain.grid import Grid, whole
from gardu.train._recipes.pretrain.model import Decoder
from gardu.train._recipes.ranks import from_all

_FILE_BYTES = 4 * 10**9
_CLASSES = {
    "llama": "Llama",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def export(model: Decoder, grid: Grid, seq_len: int, corpus: Corpus | None, folder: Path) -> None:
    """Call on every rank. The first rank of each stage writes that stage's files."""
    # It warns that gathering over two axes takes two steps, which cannot be helped.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    is_writer = grid.rank_in_stage == 0
    files = _files(model)
    counts = from_all(len(files) if is_writer else 0)
    total = sum(counts)
    file_by_weight: dict[str, str] = {}
    for number, names in enumerate(files, sum(counts[: grid.ranks.rank]) + 1):
        weights: dict[str, Tensor] = {}
        for name in names:
            weight = whole(model.get_parameter(name).detach().to(model.dtype))
            if is_writer:
                weights.update(_renamed(model.shape, name, weight.cpu()))
        if is_writer:
            part = f"-{number:05}-of-{total:05}" if total > 1 else ""
            path = folder / f"model{part}.safetensors"
            save_file(weights, path, metadata={"format": "pt"})
            file_by_weight |= dict.fromkeys(weights, path.name)
    weight_map = {name: file for own in from_all(file_by_weight) for name, file in own.items()}
    if grid.ranks.rank != 0:
        return
    if total > 1:
        size = {"total_size": model.shape.parameters * model.dtype.itemsize}
        _write(
            folder / "model.safetensors.index.json", {"metadata": size, "weight_map": weight_map}
        )
    config = config_of(model.shape, seq_len, model.dtype)
    _write(folder / "config.json", config | {"eos_token_id": corpus and corpus.end_token})
    if corpus:
        shutil.copytree(corpus.tokenizer_dir, folder, dirs_exist_ok=True)


def config_of(shape: Shape, seq_len: int, dtype: torch.dtype) -> dict[str, Any]:
    kind = {"llama": "mixtral", "qwen3": "qwen3_moe"}[shape.style] if shape.experts else shape.style
    config = {
        "architectures": [f"{_CLASSES[kind]}ForCausalLM"],
        "model_type": kind,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_head_count,
        "head_dim": shape.head_width,
        "intermediate_size": shape.ffn,
        "hidden_act": "silu",
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied_embeddings,
        "max_position_embeddings": seq_len,
        "rope_theta": shape.rope_theta,
        "rms_norm_eps": shape.norm_eps,
        "bos_token_id": None,
        "dtype": str(dtype).removeprefix("torch."),
    }
    if shape.experts:
        config["num_experts_per_tok"] = shape.experts_per_token
        config["num_local_experts" if kind == "mixtral" else "num_experts"] = shape.experts
    if kind == "qwen3_moe":
        config |= {"moe_intermediate_size": shape.ffn, "norm_topk_prob": True}
    return config


def _files(model: Decoder) -> list[list[str]]:
    files: list[list[str]] = []
    free_bytes = 0
    for name, parameter in model.named_parameters():
        if name == "embed_tokens.weight" and not model.is_first:
            continue
        size_bytes = parameter.numel() * model.dtype.itemsize
        if size_bytes > free_bytes:
            files.append([])
            free_bytes = _FILE_BYTES
        files[-1].append(name)
        free_bytes -= size_bytes
    return files


def _renamed(shape: Shape, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    block, _, last = name.partition(".mlp.")
    if not (shape.experts and last):
        yield name if name == "lm_head.weight" else f"model.{name}", weight.contiguous()
        return
    is_mixtral = shape.style == "llama"
    prefix = f"model.{block}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
    if last == "router":
        yield f"{prefix}.gate.weight", weight.contiguous()
        return
    layer = last.replace("_stack", "_proj")
    for number, matrix in enumerate(weight.unbind(1)):
        matrix = matrix.T if layer == "down_proj" else matrix
        own = f"{prefix}.experts.{number}.{_MIXTRAL_NAMES[layer] if is_mixtral else layer}.weight"
        yield own, matrix.contiguous()


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
