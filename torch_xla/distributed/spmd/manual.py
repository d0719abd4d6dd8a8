"""Manual regions, in which a tensor stands for each device's own shard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._extension import _C
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, ShardingError, given_or_global
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShardedTensor

# Finding out whether a tensor is manual walks its graph.
_has_begun = False


def require_on_device(t: Tensor, caller: str) -> None:
    if not (torch.is_tensor(t) and t.device.type == "xla"):
        found = f"is on {t.device}" if torch.is_tensor(t) else f"is a {type(t).__name__}"
        raise ShardingError(f"{caller} takes a tensor on xla, but this {found}")


def require_global(t: Tensor, caller: str) -> None:
    require_on_device(t, caller)
    if _has_begun and _C.is_manual(t):
        raise ShardingError(
            f"{caller}: the tensor of shape {tuple(t.shape)} is manual. Call "
            "disable_manual_sharding on it first."
        )


class _Border:
    """Devices that have the same shard share its gradient, which is the sum of theirs."""

    def __init__(self, mesh: Mesh, spec: PartitionSpec, shape: Sequence[int]) -> None:
        self.shape, self.tiling = tuple(shape), mesh.tiling(spec, shape)
        if any(length % count for length, count in zip(shape, self.tiling.counts, strict=True)):
            raise ShardingError(
                f"manual sharding needs equal shards, but the spec {spec} on {mesh!r} does not "
                f"divide the shape {self.shape}"
            )
        used = [axis for entry in mesh.axes_of(spec) for axis in entry]
        others = tuple(axis for axis in range(len(mesh.mesh_shape)) if axis not in used)
        self.copies = mesh.split_by(others)[0]
        self.with_copies = mesh.tiling((others, *spec), (self.copies, *shape))


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, border: _Border) -> Tensor:
        context.border = border
        return _C.to_local(whole, border.tiling)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        border = context.border
        shape = (border.copies, *border.shape)
        return _C.to_global(gradients[0][None], border.with_copies, shape).sum(0), None


class _ToGlobal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, border: _Border) -> Tensor:
        context.border = border
        return _C.to_global(own, border.tiling, border.shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _C.to_local(gradients[0] / context.border.copies, context.border.tiling), None


def enable_manual_sharding(
    t: Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """A tensor of a shard's shape, on which ops work device by device."""
    global _has_begun
    _has_begun = True
    border = _Border(given_or_global(mesh, "enable_manual_sharding"), partition_spec, t.shape)
    require_global(t, "enable_manual_sharding")
    return XLAShardedTensor(_ToLocal.apply(t, border))


def disable_manual_sharding(
    t: Tensor, partition_spec: PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """The tensor whose shards those are. Devices that the spec does not tell apart must agree."""
    mesh = given_or_global(mesh, "disable_manual_sharding")
    border = _Border(mesh, partition_spec, full_shape)
    require_on_device(t, "disable_manual_sharding")
    if (shard := border.tiling.block(full_shape, 0)[1]) != [*t.shape]:
        raise ShardingError(
            f"the spec {partition_spec} on {mesh!r} splits {tuple(full_shape)} into shards of "
            f"{tuple(shard)}, but the tensor has the shape {tuple(t.shape)}"
        )
    return XLAShardedTensor(_ToGlobal.apply(t, border), mesh.mesh_shape, partition_spec)
