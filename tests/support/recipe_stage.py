"""`recipe_stage.py STAGE RUN` is one process of a run of `forked_recipes.py`."""

import json
import sys
from importlib import import_module

from gardu.train._recipes.__main__ import main

stage, run = sys.argv[1], json.loads(sys.argv[2])
if run.get("bf16"):  # What a GPU would compute in.
    import_module("gardu.train._recipes.ranks").Ranks.dtype = import_module("torch").bfloat16
if "piece_logits" in run:
    import_module("gardu.train._recipes.losses").PIECE_LOGITS = run["piece_logits"]
main(stage)
