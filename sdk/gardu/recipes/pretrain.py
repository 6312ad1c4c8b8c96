from typing import Literal

from gardu.recipes.base import Recipe


class Pretrain(Recipe):
    name: Literal["pretrain"]
