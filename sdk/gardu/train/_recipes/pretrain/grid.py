"""Which part of a layout this rank is."""

from typing import Any

from torch import distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gardu.spec.recipes.layout import Layout
from gardu.train._recipes.ranks import Ranks


class Grid:
    """Neighbouring ranks, which share a node, talk the most: tp, then the shards of dp."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        if not (layout.dp and layout.micro_batch and layout.grad_accum):
            raise ValueError("the layout has not been fitted")
        self.ranks = ranks
        self.dp, self.tp, self.pp = layout.dp, layout.tp, layout.pp
        self.micro_batch, self.grad_accum = layout.micro_batch, layout.grad_accum
        self.zero_stage = layout.zero_stage or 0
        shards = (layout.dp_shard or self.dp) if self.zero_stage else 1
        self._is_replicated = shards < self.dp
        self.mesh = init_device_mesh(
            ranks.device.type,
            (self.pp, self.dp // shards, shards, self.tp),
            mesh_dim_names=("pp", "replica", "shard", "tp"),
        )
        self.stage, self.rank_in_stage = divmod(ranks.rank, self.dp * self.tp)
        self.dp_index = self.rank_in_stage // self.tp

    @property
    def is_plain(self) -> bool:
        """Every rank has the whole model."""
        return self.zero_stage == 0 and self.tp == self.pp == 1

    @property
    def dp_mesh(self) -> DeviceMesh:
        return self.mesh["replica", "shard"] if self._is_replicated else self.mesh["shard"]

    def own_layers(self, layers: int) -> range:
        """The last stage, which also has the output layer, never gets one of those left over."""
        each, left_over = divmod(layers, self.pp)
        start = self.stage * each + min(self.stage, left_over)
        return range(start, start + each + (self.stage < left_over))


def from_all(own: object) -> list[Any]:
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered
