"""Makes the device PyTorch's accelerator, for a program that has chosen it.

PyTorch decides that when it is built, from a fixed list. Many libraries import torch_xla whenever
it is installed, so the import alone must leave a program for the CPU or CUDA as it was.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla import _plugins
from torch_xla._device import devices
from torch_xla._extension import _C
from torch_xla._settings import choices, places
from torch_xla._torch_patches import after_import, device_module

_XLA = torch.device("xla")


def _group_takes_xla() -> bool:
    return (
        dist.is_initialized() and _XLA in dist.distributed_c10d._get_default_group()._device_types
    )


def is_chosen() -> bool:
    if not choices.clients_may_use_xla():
        return False
    if _C.is_started():
        return True
    if dist.is_initialized():
        return _group_takes_xla()
    return bool(choices.device_name()) or places.is_from_launch()


def _exchange_device(index: int) -> int:
    before = device_module.current_device()
    device_module.set_device(index)
    return before


def _nested_stats(index: int) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, number in device_module.memory_stats(index).items():
        kind, pool, measure = name.split(".")
        nested.setdefault(kind, {}).setdefault(pool, {})[measure] = number
    return nested


_CALLS: dict[str, Callable[..., Any]] = {
    "emptyCache": device_module.empty_cache,
    "emptyHostCache": device_module.empty_cache,
    "exchangeDevice": _exchange_device,
    "getAccelerator": lambda: _XLA,
    "getDefaultGenerator": devices.generator_of,
    "getDeviceIndex": device_module.current_device,
    "getDeviceStats": _nested_stats,
    "getMemoryInfo": device_module.mem_get_info,
    "getStream": device_module.current_stream,
    "isAllocatorInitialized": _C.is_started,
    "maybeExchangeDevice": _exchange_device,
    "resetAccumulatedStats": device_module.reset_accumulated_memory_stats,
    "resetPeakStats": device_module.reset_peak_memory_stats,
    "setDeviceIndex": device_module.set_device,
    "setStream": device_module.set_stream,
    "synchronizeDevice": device_module.synchronize,
}


def _choosing(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(theirs)(lambda *args: (ours if is_chosen() else theirs)(*args))


def _follow_the_group(module: Any) -> None:
    """`fully_shard` without a mesh."""
    init_mesh = module.init_device_mesh
    module.init_device_mesh = lambda kind, *args, **kwargs: init_mesh(
        "xla" if _group_takes_xla() else kind, *args, **kwargs
    )


def _bind_any_device(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_on_own_device(*args: Any, **kwargs: Any) -> None:
        """Scripts pass the local rank, but a rank has one device whatever its number."""
        given = kwargs.get("device_id")
        is_ours = is_chosen() if isinstance(given, int) else getattr(given, "type", "") == "xla"
        if is_ours and not is_chosen():
            choices.choose_device(_plugins.current().name or "")
        init(*args, **(kwargs | {"device_id": devices.device()} if is_ours else kwargs))

    return init_on_own_device


def apply() -> None:
    names = vars(torch._C)
    for call, ours in _CALLS.items():
        if theirs := names.get(f"_accelerator_{call}"):
            names[f"_accelerator_{call}"] = _choosing(theirs, ours)
    _C.offer_pinned_memory()
    # Whatever pins memory first starts the accelerator of the build. A real use of CUDA still
    # fails.
    start_cuda = torch.cuda._lazy_init

    @functools.wraps(start_cuda)
    def start_cuda_if_any() -> None:
        if not (is_chosen() and torch.version.cuda and not torch.cuda.is_available()):
            start_cuda()

    torch.cuda._lazy_init = start_cuda_if_any
    after_import.change("torch.distributed.fsdp._fully_shard._fsdp_init", _follow_the_group)
    for module in (dist, dist.distributed_c10d):
        vars(module)["init_process_group"] = _bind_any_device(module.init_process_group)
