"""Lockstep: distributed PyTorch training on XLA devices.

Importing this registers the `xla` device, the `xla` process-group backend and the `xla://` init
method. It does not start the runtime, so a process may import it and then fork.
"""

from torch_xla import (
    _XLAC,
    _diagnosis,
    _exit,
    _rules,
    _settings,
    _torch_patches,
    experimental,
    runtime,
)
from torch_xla._devices import device, device_count, devices, manual_seed, real_devices
from torch_xla._diagnosis import PerformanceWarning
from torch_xla._explain import explain
from torch_xla._extension import core as _core
from torch_xla._job.launch import launch
from torch_xla._steps import compile, step, sync
from torch_xla.distributed import xla_backend

__version__ = "2.16.0+lockstep"

__all__ = [
    "_XLAC",
    "PerformanceWarning",
    "compile",
    "device",
    "device_count",
    "devices",
    "experimental",
    "explain",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "step",
    "sync",
]

_core.configure(_settings.choose)
_diagnosis.register()
_rules.register()
_torch_patches.apply()
xla_backend.register()
_exit.register()
