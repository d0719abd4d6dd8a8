"""`torch.xla`: what PyTorch expects of the module that is named after a device type."""

import contextlib
import types
from collections.abc import Iterable, Iterator

import torch

from torch_xla import _plugins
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
    return devices.generator_of(index_for(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    devices.generator_of(index_for(device)).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    devices.manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    devices.seed_all(seed)


def seed() -> None:
    devices.generator_of(None).seed()


def seed_all() -> None:
    devices.seed_all(devices.generator_of(None).seed())


def initial_seed() -> int:
    return devices.generator_of(None).initial_seed()


def init() -> None:
    _C.start()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def get_device_name(device: DeviceLike = None) -> str:
    return _C.device_kind(index_for(device))


def get_device_properties(device: DeviceLike = None) -> types.SimpleNamespace:
    return types.SimpleNamespace(name=get_device_name(device), total_memory=mem_get_info(device)[1])


def index_for(device: DeviceLike) -> int:
    """As for `set_device`."""
    return (
        _C.current_index()
        if devices.is_rank() and device_count() == 1
        else devices.index_of(device)
    )


# Allocated memory is that of computed values, and its peak counts what a program needs as it runs.
# Reserved memory is what the platform has taken.


def _settled(device: DeviceLike) -> int:
    _C.wait_for_devices([index := index_for(device)])
    return index


def memory_allocated(device: DeviceLike = None) -> int:
    return _C.held_bytes(_settled(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _C.peak_bytes(_settled(device))


def memory_reserved(device: DeviceLike = None) -> int:
    return _plugins.current().memory_stats(_settled(device))[0]


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _plugins.current().memory_stats(_settled(device))[1]


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    used, _, limit = _plugins.current().memory_stats(_settled(device))
    return limit - used, limit


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    held, peak = memory_allocated(device), max_memory_allocated(device)
    return {
        "active_bytes.all.current": held,
        "active_bytes.all.peak": peak,
        "allocated_bytes.all.current": held,
        "allocated_bytes.all.peak": peak,
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    return "".join(
        f"{name}: {size / 2**20:.1f} MiB\n" for name, size in memory_stats(device).items()
    )


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _C.reset_peak_bytes(_settled(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """No figure accumulates."""


def empty_cache() -> None:
    """A plugin's pool cannot be emptied, and serves every later tensor."""


# Work runs in the order it was recorded, so there is one stream, and events have nothing to order.


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return torch.Stream("xla")


default_stream = current_stream


def set_stream(stream: torch.Stream) -> None:
    """It can only be the one."""


def Stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:  # noqa: N802
    return current_stream()


def Event(enable_timing: bool = False, blocking: bool = False) -> torch.Event:  # noqa: N802
    """Recording a timed one cuts."""
    return torch.Event("xla", enable_timing=enable_timing)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
