"""The few names of upstream's extension module that clients call."""

import torch

from torch_xla._device import devices
from torch_xla._extension import _C


def _xla_get_default_device() -> str:
    return str(devices.device())


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory, which is how clients find tied weights."""
    return tensor.untyped_storage().data_ptr()


def _init_computation_client() -> None:
    _C.start()


def _xla_runtime_is_initialized() -> bool:
    return _C.is_started()
