"""FSDPv2: marks that make the compiler keep a share of each weight on each device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import unserializable_hook

from torch_xla._device import devices
from torch_xla._extension import _C
from torch_xla._training.wrapper import Wrapper
from torch_xla.distributed.fsdp import wrap
from torch_xla.distributed.spmd.mesh import Mesh, ShardingError, given_or_global
from torch_xla.distributed.spmd.xla_sharding import Tiled, mark_sharding


def _shard_batch(output: Any, mesh: Mesh, axes: tuple[str, ...]) -> None:
    batches = (x for x in pytree.tree_leaves(output) if isinstance(x, Tensor) and x.dim() > 0)
    if (first := next(batches, None)) is not None:
        mark_sharding(first, mesh, (axes, *[None] * (first.dim() - 1)))


def _shard_gradient_alike(tensor: Tensor) -> None:
    if tensor.device.type == "xla" and tensor.requires_grad and (tiling := _C.tiling_of(tensor)):
        tensor.register_hook(unserializable_hook(lambda given: Tiled.apply(given, tiling)))


def _shard(weight: nn.Parameter, mesh: Mesh) -> None:
    """One that has been split already keeps its sharding."""
    tiling = _C.tiling_of(weight)
    if tiling is None or max(tiling.counts, default=1) == 1:
        longest = max(range(weight.dim()), key=weight.size, default=None)
        spec = tuple("fsdp" if dim == longest else None for dim in range(weight.dim()))
        _C.mark(weight, mesh.tiling(spec, weight.shape))
    # A gradient that waits for the next batch would otherwise be whole on each device.
    _shard_gradient_alike(weight)


class SpmdFullyShardedDataParallel(Wrapper):
    """Moves `module` to the device, and splits each parameter's longest dim over the axis 'fsdp'.

    `shard_output(output, mesh)` marks the result. By default that is dim 0 of its first tensor,
    over `extra_data_axis` and 'fsdp'.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], object] | None = None,
        auto_wrap_policy: wrap.Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if isinstance(module, SpmdFullyShardedDataParallel):
            raise RuntimeError(f"{name}: the module is wrapped already")
        mesh = given_or_global(mesh, name)
        axes = (extra_data_axis, "fsdp") if extra_data_axis else ("fsdp",)
        if missing := [axis for axis in axes if axis not in (mesh.axis_names or ())]:
            raise ShardingError(f"{name} needs an axis named {missing[0]!r}, which {mesh!r} lacks")
        if any(each.is_meta for each in module.parameters()):
            raise ValueError(
                f"{name}: the module is on the meta device. Call to_empty(device='xla'), wrap it, "
                "and then initialise it."
            )
        module.to(devices.device())
        if auto_wrap_policy:
            options = {"mesh": mesh, "shard_output": shard_output}
            options |= {"extra_data_axis": extra_data_axis} if extra_data_axis else {}  # type: ignore[dict-item]
            wrap.wrap_children(
                module, auto_wrap_policy, auto_wrapper_callable or type(self), options
            )
        inner = (m for m in module.modules() if isinstance(m, SpmdFullyShardedDataParallel))
        taken = {weight for each in inner for weight in each.parameters()}
        with torch.no_grad():
            for weight in module.parameters():
                if weight not in taken:
                    _shard(weight, mesh)
        self._orig_module = module
        self._mesh = mesh
        self._shard_output = shard_output or functools.partial(_shard_batch, axes=axes)

    @property
    def module(self) -> nn.Module:
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        self._shard_output(output, self._mesh)
        pytree.tree_map_only_(Tensor, _shard_gradient_alike, output)
        return output
