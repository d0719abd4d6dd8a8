"""The few names of upstream's extension module that clients call."""

from collections.abc import Sequence

import torch

from torch_xla._device import devices
from torch_xla._extension import _C
from torch_xla._training import exporting
from torch_xla.debug import metrics


def _xla_get_default_device() -> str:
    return str(devices.device())


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory, which is how clients find tied weights."""
    return tensor.untyped_storage().data_ptr()


def _init_computation_client() -> None:
    _C.start()


def _xla_runtime_is_initialized() -> bool:
    return _C.is_started()


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    """StableHLO is the only form that a program has here."""
    return exporting.text_of_pending(tensors)


_get_xla_tensors_hlo = _get_xla_tensors_text


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    _C.sync()
    if wait:
        _C.wait_until_idle()


def _replace_xla_tensor(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    destination.data = source.detach().clone()
    return destination


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    """Empty if it has none, or is pending and was not marked."""
    return str(_C.tiling_of(tensor) or "") if tensor.device.type == "xla" else ""


def _xla_metrics_report() -> str:
    return metrics.metrics_report()
