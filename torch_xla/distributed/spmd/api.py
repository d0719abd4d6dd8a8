"""DTensor's way of saying how a tensor is sharded, for SPMD mode."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torch_xla._compatibility import absent
from torch_xla.distributed.spmd.mesh import Mesh, PartitionSpec, ShardingError
from torch_xla.distributed.spmd.xla_sharded_tensor import XLAShardedTensor
from torch_xla.distributed.spmd.xla_sharding import mark_sharding

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

__getattr__ = absent.refusing(__name__, {"with_xla": "Leave it out."})


def convert_to_xla_mesh(dt_mesh: "DeviceMesh") -> Mesh:
    return Mesh(dt_mesh.mesh.tolist(), dt_mesh.mesh.shape, dt_mesh.mesh_dim_names)


def convert_to_xla_partition_spec(
    tensor: torch.Tensor, placements: Sequence["Placement"]
) -> PartitionSpec:
    axes: list[list[int]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(placements):
        dim = getattr(placement, "dim", None)
        if dim is not None and -tensor.dim() <= dim < tensor.dim():
            axes[dim].append(axis)
        elif not placement.is_replicate():
            raise ShardingError(f"a tensor of shape {tuple(tensor.shape)} cannot be {placement!r}")
    return tuple(tuple(each) if len(each) > 1 else next(iter(each), None) for each in axes)


def xla_distribute_tensor(
    tensor: torch.Tensor,
    device_mesh: "DeviceMesh",
    placements: Sequence["Placement"] | None = None,
) -> XLAShardedTensor:
    spec = convert_to_xla_partition_spec(tensor, placements or ())
    return mark_sharding(tensor.to("xla"), convert_to_xla_mesh(device_mesh), spec)


def auto_policy(mod_name: str, mod: nn.Module, mesh: "DeviceMesh") -> None:
    """A `partition_fn` that marks nothing, and leaves all to the compiler."""


def xla_distribute_module(
    module: nn.Module,
    device_mesh: "DeviceMesh",
    partition_fn: Callable[[str, nn.Module, "DeviceMesh"], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    module.to("xla")
    for name, each in module.named_modules() if partition_fn else ():
        partition_fn(name, each, device_mesh)  # type: ignore[misc]
    if input_fn:
        module.register_forward_pre_hook(lambda own, given: input_fn(own, given, device_mesh))
    if output_fn:
        module.register_forward_hook(lambda own, _, made: output_fn(own, made, device_mesh))
    return module
