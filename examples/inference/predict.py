"""Scores this node's share of the reviews. The word lists stand where your model would."""

import os
from pathlib import Path

GOOD, BAD = {"bagus", "cepat", "enak"}, {"lambat", "mahal", "rusak"}

index, count = os.environ["GARDU_SHARD_INDEX"], os.environ["GARDU_SHARD_COUNT"]
shard = Path(os.environ["GARDU_INPUTS_FILE"]).read_text().splitlines()
print(f"shard {index} of {count}: {len(shard)} files")
for review in map(Path, shard):
    words = set(review.read_text().lower().split())
    label = "positive" if len(words & GOOD) >= len(words & BAD) else "negative"
    Path(os.environ["GARDU_OUTPUT_DIR"], f"{review.stem}.label").write_text(label + "\n")
