from typing import Literal

from gardu.recipes.base import Recipe


class Finetune(Recipe):
    name: Literal["finetune"]
