"""Activation checkpointing. PyTorch's own works on the device, and this is its older signature."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointFunction, get_device_states, set_device_states

from torch_xla._compatibility import absent

__all__ = ["CheckpointFunction", "checkpoint", "get_device_states", "set_device_states"]
__getattr__ = absent.refusing(__name__, {"CheckpointStatus": "Use checkpoint."})


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    """Never reentrant, so weights get their gradients even if no input needs one."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
