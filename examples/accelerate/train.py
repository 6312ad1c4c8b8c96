"""Trains a classifier with Hugging Face Accelerate, and scores it on held-out rows."""

import argparse
import os

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
args = parser.parse_args()

if os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES"):
    torch.cuda.init()  # With GPUs that cannot be used, fail rather than run on the CPU.
accelerator = Accelerator(
    # The same batches, in the same order, on any number of GPUs.
    dataloader_config=DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True),
)

torch.manual_seed(0)
features = torch.randn(1210, 8)
labels = features[:, :3].argmax(1)
network = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 3))
model, optimizer, training, held_out = accelerator.prepare(
    network,
    torch.optim.AdamW(network.parameters(), lr=1e-2),
    DataLoader(TensorDataset(features[:960], labels[:960]), batch_size=48, shuffle=True),
    DataLoader(TensorDataset(features[960:], labels[960:]), batch_size=48),
)

for step, (inputs, targets) in enumerate(training, 1):
    loss = nn.functional.cross_entropy(model(inputs), targets)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    # In one write, so that the ranks' lines do not mix.
    print(f"rank {accelerator.process_index} step {step} loss {loss.item():.7f}\n", end="")

with torch.no_grad():
    hits = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in held_out])
accelerator.print(f"{hits.sum()} of {len(hits)} held-out rows are right\n", end="")
accelerator.save_model(model, args.out)
accelerator.wait_for_everyone()
accelerator.end_training()
