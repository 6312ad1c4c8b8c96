"""This process's place among a job's ranks, and the start and end of their process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from gardu.train import pick_device


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    local_rank: int
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        """What to compute in: BF16 on a GPU that has it, and otherwise FP32."""
        has_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if has_bf16 else torch.float32

    def say(self, line: str) -> None:
        """Put a line in the job's log, once for all ranks."""
        if self.rank == 0:
            print(f"{line}\n", end="", flush=True)  # One write, so that no other line splits it.


@contextmanager
def joined() -> Iterator[Ranks]:
    """Join the ranks that torchrun started: over NCCL on GPUs, and over gloo for CPU tensors."""
    local_rank, device = int(os.environ["LOCAL_RANK"]), pick_device()
    if device.type == "cuda":
        distributed.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    else:
        distributed.init_process_group("gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), local_rank, device)
    except SystemExit:  # All ranks stop at one step. After an error, a peer may never come.
        _leave()
        raise
    _leave()


def from_all(own: object) -> list[Any]:
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered


def _leave() -> None:
    distributed.barrier()
    distributed.destroy_process_group()
