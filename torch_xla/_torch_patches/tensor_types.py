"""The older ways to name a device: `x.xla()`, `x.type('torch.xla.FloatTensor')` and those classes.

`x.type()` returns such a string, and PyTorch cannot read it back.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from torch_xla._device import devices
from torch_xla._torch_patches import device_module

_PREFIX = "torch.xla."
_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class _TensorType(type):
    on_cpu: Any

    def __call__(cls, *args: Any) -> Any:
        return cls.on_cpu(*args).to("xla")

    def __instancecheck__(cls, given: object) -> bool:
        return (
            isinstance(given, Tensor)
            and given.device.type == "xla"
            and given.dtype == cls.on_cpu.dtype
        )


def _to_xla(self: Any, device: devices.DeviceLike = None, **options: Any) -> Any:
    return self.to(torch.device("xla", device_module.index_for(device)), **options)


def apply() -> None:
    for kind in _KINDS.split():
        on_cpu = getattr(torch, f"{kind}Tensor")
        attributes = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "__module__": "torch.xla"}
        setattr(device_module, on_cpu.__name__, _TensorType(on_cpu.__name__, (), attributes))
    convert = Tensor.type

    @functools.wraps(convert)
    def convert_to_xla_too(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith(_PREFIX):
            dtype = getattr(device_module, dtype.removeprefix(_PREFIX), dtype)
        if isinstance(dtype, _TensorType):
            return self.to(self.device if self.device.type == "xla" else "xla", dtype.on_cpu.dtype)
        return convert(self, *([] if dtype is None else [dtype]), *args, **kwargs)

    Tensor.type = convert_to_xla_too  # type: ignore[method-assign, assignment]
    Tensor.xla = nn.Module.xla = _to_xla  # type: ignore[attr-defined]
