"""Moves nested data to and from the device."""

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_xla._extension import _C
from torch_xla._training import nested


class Sharder(Protocol):
    """See `distributed.spmd.ShardingSpec`."""

    def can_apply(self, t: torch.Tensor) -> bool: ...
    def upload(self, t: torch.Tensor, device: torch.device | str) -> torch.Tensor: ...


InputSharding = Sharder | Mapping[Any, Sharder | None] | None


def _by_key(data: Any, device: torch.device | str, specs: Mapping[Any, Sharder | None]) -> Any:
    if isinstance(data, list) and all(isinstance(each, Mapping) for each in data):
        return [_by_key(each, device, specs) for each in data]
    if not isinstance(data, MutableMapping):
        raise ValueError(f"input_sharding has the keys {[*specs]}, but a batch is a {type(data)}")
    if missing := [key for key in data if key not in specs and torch.is_tensor(data[key])]:
        raise KeyError(f"input_sharding has the keys {[*specs]}, but a batch also has {missing}")
    moved = copy.copy(data)
    for key, value in data.items():
        moved[key] = to_device(value, device, specs.get(key))
    return moved


def to_device(data: Any, device: torch.device | str, sharding: InputSharding = None) -> Any:
    if isinstance(sharding, Mapping):
        return _by_key(data, device, sharding)

    def move(leaf: Any) -> Any:
        """A packed sequence keeps its batch sizes on the CPU."""
        is_cpu = (leaf.data if isinstance(leaf, PackedSequence) else leaf).is_cpu
        if sharding and torch.is_tensor(leaf) and sharding.can_apply(leaf):
            return sharding.upload(leaf, device)
        return leaf.to(device) if is_cpu else leaf

    return nested.map_leaves(data, torch.Tensor | PackedSequence, move)


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: InputSharding = None
) -> Any:
    """A copy with its CPU tensors on `device`. A bare tensor comes back in a list."""
    return to_device([datas] if isinstance(datas, torch.Tensor) else datas, device, input_sharding)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    """A copy with its xla tensors on the CPU. Without `convert`, they are only computed."""
    _C.sync()  # One program for all, instead of one for each read.
    # A sharded tensor is gathered by all processes together.
    if not convert and not _C.partitions():
        return data
    copies: dict[Hashable, torch.Tensor] = {}

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "xla":
            return tensor
        # Tied weights are distinct tensors in a state dict, and should be stored once.
        memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        key = (*memory, tensor.is_conj(), tensor.is_neg())
        if key not in copies:
            copies[key] = tensor.detach().cpu()
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copies[key], tensor.requires_grad)
        return copies[key].detach()

    return nested.map_leaves(data, torch.Tensor, to_cpu)
