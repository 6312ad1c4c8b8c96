"""Builds this rank's part of the model: shaped with no memory, then split, then given values."""

import hashlib
import math
import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from gardu.spec.recipes.pretrain import Pretrain
from gardu.train._recipes.precision import convert_to_fp8
from gardu.train._recipes.pretrain.grid import Grid, TensorGroup, local
from gardu.train._recipes.pretrain.model import Decoder

_DEVIATION = 0.02


def build(recipe: Pretrain, grid: Grid) -> Decoder:
    group = TensorGroup(grid.mesh["tp"] if grid.tp > 1 else None)
    with torch.device("meta"):
        model = Decoder(
            recipe.shape,
            grid.own_layers(recipe.shape.layers),
            group,
            grid.ranks.dtype,
            balance_weight=recipe.balance_weight / grid.grad_accum,
            recomputes=recipe.layout.activation_checkpointing,
        )
    if recipe.fp8:
        swapped = convert_to_fp8(
            model, grid.ranks.device, lambda name: _fits_fp8(model, name, grid)
        )
        grid.ranks.say(f"FP8 in {swapped} linear layers of the first stage")
    if group.mesh:
        _split_layers(model, group.mesh)
    if not grid.is_plain:
        _shard(model, grid)
    model.to_empty(device=grid.ranks.device)
    _initialise(model, recipe.seed)
    return model


def _fits_fp8(model: Decoder, name: str, grid: Grid) -> bool:
    """The side that tp splits must still suit the kernels afterwards."""
    outputs, inputs = model.get_parameter(f"{name}.weight").shape
    return (inputs if name.endswith(("o_proj", "down_proj")) else outputs) % (16 * grid.tp) == 0


def _split_layers(model: Decoder, mesh: DeviceMesh) -> None:
    # Inputs are prepared once for all projections, whose gradients then need one all-reduce.
    inputs = (Replicate(), None, None)
    plan: dict[str, ParallelStyle] = {
        "self_attn": PrepareModuleInput(input_layouts=inputs, desired_input_layouts=inputs),
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
    }
    if not model.shape.experts:
        plan["mlp"] = PrepareModuleInput(input_layouts=inputs[0], desired_input_layouts=inputs[0])
        plan["mlp.gate_proj"] = plan["mlp.up_proj"] = ColwiseParallel()
        plan["mlp.down_proj"] = RowwiseParallel()
    for block in model.layers.values():
        parallelize_module(block, mesh, plan)
    if hasattr(model, "embed_tokens"):
        parallelize_module(model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    if hasattr(model, "lm_head"):
        parallelize_module(model.lm_head, mesh, ColwiseParallel())
    # The optimizer and the gradient norm need all parameters on one mesh.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not isinstance(parameter, DTensor):
                placement = Shard(0) if name.endswith("_stack") else Replicate()
                spread = distribute_tensor(parameter, mesh, [placement], src_data_rank=None)
                module.register_parameter(name, nn.Parameter(spread))


def _shard(model: Decoder, grid: Grid) -> None:
    """Where there is one shard, FSDP2 only replicates, and keeps the weights' FP32 copy."""
    # It warns against changing an output in place, which the model never does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    units = list(model.layers.values())
    if not model.shape.tied_embeddings:
        units += [getattr(model, n) for n in ("embed_tokens", "lm_head") if hasattr(model, n)]
    for unit in [*units, model]:
        fully_shard(
            unit,
            mesh=grid.dp_mesh,
            mp_policy=MixedPrecisionPolicy(grid.ranks.dtype, reduce_dtype=torch.float32),
            reshard_after_forward=grid.zero_stage == 3 and unit is not model,
        )


@torch.no_grad()
def _initialise(model: Decoder, seed: int) -> None:
    """One whole tensor at a time, from its name and the seed, so every layout starts alike."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            local(parameter).fill_(0 if name.endswith("bias") else 1)
            continue
        digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
        generator = torch.Generator(parameter.device).manual_seed(int.from_bytes(digest[:7]))
        joins_residual = name.endswith(("o_proj.weight", "down_proj.weight", "down_stack"))
        deviation = _DEVIATION / (math.sqrt(2 * model.shape.layers) if joins_residual else 1)
        values = torch.empty(parameter.shape, device=parameter.device)
        values.normal_(std=deviation, generator=generator)
        if isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            values = distribute_tensor(values, mesh, placements, src_data_rank=None)
        local(parameter).copy_(local(values))
