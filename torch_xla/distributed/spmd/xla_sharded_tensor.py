"""A sharded tensor's shards."""

import copy
import dataclasses
import enum
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch

from torch_xla import runtime
from torch_xla._compatibility import absent
from torch_xla._extension import _C

__getattr__ = absent.refusing(__name__, {"no_dispatch": "Use global_tensor."})


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


@dataclasses.dataclass
class XLAShard:
    # On the CPU, and padded to the size of the largest.
    data: torch.Tensor
    # Where it lies in the tensor.
    indices: list[slice] | EllipsisType
    shard_device: str
    # Counts the devices that have the same.
    replica_id: int

    def _unpadded(self) -> tuple[slice, ...]:
        return () if self.indices is ... else tuple(slice(s.stop - s.start) for s in self.indices)

    @property
    def unpadded_data(self) -> torch.Tensor:
        return self.data[self._unpadded()]

    @unpadded_data.setter
    def unpadded_data(self, value: torch.Tensor) -> None:
        self.data[self._unpadded()] = value


def place_of(
    tiling: _C.Tiling | None, shape: Sequence[int], device: int
) -> tuple[list[slice] | EllipsisType, int]:
    """The `indices` and the `replica_id` of a device's shard."""
    if tiling is None or max(tiling.counts, default=1) == 1:
        return ..., device
    starts, sizes = tiling.block(shape, device)
    indices = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    return indices, tiling.tiles[:device].count(tiling.tiles[device])


def _device_name(device: int) -> str:
    return f"{runtime.device_type()}:{device}"


class XLAShardedTensor(torch.Tensor):
    """An alias of `global_tensor` that knows its shards. Ops on it return plain tensors."""

    global_tensor: torch.Tensor
    mesh_shape: tuple[int, ...] | None
    partition_spec: Sequence[Any] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        elem: torch.Tensor,
        mesh_shape: tuple[int, ...] | None = None,
        partition_spec: Sequence[Any] | None = None,
    ) -> "XLAShardedTensor":
        self = elem.as_subclass(cls)
        self.global_tensor = elem.global_tensor if isinstance(elem, cls) else elem
        self.mesh_shape, self.partition_spec = mesh_shape, partition_spec
        return self

    def detach(self) -> "XLAShardedTensor":
        """It keeps its type, which `Parameter` demands."""
        return XLAShardedTensor(super().detach(), self.mesh_shape, self.partition_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "XLAShardedTensor":
        copied = copy.deepcopy(self.global_tensor, memo)
        return XLAShardedTensor(copied, self.mesh_shape, self.partition_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.global_tensor.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"XLAShardedTensor({self.global_tensor!r})"

    @property
    def sharding_spec(self) -> str:
        return str(_C.tiling_of(self) or "")

    @property
    def sharding_type(self) -> ShardingType:
        tiling = _C.tiling_of(self)
        if tiling is None or tiling.is_manual:
            return ShardingType.MANUAL if tiling else ShardingType.UNKNOWN
        tiles = len({*tiling.tiles})
        if tiles == 1:
            return ShardingType.REPLICATED
        return ShardingType.TILED if tiles == len(tiling.tiles) else ShardingType.PARTIAL

    @property
    def local_shards(self) -> list[XLAShard]:
        """Copies of those on this process's devices."""
        tiling, tiles = _C.download_tiles(self)
        shards = []
        for device, data in zip(_C.local_ranks(), tiles, strict=True):
            indices, replica_id = place_of(tiling, self.shape, device)
            shards.append(XLAShard(data, indices, _device_name(device), replica_id))
        return shards

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        """Replaces the contents, and keeps the sharding."""
        by_device = {shard.shard_device: shard.data for shard in shards}
        wanted = [*map(_device_name, _C.local_ranks())]
        if sorted(shard.shard_device for shard in shards) != sorted(wanted):
            raise RuntimeError(
                f"load_local_shards_ needs a shard for each of {wanted}, but got "
                f"{[shard.shard_device for shard in shards]}"
            )
        _C.upload_tiles(self, _C.tiling_of(self), [by_device[name] for name in wanted])
        torch.autograd.graph.increment_version(self)
