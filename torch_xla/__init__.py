"""Lockstep: distributed PyTorch training on XLA devices.

Importing this registers the `xla` device, the `xla` process-group backend and the `xla://` init
method. It does not start the runtime, so a process may import it and then fork.
"""

from torch_xla import _XLAC, _rules, _torch_patches, backends, experimental, runtime
from torch_xla._compatibility import absent as _absent
from torch_xla._compatibility import lightning_precision as _lightning_precision
from torch_xla._compatibility import pickled_names as _pickled_names
from torch_xla._device.devices import device, device_count, devices, manual_seed, real_devices
from torch_xla._device.start import start as _start
from torch_xla._diagnosis import PerformanceWarning
from torch_xla._diagnosis import listener as _listener
from torch_xla._diagnosis.explain import explain
from torch_xla._execution import ending as _ending
from torch_xla._execution.steps import compile, step, sync
from torch_xla._extension import _C
from torch_xla._job.launch import launch
from torch_xla.distributed import xla_backend

__version__ = "2.16.0+lockstep"

__all__ = [
    "_XLAC",
    "PerformanceWarning",
    "backends",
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

_C.configure(_start)
_listener.register()
_rules.register()
_torch_patches.apply()
xla_backend.register()
_ending.register()
_absent.register()
_pickled_names.keep()
_lightning_precision.register()
