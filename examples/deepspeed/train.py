"""Fits a small network with DeepSpeed. Under ZeRO 3, no GPU keeps a whole layer."""

import argparse
import os

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--out", default="out")
parser.add_argument("--local_rank", type=int, default=-1)  # The `deepspeed` launcher passes it.
args = parser.parse_args()

# The `deepspeed` launcher names devices even on `cpu` slots, where Gardu sets ACCELERATE_USE_CPU.
devices = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
if devices and not os.environ.get("ACCELERATE_USE_CPU"):
    torch.cuda.init()  # With GPUs that cannot be used, fail rather than run on the CPU.
if not torch.cuda.is_available():
    # Or it would first compile a shared-memory all-reduce, which training does not use.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}

torch.manual_seed(0)
features = torch.randn(960, 8)
data = TensorDataset(features, features[:, :4].sum(1, keepdim=True).tanh())
network = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))

engine, *_ = deepspeed.initialize(args, network, model_parameters=network.parameters())
batches = DataLoader(
    data, engine.train_micro_batch_size_per_gpu(), sampler=DistributedSampler(data)
)
for step, (inputs, targets) in enumerate(batches, 1):
    loss = nn.functional.mse_loss(engine(inputs.to(engine.device)), targets.to(engine.device))
    engine.backward(loss)
    engine.step()
    # In one write, so that the ranks' lines do not mix.
    print(f"rank {dist.get_rank()} step {step} loss {loss.item():.7f}\n", end="")

engine.save_16bit_model(args.out, "model.pt")
dist.barrier()
dist.destroy_process_group()
