"""The collectives of `xm` on tensors. They are recorded like other ops, and carry no gradient.

`groups` divides the ranks into lists that each communicate among themselves. `pin_layout`,
`channel_id` and `use_global_device_ids` are accepted and change nothing.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_xla._device import ranks
from torch_xla._device.dynamo import constant_when_traced
from torch_xla._extension import _C
from torch_xla._job import membership
from torch_xla._training import manual_collectives

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"

_OPS = {"sum": "sum", "mul": "product", "and": "band", "or": "bor", "min": "min", "max": "max"}

Groups = Sequence[Sequence[int]] | None
_Tensors = TypeVar("_Tensors", bound=Tensor | Sequence[Tensor])


@constant_when_traced
def _join() -> int:
    return membership.join().world_size


def own_group(groups: Groups, name: str) -> list[int]:
    world_size, rank = _join(), ranks.rank()
    if not groups:
        return list(range(world_size))
    own = [group for group in groups if rank in group]
    if len(own) != 1:
        raise ValueError(f"{name}: rank {rank} must be in exactly one of the groups {groups}")
    return list(own[0])


def _calls_for(tensors: list[Tensor], groups: Groups, name: str) -> tuple[Any, list[int]]:
    """What makes the calls, and their members."""
    if not ranks.is_one_replica():
        return torch.ops.lockstep, own_group(groups, name)
    if any(len(group) > 1 for group in groups or ()) or (
        not torch.compiler.is_compiling()
        and any(x.device.type == "xla" and _C.is_manual(x) for x in tensors)
    ):
        among = manual_collectives.AmongDevices(groups, name)
        return among, among.members
    return manual_collectives.Alone, [0]


def _op(reduce_type: str, name: str) -> str:
    if reduce_type not in _OPS:
        raise ValueError(f"{name}: reduce_type is {reduce_type!r}, but must be one of {[*_OPS]}")
    return _OPS[reduce_type]


def _as_list(tensors: object, name: str) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    if isinstance(tensors, (list, tuple)) and all(isinstance(each, Tensor) for each in tensors):
        return list(tensors)
    raise TypeError(f"{name}: expected a tensor or a list of them, but got {type(tensors)}")


def _check_scale(tensors: list[Tensor], scale: float, name: str) -> None:
    for tensor in tensors:
        if not (tensor.is_floating_point() or tensor.is_complex()) and scale % 1 != 0:
            raise ValueError(
                f"{name}: a tensor of {tensor.dtype} cannot hold its product with scale={scale}. "
                "Convert it to a floating type first."
            )


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * scale
    return (tensor * int(scale)).to(tensor.dtype)


def _wrap_dim(tensor: Tensor, dim: int, name: str) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"{name}: a tensor of shape {list(tensor.shape)} has no dim {dim}")
    return dim % tensor.dim()


def _stack_blocks(tensor: Tensor, dim: int, count: int, members: list[int], name: str) -> Tensor:
    """Splits `dim` into a block for each member, along a new first dim."""
    dim = _wrap_dim(tensor, dim, name)
    if count != len(members):
        raise ValueError(f"{name}: asked for {count} blocks, but the group is ranks {members}")
    if tensor.shape[dim] % count:
        raise ValueError(
            f"{name}: dim {dim} of shape {list(tensor.shape)} must be a multiple of the group "
            f"size, {count}. Pad it to {-(-tensor.shape[dim] // count) * count}."
        )
    return torch.unflatten(tensor, dim, (count, tensor.shape[dim] // count)).movedim(dim, 0)


def _join_blocks(stacked: Tensor, dim: int) -> Tensor:
    return stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _outputs_for(inputs: list[Tensor], output: object, name: str) -> list[Tensor]:
    outputs = [] if output is None else _as_list(output, name)
    if output is not None and len(outputs) != len(inputs):
        raise ValueError(f"{name}: got {len(inputs)} inputs but {len(outputs)} outputs")
    return outputs


def _deliver(results: list[Tensor], outputs: list[Tensor], like: object) -> Any:
    for output, result in zip(outputs, results, strict=False):
        # As with `out=`, an output takes the result's shape.
        if output.shape != result.shape:
            output.resize_(result.shape)
        output.copy_(result)
    delivered = outputs or results
    return delivered[0] if isinstance(like, Tensor) else delivered


@torch.no_grad()
def all_reduce(
    reduce_type: str,
    inputs: _Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> _Tensors:
    """Reduces and then scales. A tensor gives a new one; a list is updated in place."""
    tensors, op = _as_list(inputs, "all_reduce"), _op(reduce_type, "all_reduce")
    _check_scale(tensors, scale, "all_reduce")
    if not tensors:
        return inputs
    calls, members = _calls_for(tensors, groups, "all_reduce")
    results = [_scaled(result, scale) for result in calls.all_reduce(tensors, op, members)]
    if isinstance(inputs, Tensor):
        return results[0]  # type: ignore[return-value]
    _deliver(results, tensors, inputs)
    return inputs


@torch.no_grad()
def all_gather(
    value: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    """Concatenates the members' tensors along `dim`, in the group's order."""
    tensors = [
        each.reshape(1) if each.dim() == 0 else each for each in _as_list(value, "all_gather")
    ]
    outputs = _outputs_for(tensors, output, "all_gather")
    calls, members = _calls_for(tensors, groups, "all_gather")
    dims = [_wrap_dim(tensor, dim, "all_gather") for tensor in tensors]
    results = [
        _join_blocks(calls.all_gather(tensor, members), along)
        for tensor, along in zip(tensors, dims, strict=True)
    ]
    return _deliver(results, outputs, value)  # type: ignore[no-any-return]


@torch.no_grad()
def reduce_scatter(
    reduce_type: str,
    input: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    """Reduces, scales, and gives member i the i-th equal slice along `scatter_dim`."""
    name = "reduce_scatter"
    tensors, op = _as_list(input, name), _op(reduce_type, name)
    calls, members = _calls_for(tensors, groups, name)
    outputs = _outputs_for(tensors, output, name)
    _check_scale(tensors, scale, name)
    stacks = [_stack_blocks(tensor, scatter_dim, shard_count, members, name) for tensor in tensors]
    results = [_scaled(calls.reduce_scatter(s, op, members), scale) for s in stacks]
    return _deliver(results, outputs, input)  # type: ignore[no-any-return]


@torch.no_grad()
def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    """Sends block j to member j, and concatenates what arrives in the senders' order."""
    calls, members = _calls_for([value], groups, "all_to_all")
    concat_dimension = _wrap_dim(value, concat_dimension, "all_to_all")
    stacked = _stack_blocks(value, split_dimension, split_count, members, "all_to_all")
    return _join_blocks(calls.all_to_all(stacked, members), concat_dimension)


@torch.no_grad()
def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Sends along each [source, target] pair. A rank that is no target gets zeros."""
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"collective_permute: expected [source, target] pairs, but got {pairs}")
    ends = [rank for pair in pairs for rank in pair]
    result: Tensor = torch.ops.lockstep.permute(value, ends, own_group(None, "collective_permute"))
    return result


@torch.no_grad()
def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Overwrites `tensors` with those of the rank `root_ordinal`."""
    name = "collective_broadcast"
    tensors, members = _as_list(tensors, name), own_group(groups, name)
    if root_ordinal not in members:
        raise ValueError(f"{name}: the root, rank {root_ordinal}, is not in the group {members}")
    if tensors:
        results = torch.ops.lockstep.broadcast(tensors, members.index(root_ordinal), members)
        _deliver(results, tensors, tensors)


# A message streams through a fixed staging area whatever its size, so buckets would gain nothing.


def all_gather_bucketized(
    input_list: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> _Tensors:
    return all_gather(input_list, dim, groups, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> _Tensors:
    return reduce_scatter(reduce_type, input_list, scale, scatter_dim, shard_count, groups, output)


def all_reduce_bucketized_gradients(
    gradients: Sequence[Tensor],
    scale: float,
    groups: Groups,
    pin_layout: bool,
    bucket_cap_mb: float = 0,
) -> None:
    all_reduce(REDUCE_SUM, list(gradients), scale, groups)
