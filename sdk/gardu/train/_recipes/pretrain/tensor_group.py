"""Tensor parallelism for the parts of the model that torch's ready-made styles do not cover."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional

from gardu.train._recipes.losses import in_pieces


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
