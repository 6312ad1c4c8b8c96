"""Teaches a small GPT to count, with Megatron-Core's tensor, pipeline and data parallelism."""

import argparse
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, MICRO_BATCH, MICRO_BATCHES, STEPS = 64, 16, 4, 4, 12

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--out", type=Path, default="out")
args = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tp, args.pp)
model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=4,
    hidden_size=32,
    num_attention_heads=4,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=args.tp,
    pipeline_model_parallel_size=args.pp,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),  # It needs neither Transformer Engine nor Apex.
    VOCABULARY,
    LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
).cuda()

# Each matrix is drawn whole and then cut, so that every layout starts from the same model.
for name, shard in gpt.sharded_state_dict().items():
    if name.endswith("weight") and shard.data.ndim == 2:
        seeded = torch.Generator().manual_seed(zlib.crc32(shard.key.encode()))
        whole = 0.02 * torch.randn(shard.global_shape, generator=seeded)
        shard.data.detach().copy_(whole[shard.global_slice()])

model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3, clip_grad=0.0), [model])


def forward_step(micro_batches, model):
    tokens = next(micro_batches)
    positions = torch.arange(LENGTH, device="cuda").expand(MICRO_BATCH, -1)
    output = model(tokens[:, :-1], positions, attention_mask=None, labels=tokens[:, 1:])
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


replica = parallel_state.get_data_parallel_rank()
replicas = parallel_state.get_data_parallel_world_size()
data = torch.Generator().manual_seed(0)
for step in range(1, STEPS + 1):
    starts = torch.randint(VOCABULARY, (MICRO_BATCHES, MICRO_BATCH, 1), generator=data)
    batch = (starts + torch.arange(LENGTH + 1)) % VOCABULARY
    own = batch.unflatten(0, (replicas, -1))[replica].cuda()
    model.zero_grad_buffer()
    optimizer.zero_grad()
    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(own),
        model=model,
        num_microbatches=len(own),
        seq_length=LENGTH,
        micro_batch_size=MICRO_BATCH,
    )
    optimizer.step()
    if results:  # Only the last stage has a loss.
        loss = sum(result["loss"] for result in results) / len(results)
        # In one write, so that the ranks' lines do not mix.
        print(f"rank {dist.get_rank()} step {step} loss {loss:.7f}\n", end="")

if replica == 0:
    stage = parallel_state.get_pipeline_model_parallel_rank()
    part = parallel_state.get_tensor_model_parallel_rank()
    args.out.mkdir(exist_ok=True)
    torch.save(gpt.state_dict(), args.out / f"stage-{stage}-part-{part}.pt")
dist.barrier()
dist.destroy_process_group()
