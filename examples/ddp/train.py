"""Fits a linear model with DDP. It knows of Gardu only where to put its output."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the process group alive.

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
steps = parser.parse_args().steps

if os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES"):
    torch.cuda.init()  # With GPUs that cannot be used, fail rather than run on the CPU.
on_gpu = torch.cuda.is_available()
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(dist.get_rank())

truth = torch.tensor([[2.0], [-3.0], [0.5]], device=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=float(os.environ.get("LR", "0.05")))
for step in range(steps):
    inputs = torch.randn(64, 3, device=device)
    loss = (model(inputs) - inputs @ truth).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}")

if dist.get_rank() == 0:
    weights = " ".join(f"{weight:.2f}" for weight in model.module.weight.flatten().tolist())
    Path(os.environ.get("GARDU_OUTPUT_DIR", "."), "weights.txt").write_text(weights + "\n")
del model  # So that gloo's threads end before Python does.
dist.barrier()
dist.destroy_process_group()
