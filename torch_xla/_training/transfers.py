"""Moves nested data to and from the device."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_xla._extension import _C
from torch_xla._training import nested


def refuse_sharding(input_sharding: object) -> None:
    if input_sharding is not None:
        raise NotImplementedError(
            "input_sharding is for SPMD mode, which Lockstep lacks. Give each rank its own batches "
            "with a DistributedSampler."
        )


def to_device(data: Any, device: torch.device | str) -> Any:
    def move(leaf: Any) -> Any:
        """A packed sequence keeps its batch sizes on the CPU."""
        is_cpu = (leaf.data if isinstance(leaf, PackedSequence) else leaf).is_cpu
        return leaf.to(device) if is_cpu else leaf

    return nested.map_leaves(data, torch.Tensor | PackedSequence, move)


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: None = None
) -> Any:
    """A copy with its CPU tensors on `device`. A bare tensor comes back in a list."""
    refuse_sharding(input_sharding)
    return to_device([datas] if isinstance(datas, torch.Tensor) else datas, device)


def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    """A copy with its xla tensors on the CPU. Without `convert`, they are only computed."""
    _C.sync()  # One program for all, instead of one for each read.
    if not convert:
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
