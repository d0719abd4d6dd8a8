"""The kind of device, and this rank's place in its job. Few calls start the runtime."""

import os
import socket
import warnings

from torch_xla import _plugins
from torch_xla._device import devices, ranks
from torch_xla._extension import _C
from torch_xla._job import membership, spmd_mode
from torch_xla._settings import choices, places


def device_type() -> str | None:
    """The kind of hardware, such as 'CPU'."""
    return _plugins.current().name


def set_device_type(pjrt_device: str) -> None:
    if _C.is_started() and _plugins.named(pjrt_device) != _plugins.current():
        raise RuntimeError(
            f"cannot change the device type to {pjrt_device!r}: the runtime has already started "
            f"on {device_type()!r}"
        )
    choices.choose_device(pjrt_device)


def world_size() -> int:
    return 1 if ranks.is_one_replica() else ranks.world_size()


def global_ordinal() -> int:
    return 0 if ranks.is_one_replica() else ranks.rank()


def local_ordinal() -> int:
    return ranks.local_rank()


def process_index() -> int:
    return membership.process_place().rank


def process_count() -> int:
    return membership.process_place().world_size


def local_process_count() -> int:
    return membership.process_place().local_size


def host_index() -> int:
    return membership.place().host_index


def addressable_device_count() -> int:
    return devices.device_count()


def local_device_count() -> int:
    """The ranks on this host or, outside a job, how many `launch` would start."""
    return (
        membership.place().local_size
        if devices.is_rank()
        else _plugins.current().host_device_count()
    )


def global_device_count() -> int:
    """The ranks in the job or, outside one, how many `launch` would start."""
    if is_spmd():
        return 1
    return world_size() if devices.is_rank() else _plugins.current().host_device_count()


def global_runtime_device_count() -> int:
    return _C.job_device_count() if is_spmd() else global_device_count()


def addressable_runtime_device_count() -> int:
    return global_runtime_device_count() // process_count() if is_spmd() else devices.device_count()


def runtime_device_attributes(device: str) -> dict[str, object]:
    """`device` is a name such as 'CPU:0' or 'xla:0'."""
    return {"name": f"{device_type()}:{str(device).partition(':')[2] or 0}"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [runtime_device_attributes(f"xla:{i}") for i in range(global_runtime_device_count())]


def is_bf16_supported() -> bool:
    return True


def get_master_ip() -> str:
    return socket.gethostbyname(places.master_address()[0])


def get_num_cached_compilation_graph() -> int:
    """The distinct programs since the counters were last cleared."""
    return _C.counters().get("UncachedCompile", 0)


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps compiled programs in the folder `path`, for later runs and for other ranks."""
    if _C.is_started():
        raise AssertionError("initialize_cache must be called before the device is first used")
    choices.choose_cache(path, readonly)


def using_pjrt() -> bool:
    return True


def is_spmd() -> bool:
    return spmd_mode.is_on()


def use_spmd(auto: bool = False) -> None:
    """Makes all devices of the job one, among which the compiler partitions each program."""
    if auto:
        warnings.warn(
            "use_spmd(auto=True) searches for no shardings: tensors that are not marked get those "
            "that follow from the marked ones.",
            stacklevel=2,
        )
    spmd_mode.turn_on()
