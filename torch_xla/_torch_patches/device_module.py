"""`torch.xla`: what PyTorch expects of the module that is named after a device type."""

import contextlib
from collections.abc import Iterator

import torch

from torch_xla import _devices
from torch_xla._devices import DeviceLike
from torch_xla._extension import core

# Checkpointing saves the generator only if this is set. Ours works before the runtime starts.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return core.is_started()


def device_count() -> int:
    return _devices.device_count()


def set_device(device: DeviceLike) -> None:
    """In a rank PyTorch passes the local rank, which has no bearing on the rank's own device."""
    if not _devices.is_rank():
        core.set_current_index(_devices.index_of(device))


def current_device() -> int:
    return core.current_index()


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    before = core.current_index()
    if device != -1:
        set_device(device)
    try:
        yield
    finally:
        core.set_current_index(before)


_made_current = device


def synchronize(device: DeviceLike = None) -> None:
    with _made_current(device):
        core.sync()
        core.wait_until_idle()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _devices.generator_of(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _devices.generator_of(device).set_state(new_state)


# Work runs in the order it was recorded, so there is one stream, and events have nothing to order.


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return torch.Stream("xla")


def Stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:  # noqa: N802
    return current_stream()


def Event() -> torch.Event:  # noqa: N802
    return torch.Event("xla")


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
