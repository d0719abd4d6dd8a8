"""Runs PyTorch's `scan` and `while_loop` on the device. Its own versions call the body for each
pass, and read each condition on the host.

They remain for what a loop on the device cannot do: carry numbers or CPU tensors, change its
inputs, or run an op on the CPU. The bodies are pure graphs, so trying one first does no harm.
"""

import contextlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xla._execution import loops
from torch_xla._torch_patches import after_import


def _while_loop(cond_fn: Any, body_fn: Any, carried: Sequence[Any], more: Sequence[Any]) -> Any:
    return tuple(
        loops.while_loop(lambda *x: cond_fn(*x, *more), lambda *x: body_fn(*x, *more), [*carried])
    )


def _scan(combine_fn: Any, init: Sequence[Any], xs: Sequence[Any], more: Sequence[Any]) -> Any:
    gaps: list[bool] = []

    def body(carried: loops.Tensors, row: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        made = pytree.tree_leaves(combine_fn(*carried, *row, *more))
        gaps.extend(each is None for each in made[len(init) :])
        return made[: len(init)], [each for each in made[len(init) :] if each is not None]

    last, stacked = loops.scan(body, [*init], [*xs])
    return *last, *(None if is_gap else stacked.pop(0) for is_gap in gaps)


def _register(op: Any, on_device: Callable[..., Any]) -> None:
    by_passes = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]

    def run(*args: Any, **options: Any) -> Any:
        if not any(args[4:]) and not any(options.values()):
            with contextlib.suppress(RuntimeError, ValueError), torch.no_grad():
                return on_device(*args[:4])
        return by_passes(*args, **options)

    op.py_impl(torch._C.DispatchKey.XLA)(run)


def apply() -> None:
    def change_while_loop(module: ModuleType) -> None:
        _register(module.while_loop_op, _while_loop)

    def change_scan(module: ModuleType) -> None:
        _register(module.scan_op, _scan)

    after_import.change("torch._higher_order_ops.while_loop", change_while_loop)
    after_import.change("torch._higher_order_ops.scan", change_scan)
