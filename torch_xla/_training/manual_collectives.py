"""Collectives on the manual tensors of SPMD mode, among groups of devices.

Each device's tensor becomes one tile of a [group, member, ...] array. An ordinary op on that, and a
return to tiles, make the partitioner write the collective.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_xla._extension import _C

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "product": torch.prod,
    "min": torch.amin,
    "max": torch.amax,
}


class AmongDevices:
    """Has the calls of `torch.ops.lockstep`."""

    def __init__(self, groups: Sequence[Sequence[int]] | None, name: str) -> None:
        self._devices, self._name = _C.job_device_count(), name
        table = [list(map(int, group)) for group in groups or [range(self._devices)]]
        places = sorted((d, g, m) for g, group in enumerate(table) for m, d in enumerate(group))
        if [d for d, _, _ in places] != [*range(self._devices)] or len({*map(len, table)}) > 1:
            raise ValueError(
                f"{name}: the groups {table} must divide the {self._devices} devices equally"
            )
        self.members = table[0]
        self._splits = [
            (len(table), [group for _, group, _ in places]),
            (len(self.members), [member for _, _, member in places]),
        ]

    def _tiling(self, split_dims: int, rank: int) -> _C.Tiling:
        unsplit = [(1, [0] * self._devices)] * (rank - split_dims)
        return _C.Tiling.of(self._splits[:split_dims] + unsplit, self._devices)

    def _of_all(self, own: Tensor) -> Tensor:
        dims = [count for count, _ in self._splits] + [*own.shape]
        return _C.to_global(own[None, None], self._tiling(2, len(dims)), dims)

    def _own(self, whole: Tensor, split_dims: int) -> Tensor:
        return _C.to_local(whole, self._tiling(split_dims, whole.dim()))[(0,) * split_dims]

    def _reduced(self, own: Tensor, op: str) -> Tensor:
        op = {"band": "min", "bor": "max"}.get(op, op) if own.dtype == torch.bool else op
        if op not in _REDUCTIONS:
            raise NotImplementedError(f"{self._name}: {op} takes only booleans among devices")
        return _REDUCTIONS[op](self._of_all(own), 1).to(own.dtype)

    def all_reduce(self, tensors: list[Tensor], op: str, _: list[int]) -> list[Tensor]:
        return [self._own(self._reduced(each, op), 1) for each in tensors]

    def all_gather(self, tensor: Tensor, _: list[int]) -> Tensor:
        return self._own(self._of_all(tensor), 1)

    def reduce_scatter(self, blocks: Tensor, op: str, _: list[int]) -> Tensor:
        return self._own(self._reduced(blocks, op), 2)

    def all_to_all(self, blocks: Tensor, _: list[int]) -> Tensor:
        return self._own(self._of_all(blocks).transpose(1, 2), 2)


class Alone:
    """The same for other tensors, of which the job has one."""

    @staticmethod
    def all_reduce(tensors: list[Tensor], *_: object) -> list[Tensor]:
        return [each.clone() for each in tensors]

    @staticmethod
    def all_gather(tensor: Tensor, _: object) -> Tensor:
        return tensor[None].clone()

    @staticmethod
    def reduce_scatter(blocks: Tensor, *_: object) -> Tensor:
        return blocks[0].clone()

    @staticmethod
    def all_to_all(blocks: Tensor, _: object) -> Tensor:
        return blocks.clone()
