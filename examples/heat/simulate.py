"""Spreads a hot spot over a unit plate with cold edges: u_t = u_xx + u_yy, by explicit steps.

Each rank owns a strip of rows, and trades its outer rows with its neighbours before every step.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--points", type=int, default=127, help="along a side, without the edges")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--out", type=Path, default="out")
args = parser.parse_args()

if os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES"):
    torch.cuda.init()  # With GPUs that cannot be used, fail rather than run on the CPU.
on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
if args.points < ranks:
    parser.error(f"{args.points} rows are too few for {ranks} ranks")

spacing = 1 / (args.points + 1)
courant = 0.2  # The time step over the spacing squared. Above 0.25 the scheme is unstable.
x = spacing * torch.arange(1, args.points + 1, dtype=torch.float64, device=device)
y = x.tensor_split(ranks)[rank].unsqueeze(1)
# The frame of zeros is the plate's edge, or the halo where there is a neighbour.
u = torch.nn.functional.pad(torch.exp(-((x - 0.5) ** 2 + (y - 0.45) ** 2) / 0.005), (1, 1, 1, 1))
strip = u[1:-1, 1:-1]

trades = []
for neighbour, outer, halo in (rank - 1, u[1], u[0]), (rank + 1, u[-2], u[-1]):
    if 0 <= neighbour < ranks:
        trades.append(dist.P2POp(dist.isend, outer, neighbour))
        trades.append(dist.P2POp(dist.irecv, halo, neighbour))

for step in range(1, args.steps + 1):
    for request in dist.batch_isend_irecv(trades) if trades else ():
        request.wait()
    strip += courant * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * strip)
    if step % 100 == 0:
        peak = strip.max()
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if rank == 0:
            print(f"time {step * courant * spacing**2:.6f} peak {peak.item():.6f}")

args.out.mkdir(exist_ok=True)
np.save(args.out / f"strip-{rank:04}.npy", strip.cpu().numpy())
dist.barrier()
dist.destroy_process_group()
