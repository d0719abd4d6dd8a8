"""`torch.xla`: what PyTorch expects of the module that is named after a device type."""

import contextlib
from collections.abc import Iterator

import torch

from torch_xla._device import devices
from torch_xla._device.devices import DeviceLike
from torch_xla._extension import _C

# Checkpointing saves the generator only if this is set. Ours works before the runtime starts.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _C.is_started()


def device_count() -> int:
    return devices.device_count()


def set_device(device: DeviceLike) -> None:
    """In a rank PyTorch passes the local rank, which has no bearing on the rank's own device."""
    if not devices.is_rank():
        _C.set_current_index(devices.index_of(device))


def current_device() -> int:
    return _C.current_index()


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    before = _C.current_index()
    if device != -1:
        set_device(device)
    try:
        yield
    finally:
        _C.set_current_index(before)


_made_current = device


def synchronize(device: DeviceLike = None) -> None:
    with _made_current(device):
        _C.sync()
        _C.wait_until_idle()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return devices.generator_of(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    devices.generator_of(device).set_state(new_state)


# Work runs in the order it was recorded, so there is one stream, and events have nothing to order.


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return torch.Stream("xla")


def Stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:  # noqa: N802
    return current_stream()


def Event() -> torch.Event:  # noqa: N802
    return torch.Event("xla")


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
