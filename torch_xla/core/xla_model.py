"""`xm`: collectives, training steps, saving, and the older names for devices and ranks."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO, TypedDict

import torch

from torch_xla import _plugins, runtime
from torch_xla._compatibility import absent
from torch_xla._device import devices as _devices
from torch_xla._device.devices import DeviceLike
from torch_xla._execution import steps
from torch_xla._execution.closures import add_step_closure
from torch_xla._extension import _C
from torch_xla._job import membership
from torch_xla._training import exporting, nested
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
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "MemoryInfo",
    "RateTracker",
    "ToXlaTensorArena",
    "_fetch_gradients",
    "_maybe_convert_to_cpu",
    "add_step_closure",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_reduce_bucketized_gradients",
    "all_to_all",
    "broadcast_master_param",
    "collective_broadcast",
    "collective_permute",
    "do_on_ordinals",
    "fork_rng",
    "get_local_ordinal",
    "get_memory_info",
    "get_ordinal",
    "get_rng_state",
    "get_stablehlo",
    "get_stablehlo_bytecode",
    "get_xla_supported_devices",
    "is_master_ordinal",
    "is_xla_tensor",
    "mark_step",
    "master_print",
    "mesh_reduce",
    "optimization_barrier_",
    "optimizer_step",
    "reduce_gradients",
    "reduce_scatter",
    "reduce_scatter_bucketized",
    "rendezvous",
    "save",
    "send_cpu_data_to_device",
    "set_replication",
    "set_rng_state",
    "unlazy",
    "wait_device_ops",
    "xla_device",
    "xla_device_hw",
    "xla_device_kind",
    "xla_real_devices",
    "xla_rendezvous",
    "xla_replication_devices",
    "xrt_world_size",
]  # fmt: skip
__getattr__ = absent.refusing(
    __name__,
    {
        "send recv": "Use torch.distributed's, or collective_permute.",
        "CoalescingBuckets": "Pass a list to the collective.",
        "DeviceContext check_view_sharing": "Leave it out: views and ties need no care here.",
    },
)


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


@contextlib.contextmanager
def fork_rng(device: DeviceLike = None, enabled: bool = True) -> Iterator[None]:
    generator = _devices.generator_of(device)
    state = generator.get_state()
    try:
        yield
    finally:
        if enabled:
            generator.set_state(state)


def xla_device_kind(device: DeviceLike = None) -> str:
    """The model, such as 'NVIDIA H100'."""
    return _C.device_kind(_devices.index_of(device))


def xla_real_devices(devices: Sequence[DeviceLike] | None = None) -> list[str]:
    names = _devices.real_devices()
    return [names[_devices.index_of(each)] for each in devices] if devices else names


def xla_replication_devices(local_devices: Sequence[DeviceLike]) -> list[str]:
    """Those of the whole job."""
    return [f"{runtime.device_type()}:{rank}" for rank in range(runtime.world_size())]


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    return rendezvous(tag or "", payload, ordinals or [])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    """Every rank computes `data`, and those named call `target` with its copy on the CPU."""
    is_named = runtime.global_ordinal() in ordinals
    copied = _maybe_convert_to_cpu(data, is_named)
    return target(*copied) if is_named else None


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    """Computes them, with all else that is pending, and waits."""
    _C.sync()
    _C.wait_until_idle()


def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """The compiler merges nothing across these values."""
    for tensor in tensors:
        if not is_xla_tensor(tensor):
            raise ValueError(f"optimization_barrier_: a tensor is on {tensor.device}, not on xla")
        _C.put_barrier(tensor)


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    """The pending work of `tensors`, or of all. It may call the platform's kernels."""
    return exporting.text_of_pending(tensors)


def get_stablehlo_bytecode(tensors: Sequence[torch.Tensor] | None = None) -> bytes:
    """The text, which MLIR's readers take wherever they take bytecode."""
    return get_stablehlo(tensors).encode()


class ToXlaTensorArena:
    """Converts the selected tensors of a nested structure, all in one call."""

    def __init__(
        self,
        convert_fn: Callable[[list[torch.Tensor]], Sequence[Any]],
        select_fn: Callable[[torch.Tensor], bool],
    ) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        selected: list[torch.Tensor] = []

        def collect(tensor: torch.Tensor) -> torch.Tensor:
            if self._select(tensor):
                selected.append(tensor)
            return tensor

        nested.map_leaves(inputs, torch.Tensor, collect)
        converted = self._convert(selected) if selected else []
        by_id = dict(zip(map(id, selected), converted, strict=True))
        return nested.map_leaves(inputs, torch.Tensor, lambda tensor: by_id.get(id(tensor), tensor))


class MemoryInfo(TypedDict):
    bytes_used: int
    bytes_limit: int
    peak_bytes_used: int
    kb_free: int
    kb_total: int


def get_memory_info(device: DeviceLike = None) -> MemoryInfo:
    """The CPU's device memory is the process's own, so there these are the process's figures."""
    used, peak, limit = _plugins.current().memory_stats(_devices.index_of(device))
    return {
        "bytes_used": used,
        "bytes_limit": limit,
        "peak_bytes_used": peak,
        "kb_free": (limit - used) // 1024,
        "kb_total": limit // 1024,
    }
