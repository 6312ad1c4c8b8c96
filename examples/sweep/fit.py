"""Gradient descent on (x − 3)², with the point of the grid that this job was given."""

import json
import os

rate, steps = float(os.environ["LR"]), int(os.environ["STEPS"])
x = 0.0
for _ in range(steps):
    x -= rate * 2 * (x - 3)
with open(os.environ["GARDU_PROGRESS_FILE"], "a") as progress:
    print(json.dumps({"step": steps, "loss": round((x - 3) ** 2, 4)}), file=progress)
