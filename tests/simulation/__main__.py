"""`make simulate`: many seeds of the simulation on SQLite. `--seed N --runs 1` repeats one."""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from gardu_server.core.settings import Settings
from gardu_server.ops.schema import open_platform
from tests.simulation.simulation import MOUNTS, Simulation

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="The first seed.")
parser.add_argument("--runs", type=int, default=20)
parser.add_argument("--events", type=int, default=5000, help="In each run.")
options = parser.parse_args()

seen, began = Counter(), time.monotonic()
for seed in range(options.seed, options.seed + options.runs):
    with tempfile.TemporaryDirectory() as folder:
        open_platform(Settings(data_dir=Path(folder)), migrate=True).close()
        mounts, gpu_counts = [*MOUNTS][seed % len(MOUNTS)], (0, 1, 2, 4)
        seen += Simulation(seed, mounts, gpu_counts, data_dir=Path(folder)).run(options.events)
    print(f"seed {seed}: sound", flush=True)
print(*(f"{count:8} {name}" for name, count in sorted(seen.items())), sep="\n")
print(f"{options.runs * options.events} events in {time.monotonic() - began:.0f} s")
