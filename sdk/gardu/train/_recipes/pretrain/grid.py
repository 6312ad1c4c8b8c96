"""This rank's place in a layout, and tensor parallelism beyond torch's ready-made styles."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional

from gardu.spec.recipes.layout import Layout
from gardu.train._recipes.losses import in_pieces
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


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class TensorGroup:
    """The ranks that split each layer. With no mesh, there is only this one."""

    def __init__(self, mesh: DeviceMesh | None) -> None:
        self.mesh = mesh

    def fan_out(self, same: Tensor) -> Tensor:
        """Each rank puts it to a different use, so its gradient is the sum of theirs."""
        if self.mesh is None:
            return same
        spread = DTensor.from_local(same, self.mesh, [Replicate()])
        return spread.to_local(grad_placements=[Partial()])

    def sum(self, part: Tensor) -> Tensor:
        if self.mesh is None:
            return part
        return DTensor.from_local(part, self.mesh, [Partial()]).full_tensor()

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Call it, and the backward pass, under `loss_parallel`. The logits are never gathered."""
        return (
            in_pieces(self._summed_loss, logits.flatten(0, 1), targets.flatten()) / targets.numel()
        )

    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        if self.mesh is not None:
            logits = DTensor.from_local(logits, self.mesh, [Shard(1)])
        return whole(functional.cross_entropy(logits, targets, reduction="sum"))
