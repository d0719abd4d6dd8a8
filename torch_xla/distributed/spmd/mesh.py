"""Meshes of devices, and the tiling that a partition spec means on one."""

import ast
import collections
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torch_xla import runtime
from torch_xla._extension import _C
from torch_xla._job import spmd_mode

Axis = int | str
# For each dim of a tensor, the axes of the mesh that split it.
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]
Split = tuple[int, list[int]]


class ShardingError(ValueError, AssertionError):
    """Programs for torch_xla catch the second."""


class Mesh:
    """All devices of the job, by their numbers, as an array of `mesh_shape`."""

    def __init__(
        self,
        device_ids: ArrayLike,
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.device_ids = np.array(device_ids).reshape(-1)
        self.mesh_shape = tuple(map(int, mesh_shape))
        self.axis_names = None if axis_names is None else tuple(axis_names)
        names, ids = self.axis_names, self.device_ids.tolist()
        if names is not None and not len({*names}) == len(names) == len(self.mesh_shape):
            raise ShardingError(f"{self!r} needs a name of its own for each axis")
        if min(self.mesh_shape, default=1) < 1 or len(ids) != self.size():
            raise ShardingError(f"{self!r} has {len(ids)} devices, which do not fill its shape")
        if sorted(ids) != [*range(len(ids))]:
            raise ShardingError(f"{self!r} must have each device from 0 to {len(ids) - 1} once")
        if spmd_mode.is_on():
            self._require_all_devices()

    def _require_all_devices(self) -> None:
        if self.size() != (count := runtime.global_runtime_device_count()):
            raise ShardingError(
                f"{self!r} has {self.size()} devices, but must have all {count} of the job. On the "
                "CPU, CPU_NUM_DEVICES sets their number."
            )

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> collections.OrderedDict[Axis, int]:
        axes: Sequence[Axis] = self.axis_names or range(len(self.mesh_shape))
        return collections.OrderedDict(zip(axes, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> NDArray[np.int64]:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        return self.axis_names.index(name) if name in (self.axis_names or ()) else None  # type: ignore[union-attr]

    def __repr__(self) -> str:
        return f"Mesh({self.device_ids.tolist()}, {self.mesh_shape}, {self.axis_names})"

    def __str__(self) -> str:
        return str(vars(self) | {"device_ids": self.device_ids.tolist()})

    @classmethod
    def from_str(cls, mesh_str: str) -> "Mesh | None":
        return None if mesh_str == "None" else Mesh(**ast.literal_eval(mesh_str))

    def axes_of(self, spec: PartitionSpec) -> list[list[int]]:
        """For each entry, the numbers of its axes."""
        if isinstance(spec, str) or not isinstance(spec, Sequence):
            raise ShardingError(
                f"the spec {spec!r} for {self!r} must be a tuple, as in ({spec!r},)"
            )

        def number(axis: object) -> int:
            if isinstance(axis, str) and self.axis_names and axis in self.axis_names:
                return self.axis_names.index(axis)
            if isinstance(axis, int | np.integer) and 0 <= axis < len(self.mesh_shape):
                return int(axis)
            raise ShardingError(f"the spec {spec} names the axis {axis!r}, which {self!r} lacks")

        entries = [each if isinstance(each, tuple | list) else [each] for each in spec]
        axes = [[number(axis) for axis in entry if axis is not None] for entry in entries]
        used = [axis for entry in axes for axis in entry]
        if len({*used}) < len(used):
            raise ShardingError(f"the spec {spec} uses an axis of {self!r} more than once")
        return axes

    def split_by(self, axes: Sequence[int]) -> Split:
        """The number of parts, and each device's. The first axis varies slowest."""
        places = np.unravel_index(np.argsort(self.device_ids), self.mesh_shape)
        parts = np.zeros(self.size(), dtype=int)
        for axis in axes:
            parts = parts * self.mesh_shape[axis] + places[axis]
        return math.prod(self.mesh_shape[axis] for axis in axes), parts.tolist()

    def tiling(self, spec: PartitionSpec, shape: Sequence[int]) -> _C.Tiling:
        spmd_mode.require("sharding")
        self._require_all_devices()
        if len(axes := self.axes_of(spec)) != len(shape):
            raise ShardingError(
                f"the spec {spec} on {self!r} is for {len(axes)} dims, but the tensor has the "
                f"shape {tuple(shape)}. Give each dim an entry, with None for one that stays whole."
            )
        return _C.Tiling.of([self.split_by(entry) for entry in axes], self.size())


class HybridMesh(Mesh):
    """Each axis is `dcn_mesh_shape` slices long, and `ici_mesh_shape` devices within a slice.

    A slice is a run of devices with consecutive numbers.
    """

    def __init__(
        self,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner, outer = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape))
        if len(inner) != len(outer):
            raise ShardingError(f"HybridMesh: the shapes {inner} and {outer} differ in length")
        ids = np.arange(math.prod(outer + inner)).reshape(outer + inner)
        interleaved = [dim for axis in range(len(inner)) for dim in (axis, axis + len(inner))]
        super().__init__(ids.transpose(interleaved), np.multiply(inner, outer).tolist(), axis_names)


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def given_or_global(mesh: Mesh | None, caller: str) -> Mesh:
    if not isinstance(mesh := mesh or _global_mesh, Mesh):
        raise ShardingError(
            f"{caller} needs a Mesh, but got {mesh!r}. Pass one, or set_global_mesh."
        )
    return mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
