"""Where upstream defines the names of its top level."""

from torch_xla import (
    compile,
    device,
    device_count,
    devices,
    launch,
    manual_seed,
    real_devices,
    step,
    sync,
)

__all__ = [
    "compile", "device", "device_count", "devices", "launch", "manual_seed", "real_devices", "step",
    "sync",
]  # fmt: skip
