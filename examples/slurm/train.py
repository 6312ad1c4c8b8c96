"""Fits y = 3x. Each rank has other points, and the ranks average their gradients."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
points = torch.linspace(0, 1, 64)[dist.get_rank() :: dist.get_world_size()]
slope = torch.zeros(())
for _ in range(50):
    gradient = 2 * ((slope - 3) * points * points).mean()
    dist.all_reduce(gradient)
    slope -= gradient / dist.get_world_size()
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has the slope {slope:.3f}")
dist.barrier()
dist.destroy_process_group()
