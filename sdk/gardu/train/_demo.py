"""The demo's job: a plain DDP script, in which a small network learns to tell spirals apart."""

import hashlib
import json
import math
import os
from pathlib import Path

import torch

# Its functions' defaults are the process group of the time. If DDP imported it later, gloo's
# threads would outlive destroy_process_group(), and one could abort Python as it exits.
import torch.distributed.nn
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from gardu.train import pick_device

STEPS = 300


def spirals(count: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (count,), generator=generator)
    radius = 0.2 + torch.rand(count, generator=generator)
    angle = 6 * radius + math.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points + 0.04 * torch.randn(count, 2, generator=generator), labels


def say(line: str) -> None:
    print(f"{line}\n", end="")  # One write, so that two ranks' lines cannot mix.


def train(device: torch.device) -> None:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    say(f"rank {rank} of {ranks} on {device}, over {distributed.get_backend()}")
    # Each rank starts from its own weights and sees its own data, so only DDP can make them agree.
    generator = torch.manual_seed(rank)
    network = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)
    )
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, STEPS + 1):
        points, labels = spirals(128, generator)
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if rank == 0 and (step == 1 or step % 50 == 0):
            say(f"step {step:3d}  loss {loss.item():.4f}")
            with open(os.environ["GARDU_PROGRESS_FILE"], "a") as progress:
                progress.write(json.dumps({"step": step, "loss": loss.item()}) + "\n")
    weights = nn.utils.parameters_to_vector(network.parameters()).detach().cpu()
    say(f"rank {rank} weights sha256 {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")
    if rank == 0:
        torch.save(network.state_dict(), Path(os.environ["GARDU_OUTPUT_DIR"], "model.pt"))


def main() -> None:
    device = pick_device()
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
