"""A DDP loop that survives a lost node, a drain or a cancel, and ends with the same weights."""

import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from gardu.train import Checkpointer, pick_device, report_progress

STEPS = int(os.environ.get("STEPS", "100"))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", "0"))  # Stands for a larger model's work.
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", "0")) or None  # None lets Gardu choose.

device = pick_device()
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())

network = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(network.to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

with Checkpointer(model, optimizer, extras={"schedule": schedule}, every_steps=SAVE_EVERY) as saves:
    done = saves.resume()
    print(f"starting after step {done}\n", end="")
    for step in range(done + 1, STEPS + 1):
        inputs = torch.randn(32, 8, device=device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        time.sleep(STEP_SECONDS)
        report_progress(step, loss=loss)
        saves.step(step)

weights = nn.utils.parameters_to_vector(network.parameters()).detach().cpu().numpy()
print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}\n", end="")
dist.barrier()
dist.destroy_process_group()
