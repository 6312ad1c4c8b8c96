"""Estimates pi by throwing darts, with a seed of its own on each node."""

import json
import os
import random
import sys
from pathlib import Path

shard, darts = int(os.environ["GARDU_SHARD_INDEX"]), int(sys.argv[1])
throws, hits = random.Random(shard), 0
for dart in range(1, darts + 1):
    hits += throws.random() ** 2 + throws.random() ** 2 <= 1
    if dart % 100_000 == 0:
        with open(os.environ["GARDU_PROGRESS_FILE"], "a") as progress:
            print(json.dumps({"step": dart, "pi": 4 * hits / dart}), file=progress)
Path(os.environ["GARDU_OUTPUT_DIR"], f"pi-{shard}.txt").write_text(f"{4 * hits / darts}\n")
