"""Three changes to torch.optim.

A loop that never syncs is cut after each optimizer step, so that its programs repeat. The device
joins the lists of those that take `foreach=True` and `fused=True`. And Adam in float32 is recorded
by the fused op, which builds the same formula without eight op calls for each parameter.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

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


def _fusing(adam: Any) -> Callable[..., None]:
    by_lists = adam._multi_tensor_adam

    @functools.wraps(by_lists)
    def step(params: list[torch.Tensor], *state: Any, **options: Any) -> None:
        is_plain = (
            not torch.compiler.is_compiling()
            and not (options["capturable"] or options["differentiable"])
            and not any(torch.is_tensor(value) for value in options.values())
            and all(map(_is_plain_float32, params))
        )
        (adam._fused_adam if is_plain else by_lists)(params, *state, **options)

    return step


def _is_plain_float32(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.device.type == "xla" and tensor.dtype == torch.float32


def apply() -> None:
    adam = import_module("torch.optim.adam")
    vars(adam)["_multi_tensor_adam"] = _fusing(adam)
    register_optimizer_step_post_hook(_end_step)
    for name in _DEVICE_LISTS:
        extended = _with_xla(getattr(_foreach_utils, name))
        for module in (_foreach_utils, import_module("torch.optim.optimizer")):
            setattr(module, name, extended)
