"""Marks that say how tensors lie on a mesh."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torch_xla import runtime
from torch_xla._compatibility import absent
from torch_xla._extension import _C
from torch_xla.distributed.spmd.manual import (
    disable_manual_sharding,
    enable_manual_sharding,
    require_global,
    require_on_device,
)
from torch_xla.distributed.spmd.mesh import (
    HybridMesh,
    Mesh,
    PartitionSpec,
    ShardingError,
    get_1d_mesh,
    get_global_mesh,
    given_or_global,
    set_global_mesh,
)
from torch_xla.distributed.spmd.xla_sharded_tensor import ShardingType, XLAShardedTensor

__all__ = [
    "EinsumLinear",
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "PartitionSpec",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "unwrap_sharded_tensor",
    "wrap_as_sharded_tensor",
    "wrap_if_sharded",
    "xla_patched_nn_linear_forward",
]
__getattr__ = absent.refusing(__name__, {"aot_mark_sharding_fake": "Use mark_sharding."})


def _tiling_for(t: Tensor, mesh: Mesh | None, spec: PartitionSpec, caller: str) -> _C.Tiling:
    tiling = given_or_global(mesh, caller).tiling(spec, getattr(t, "shape", ()))
    require_global(t, caller)
    return tiling


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Shards `t` in place. Its values, its shape and its later writes are as they would be."""
    _C.mark(t, _tiling_for(t, mesh, partition_spec, "mark_sharding"))
    return XLAShardedTensor(t, given_or_global(mesh, "mark_sharding").mesh_shape, partition_spec)


class Tiled(torch.autograd.Function):
    """A copy with that tiling, which its gradient gets too."""

    @staticmethod
    def forward(context: Any, t: Tensor, tiling: _C.Tiling) -> Tensor:
        context.tiling = tiling
        return _C.tiled(t, tiling)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return Tiled.apply(gradients[0], context.tiling), None


def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Also shards the gradient that passes through the result, so use that in place of `t`."""
    tiling = _tiling_for(t, mesh, partition_spec, "mark_sharding_with_gradients")
    _C.mark(t, tiling)
    result: Tensor = Tiled.apply(t, tiling)
    return result


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


def annotate_custom_sharding(
    t: Tensor, mesh: Mesh, partition_spec: PartitionSpec
) -> XLAShardedTensor:
    """A copy with that sharding, whichever `t` has."""
    tiling = _tiling_for(t, mesh, partition_spec, "annotate_custom_sharding")
    return XLAShardedTensor(Tiled.apply(t, tiling), mesh.mesh_shape, partition_spec)


def shard_as(a: Any, b: Any) -> tuple[Any, Any]:
    """Two like trees of tensors, in which each pair shares whatever sharding either has."""
    (firsts, structure), seconds = pytree.tree_flatten(a), pytree.tree_leaves(b)
    for i, (x, y) in enumerate(zip(firsts, seconds, strict=True)):
        if x.shape != y.shape:
            raise ShardingError(
                f"shard_as: the shapes {tuple(x.shape)} and {tuple(y.shape)} differ"
            )
        if tiling := _C.tiling_of(x) or _C.tiling_of(y):
            firsts[i], seconds[i] = Tiled.apply(x, tiling), Tiled.apply(y, tiling)
    return pytree.tree_unflatten(firsts, structure), pytree.tree_unflatten(seconds, structure)


def clear_sharding(t: Tensor) -> Tensor:
    """Makes `t` whole on each device, and free to be marked again."""
    require_global(t, "clear_sharding")
    if _C.tiling_of(t):
        _C.clear_marks(t)
    return unwrap_sharded_tensor(t)


def wrap_as_sharded_tensor(t: Tensor) -> XLAShardedTensor:
    require_on_device(t, "wrap_as_sharded_tensor")
    return t if isinstance(t, XLAShardedTensor) else XLAShardedTensor(t)


def unwrap_sharded_tensor(t: Tensor) -> Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    is_sharded = isinstance(x, Tensor) and x.device.type == "xla" and _C.tiling_of(x)
    return wrap_as_sharded_tensor(x) if is_sharded else x


@dataclasses.dataclass
class ShardingSpec:
    """For a loader. With `minibatch`, each process loads only the rows of its own devices."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        given_or_global(self.mesh, "ShardingSpec").axes_of(self.partition_spec)

    def can_apply(self, t: Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)

    def upload(self, t: Tensor, device: torch.device | str) -> Tensor:
        if self.minibatch and runtime.process_count() > 1:
            return self._upload_own_rows(t, device)
        self.apply(moved := t.to(device))
        return moved

    def _upload_own_rows(self, rows: Tensor, device: torch.device | str) -> Tensor:
        count, parts = self.mesh.split_by(self.mesh.axes_of(self.partition_spec)[0])
        own = sorted({parts[rank] for rank in _C.local_ranks()})
        shape = (len(rows) // len(own) * count, *rows.shape[1:])
        tiling = self.mesh.tiling(self.partition_spec, shape)
        if len(rows) % len(own) or any(n % c for n, c in zip(shape, tiling.counts, strict=True)):
            raise ShardingError(
                f"a minibatch of the shape {tuple(rows.shape)} does not split evenly under {self}, "
                f"where this process has {len(own)} of the {count} parts of dim 0"
            )
        tiles = []
        for rank in _C.local_ranks():
            starts, sizes = tiling.block(shape, rank)
            starts[0] = own.index(parts[rank]) * sizes[0]
            tiles.append(rows[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))])
        _C.upload_tiles(whole := rows.new_empty(shape, device=device), tiling, tiles)
        return whole


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """Keeps the compiler from merging work across the gradients of the module's inputs."""

    def put_barriers(_: nn.Module, gradients: Any, __: Any) -> None:
        for each in gradients:
            if each is not None:
                _C.put_barrier(each)

    m.register_full_backward_hook(put_barriers)


# Upstream's stand-ins for `linear`, which mend a fault of its own. The plain one serves here.
EinsumLinear = nn.Linear
xla_patched_nn_linear_forward = nn.Linear.forward


class XLAPatchedLinear:
    apply = staticmethod(nn.functional.linear)


def apply_xla_patch_to_nn_linear(module: nn.Module, patched_function: object = None) -> nn.Module:
    return module
