"""`xm`: collectives, training steps, saving, and the older names for devices and ranks."""

import sys
from collections.abc import Sequence
from typing import TextIO

import torch

from torch_xla import _plugins, runtime
from torch_xla._device import devices as _devices
from torch_xla._device.devices import DeviceLike
from torch_xla._execution import steps
from torch_xla._execution.closures import add_step_closure
from torch_xla._extension import _C
from torch_xla._job import membership
from torch_xla._training.collectives import (
    REDUCE_AND,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_MUL,
    REDUCE_OR,
    REDUCE_SUM,
    all_gather,
    all_gather_bucketized,
    all_reduce,
    all_reduce_bucketized_gradients,
    all_to_all,
    collective_broadcast,
    collective_permute,
    reduce_scatter,
    reduce_scatter_bucketized,
)
from torch_xla._training.data_parallel import (
    RateTracker,
    _fetch_gradients,
    broadcast_master_param,
    optimizer_step,
    reduce_gradients,
)
from torch_xla._training.meetings import mesh_reduce, rendezvous
from torch_xla._training.saving import save
from torch_xla._training.transfers import _maybe_convert_to_cpu, send_cpu_data_to_device

__all__ = [
    "REDUCE_AND", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_MUL", "REDUCE_OR", "REDUCE_SUM",
    "RateTracker", "_fetch_gradients", "_maybe_convert_to_cpu", "add_step_closure", "all_gather",
    "all_gather_bucketized", "all_reduce", "all_reduce_bucketized_gradients", "all_to_all",
    "broadcast_master_param", "collective_broadcast", "collective_permute", "get_local_ordinal",
    "get_memory_info", "get_ordinal", "get_rng_state", "get_xla_supported_devices",
    "is_master_ordinal", "is_xla_tensor", "mark_step", "master_print", "mesh_reduce",
    "optimizer_step", "reduce_gradients", "reduce_scatter", "reduce_scatter_bucketized",
    "rendezvous", "save", "send_cpu_data_to_device", "set_replication", "set_rng_state",
    "wait_device_ops", "xla_device", "xla_device_hw", "xrt_world_size",
]  # fmt: skip


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """The older name of `torch_xla.device`."""
    return _devices.device(n)


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """The older name of `torch_xla.sync`."""
    steps.sync(wait)


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Waits for the programs that are already queued, by default on all devices of this rank."""
    if devices:
        _C.wait_for_devices([_devices.index_of(each) for each in devices])
    elif membership.replica_count() > 1:
        _C.wait_until_idle()
    else:
        _C.wait_for_devices(_C.running_indices())


def get_ordinal(defval: int = 0) -> int:
    """The older name of `runtime.global_ordinal`."""
    return runtime.global_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    """The older name of `runtime.world_size`."""
    return runtime.world_size()


def get_local_ordinal(defval: int = 0) -> int:
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first rank of its host or, if not `local`, of the job."""
    return (runtime.local_ordinal() if local else runtime.global_ordinal()) == 0


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(each) for each in _devices.devices()][:max_devices]


def xla_device_hw(device: DeviceLike) -> str | None:
    return runtime.device_type()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def set_replication(device: DeviceLike, devices: Sequence[str]) -> None:
    """Joins the job that the environment describes, as the first collective otherwise does."""
    if devices:
        membership.join()


def set_rng_state(seed: int, device: DeviceLike = None) -> None:
    _devices.manual_seed(seed, device)


def get_rng_state(device: DeviceLike = None) -> int:
    """The generator's whole state, as a number that fits an int64."""
    return int(_devices.generator_of(device).get_state().view(torch.int64))


def get_memory_info(device: DeviceLike = None) -> dict[str, int]:
    """The CPU's device memory is the process's own, so there these are the process's figures."""
    used, peak, limit = _plugins.current().memory_stats(_devices.index_of(device))
    return {
        "bytes_used": used,
        "bytes_limit": limit,
        "peak_bytes_used": peak,
        "kb_free": (limit - used) // 1024,
        "kb_total": limit // 1024,
    }
