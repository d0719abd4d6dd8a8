"""What Lightning asks before it uses the device. Nothing here looks for a TPU."""

import os

from torch_xla import _plugins


def num_available_devices() -> int:
    """Zero unless PJRT_DEVICE is set, or Lightning's `auto` would pick XLA for everyone."""
    return _plugins.host_device_count() if os.environ.get("PJRT_DEVICE") else 0


def get_tpu_env() -> dict[str, str]:
    return {"ACCELERATOR_TYPE": _plugins.device_type() or "unknown"}
