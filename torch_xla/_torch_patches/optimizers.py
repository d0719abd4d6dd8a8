"""Four changes to torch.optim.

A loop that never syncs is cut after each optimizer step, so that its programs repeat. The device
joins the lists of those that take `foreach=True` and `fused=True`. Adam and SGD in float32 are
recorded by their fused ops, which build the same formulas without op calls for each parameter. And
counts of steps and Adagrad's sums are arguments of the first step's program, as of later ones.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _foreach_utils

from torch_xla._extension import _C

_DEVICE_LISTS = ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices")


def _end_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _C.end_step()


def _with_xla(list_devices: Callable[[], list[str]]) -> Callable[[], list[str]]:
    return lambda: [*list_devices(), "xla"]


def _fusing(by_lists: Callable[..., None], fused: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(by_lists)
    def step(
        params: list[torch.Tensor], grads: Any, state: Any, *more: Any, **options: Any
    ) -> None:
        is_plain = (
            not torch.compiler.is_compiling()
            and not (options.get("capturable") or options.get("differentiable"))
            and not torch.is_grad_enabled()
            and not any(torch.is_tensor(value) for value in options.values())
            and _C.are_float32_on_one_device(list(params))
            # A plain sum adds only the rows of such a gradient.
            and not _C.is_any_sparse(grads)
            # Fused SGD starts all of its velocities or none.
            and len({each is None for each in state}) < 2
        )
        (fused if is_plain else by_lists)(params, grads, state, *more, **options)

    return step


def _fused_adam(
    *lists: list[torch.Tensor],
    has_complex: bool,
    capturable: bool,
    differentiable: bool,
    decoupled_weight_decay: bool,
    **options: Any,
) -> None:
    """PyTorch's sorts the tensors by device again, and counts each one's step with an op."""
    if not _C.count_step(list(lists[-1])):
        torch._foreach_add_(lists[-1], 1)
    (torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_)(*lists, **options)


def _with_counts_as_arguments(
    fused: Callable[..., None], positions: list[int]
) -> Callable[..., None]:
    @functools.wraps(fused)
    def step(*lists: Any, **options: Any) -> None:
        if _C.is_started() and not torch.compiler.is_compiling():
            _C.upload_zeros([each for position in positions for each in lists[position]])
        fused(*lists, **options)

    return step


def apply() -> None:
    for name, positions in (("adam", [5]), ("adagrad", [2, 3])):
        steps = vars(import_module(f"torch.optim.{name}"))
        steps[f"_fused_{name}"] = _with_counts_as_arguments(steps[f"_fused_{name}"], positions)
    for name, fused in (
        ("adam", _fused_adam),
        ("sgd", import_module("torch.optim.sgd")._fused_sgd),
    ):
        steps = vars(import_module(f"torch.optim.{name}"))
        by_lists = f"_multi_tensor_{name}"
        steps[by_lists] = _fusing(steps[by_lists], fused)
    register_optimizer_step_post_hook(_end_step)
    for name in _DEVICE_LISTS:
        extended = _with_xla(getattr(_foreach_utils, name))
        for module in (_foreach_utils, import_module("torch.optim.optimizer")):
            setattr(module, name, extended)
