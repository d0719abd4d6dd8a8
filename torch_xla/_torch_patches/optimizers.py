"""Two changes to torch.optim.

A loop that never syncs is cut after each optimizer step, so that its programs repeat. And the
device joins the lists of those that take `foreach=True` and `fused=True`.
"""

from collections.abc import Callable
from importlib import import_module

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _foreach_utils

from torch_xla._extension import core

_DEVICE_LISTS = ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices")


def _end_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        core.end_step()


def _with_xla(list_devices: Callable[[], list[str]]) -> Callable[[], list[str]]:
    return lambda: [*list_devices(), "xla"]


def apply() -> None:
    register_optimizer_step_post_hook(_end_step)
    for name in _DEVICE_LISTS:
        extended = _with_xla(getattr(_foreach_utils, name))
        for module in (_foreach_utils, import_module("torch.optim.optimizer")):
            setattr(module, name, extended)
