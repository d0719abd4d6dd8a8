"""This process's device. Naming it does not start the runtime."""

import torch

from torch_xla import _plugins
from torch_xla._extension import core
from torch_xla._torch_patches.tracing import constant_when_traced

DeviceLike = torch.device | str | int | None


@constant_when_traced
def _check_settings() -> None:
    if not core.is_started():
        _plugins.host_device_count()
        _plugins.find_plugin()


def device(index: int | None = None) -> torch.device:
    """The device that this process drives."""
    if index not in (None, 0):
        raise IndexError(f"there is no device xla:{index}. Each process drives one device, xla:0.")
    _check_settings()
    return torch.device("xla", 0)


def devices() -> list[torch.device]:
    return [device()]


def device_count() -> int:
    return len(devices())


def real_devices() -> list[str]:
    """The devices by hardware name, such as 'CPU:0'."""
    return [f"{_plugins.device_type()}:{each.index}" for each in devices()]


def generator_of(given: DeviceLike) -> torch.Generator:
    if isinstance(given, int):
        device(given)
    elif given is not None:
        named = torch.device(given)
        if named.type != "xla":
            raise ValueError(f"expected an xla device, but got {named}")
        device(named.index)
    return core.default_generator()


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seeds the device's default generator alone. `torch.manual_seed` seeds it too."""
    generator_of(device).manual_seed(int(seed))
