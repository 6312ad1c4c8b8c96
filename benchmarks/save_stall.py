"""How long a save holds up training: `Checkpointer.save` beside a blocking `dcp.save`.

One process trains a model of 34 million parameters with AdamW (384 MiB of state). The two kinds of
save take turns, with training steps between them, and both end on disk with fsync.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from gardu.train import Checkpointer

ROUNDS, STEPS_BETWEEN = 9, 8
TARGET = 0.25


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main(folder):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    saves = Checkpointer(model, optimizer, folder=folder / "async")

    def train():
        for _ in range(STEPS_BETWEEN):
            optimizer.zero_grad()
            model(torch.randn(32, 2048)).square().mean().backward()
            optimizer.step()

    def save_blocking():
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "blocking")

    train()
    blocking, stalls, alone, beside = [], [], [], []
    for step in range(1, ROUNDS + 1):
        blocking.append(seconds(save_blocking))
        shutil.rmtree(folder / "blocking")
        alone.append(seconds(train))
        stalls.append(seconds(lambda step=step: saves.save(step)))
        beside.append(seconds(train))
        saves.wait()
    blocked, stalled = statistics.median(blocking), statistics.median(stalls)
    slowed = statistics.median(beside) - statistics.median(alone)
    verdict = "met" if stalled <= TARGET * blocked else "MISSED"
    print(f"blocking {blocked * 1000:.0f} ms, asynchronous {stalled * 1000:.0f} ms")
    print(f"ratio {stalled / blocked:.2f} ({verdict}); the first save: {stalls[0] * 1000:.0f} ms")
    print(f"the steps beside a write: {slowed * 1000:+.0f} ms on {statistics.median(alone):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
