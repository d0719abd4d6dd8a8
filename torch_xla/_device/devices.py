"""This process's devices. Naming them does not start the runtime."""

import torch

from torch_xla import _plugins
from torch_xla._device.dynamo import constant_when_traced
from torch_xla._extension import _C
from torch_xla._job import membership, spmd_mode
from torch_xla._settings import places

DeviceLike = torch.device | str | int | None


def is_rank() -> bool:
    return places.is_rank() or membership.has_peers()


@constant_when_traced
def device_count() -> int:
    """A rank has its own devices, and any other process all those of its host."""
    if spmd_mode.is_on():
        return 1
    if membership.replica_count() > 1:
        return membership.replica_count()
    if is_rank():
        return _plugins.current().devices_per_process()
    return (
        _C.device_count()
        if _C.is_started()
        else min(_plugins.current().host_device_count(), _plugins.MOST_DEVICES)
    )


@constant_when_traced
def _current_index() -> int:
    if not _C.is_started():
        _plugins.current().host_device_count()
        _plugins.current().find_plugin()
    return _C.current_index()


def index_of(given: DeviceLike) -> int:
    if isinstance(given, torch.device | str):
        named = torch.device(given)
        if named.type != "xla":
            raise ValueError(f"expected an xla device, but got {named}")
        given = named.index
    if given is None:
        return _C.current_index()
    if given != 0 and not 0 < given < device_count():
        raise IndexError(
            f"there is no device xla:{given}: this process has {device_count()}. A rank's own is "
            "what torch_xla.device() returns."
        )
    return given


def device(index: int | None = None) -> torch.device:
    """The calling thread's device. An index chooses another, from now on."""
    current = _current_index()
    if index is None or index == current:
        return torch.device("xla", current)
    if index_of(index) != current and membership.replica_count() > 1:
        return torch.device("xla", index)  # A replica stays what it is.
    _C.set_current_index(index)
    return torch.device("xla", index)


def devices() -> list[torch.device]:
    _current_index()
    return [torch.device("xla", index) for index in range(device_count())]


def real_devices() -> list[str]:
    """The devices by hardware name, such as 'CPU:0'."""
    return [f"{_plugins.current().name}:{each.index}" for each in devices()]


def generator_of(given: DeviceLike) -> torch.Generator:
    return _C.default_generator(index_of(given))


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seeds the device's default generator alone. `torch.manual_seed` seeds it too."""
    generator_of(device).manual_seed(int(seed))


def seed_all(seed: int) -> None:
    """A replica seeds only its own device, since the others are drawing from theirs."""
    is_replica = membership.replica_count() > 1
    for index in [_C.current_index()] if is_replica else range(_plugins.MOST_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))
