"""What Lightning asks before it uses the device."""

from torch_xla import _plugins
from torch_xla._settings import choices


def num_available_devices() -> int:
    """Zero off a TPU unless PJRT_DEVICE is set, or Lightning's `auto` would pick XLA for all."""
    is_wanted = choices.device_name() or _plugins.current().is_offered_unasked
    return _plugins.current().host_device_count() if is_wanted else 0


def get_tpu_env() -> dict[str, str]:
    return {"ACCELERATOR_TYPE": _plugins.current().accelerator_type()}
