"""What Lightning asks before it uses the device."""

import os

from torch_xla import _plugins
from torch_xla._plugins import tpu


def num_available_devices() -> int:
    """Zero off a TPU unless PJRT_DEVICE is set, or Lightning's `auto` would pick XLA for all."""
    is_wanted = os.environ.get("PJRT_DEVICE") or _plugins.device_type() == "TPU"
    return _plugins.host_device_count() if is_wanted else 0


def get_tpu_env() -> dict[str, str]:
    kind = _plugins.device_type() or "unknown"
    return {"ACCELERATOR_TYPE": tpu.describe().accelerator_type if kind == "TPU" else kind}
