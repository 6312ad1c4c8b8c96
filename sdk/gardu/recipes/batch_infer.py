from typing import Literal

from gardu.recipes.base import Recipe


class BatchInfer(Recipe):
    name: Literal["batch-infer"]
