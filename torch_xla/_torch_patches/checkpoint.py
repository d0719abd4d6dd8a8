"""Keeps the recomputation of `torch.utils.checkpoint` apart from the forward pass.

A step is one program, and its compiler would merge the two and save no memory. So the recomputation
starts from copies of its inputs that are known only once the backward pass has got that far.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint

from torch_xla._extension import _C


class _LateCopy(torch.autograd.Function):
    """It calls no op, since a selective checkpoint counts them."""

    @staticmethod
    def forward(_context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _C.copy_after_latest_work(tensor)

    @staticmethod
    def backward(_context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


def _can_be_copied(given: object) -> bool:
    if (
        type(given) is not torch.Tensor
        or given.device.type != "xla"
        or given.layout != torch.strided
    ):
        return False
    return 0 not in given.stride() and not torch._C._are_functorch_transforms_active()


def _apart(recompute: Callable[..., Any]) -> Callable[..., Any]:
    def on_late_copies(*inputs: Any) -> Any:
        tensors = {id(each): each for each in inputs if _can_be_copied(each)}
        # The others, such as a mask, are often as large and lead to little by themselves.
        activations = {key: each for key, each in tensors.items() if each.requires_grad}
        copies = {key: _LateCopy.apply(each) for key, each in (activations or tensors).items()}
        return recompute(*(copies.get(id(each), each) for each in inputs))

    return on_late_copies


def apply() -> None:
    make_frame = checkpoint._CheckpointFrame.__init__
    reentrant_backward = checkpoint.CheckpointFunction.backward

    @functools.wraps(make_frame)
    def make_frame_apart(self: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(self, _apart(recompute_fn), *args, **kwargs)

    @functools.wraps(reentrant_backward)
    def backward_apart(context: Any, *gradients: Any) -> Any:
        context.run_function = _apart(context.run_function)
        return reentrant_backward(context, *gradients)

    checkpoint._CheckpointFrame.__init__ = make_frame_apart  # type: ignore[method-assign]
    checkpoint.CheckpointFunction.backward = staticmethod(backward_apart)  # type: ignore[method-assign]
