"""A rank's shard of some parameters, and the gathering of all ranks' for one call of a module."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._device import devices
from torch_xla._extension import _C
from torch_xla._training import collectives

# A module, and the name under which it has a parameter.
Slot = tuple[nn.Module, str]


@dataclasses.dataclass(frozen=True)
class Sharing:
    groups: collectives.Groups
    rank: int
    world_size: int
    is_by_rows: bool
    size_multiple: int
    compute_dtype: torch.dtype | None
    reduces_in_float32: bool


def unpack(whole: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of the parameters in all ranks' shards, end to end."""
    sizes = [math.prod(shape) for shape in shapes]
    parts = whole.flatten()[: sum(sizes)].split(sizes)
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]


class Shard:
    """Takes the parameters out of their slots, which have them again only during a call."""

    def __init__(self, slots: dict[nn.Parameter, list[Slot]], sharing: Sharing) -> None:
        self.slots, self.shapes = [*slots.values()], [tuple(each.shape) for each in slots]
        first = next(iter(slots))
        if sharing.is_by_rows and len(slots) == 1 and first.dim() > 0:
            whole, unit = first.detach(), 1
        else:
            whole, unit = torch.cat([x.detach().flatten() for x in slots]), sharing.size_multiple
        length = math.ceil(len(whole) / (unit * sharing.world_size)) * unit
        own = whole[sharing.rank * length :][:length]
        padded = torch.cat([own, own.new_zeros(length - len(own), *own.shape[1:])])
        self.parameter = nn.Parameter(padded.to(devices.device()), first.requires_grad)
        for places in self.slots:
            for module, name in places:
                delattr(module, name)
                setattr(module, name, None)


class Gathered:
    """The whole parameters of one call. Autograd keeps their tensors, but not the contents."""

    def __init__(self, shards: Sequence[Shard], sharing: Sharing) -> None:
        self._shards, self._sharing, self._is_filled = shards, sharing, True
        self._wholes = [_Gather.apply(shard.parameter, sharing) for shard in shards]
        self._views = [unpack(x, s.shapes) for x, s in zip(self._wholes, shards, strict=True)]
        self._put_in_slots()

    def _put_in_slots(self) -> None:
        for shard, views in zip(self._shards, self._views, strict=True):
            for places, view in zip(shard.slots, views, strict=True):
                for module, name in places:
                    setattr(module, name, view)

    def free(self) -> None:
        self._is_filled = False
        for whole in self._wholes:
            _C.free_storage_of(whole)

    def fill(self) -> None:
        if not self._is_filled:
            for shard, whole in zip(self._shards, self._wholes, strict=True):
                whole.untyped_storage().resize_(whole.nbytes)
                whole.data.copy_(_gather(shard.parameter.detach(), self._sharing))
        self._is_filled = True
        self._put_in_slots()


def _gather(own: Tensor, sharing: Sharing) -> Tensor:
    narrowed = own.to(sharing.compute_dtype) if own.is_floating_point() else own
    return collectives.all_gather(narrowed, groups=sharing.groups).clone()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, sharing: Sharing) -> Tensor:
        context.sharing = sharing
        return _gather(own, sharing)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        sharing, count = context.sharing, context.sharing.world_size
        terms = gradients[0].float() if sharing.reduces_in_float32 else gradients[0]
        return collectives.reduce_scatter("sum", terms / count, 1, 0, count, sharing.groups), None
