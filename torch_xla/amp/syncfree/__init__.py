"""Optimizers whose step can be skipped on the device, without reading `found_inf` on the host."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["SGD", "Adam", "AdamW"]

Closure = Callable[[], Any] | None


def _is_unhooked(step: object) -> bool:
    """PyTorch wraps each class's step in the optimizer hooks, which must run only once."""
    return not getattr(step, "hooked", False)


class _Skippable(torch.optim.Optimizer):
    """The fused forms of torch.optim already skip by an attribute that GradScaler sets."""

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        kwargs |= {"fused": True, "foreach": None}
        super().__init__(params, *args, **kwargs)

    def step(self, closure: Closure = None, found_inf: Tensor | None = None) -> Any:
        """Changes nothing if `found_inf` is nonzero."""
        step = inspect.unwrap(super().step.__func__, stop=_is_unhooked)  # type: ignore[attr-defined]
        if found_inf is None:
            return step(self, closure)
        if found_inf.numel() != 1:
            raise ValueError(f"found_inf must have one element, but has shape {found_inf.shape}")
        self.found_inf = (found_inf != 0).float().reshape(())
        try:
            return step(self, closure)
        finally:
            del self.found_inf


class Adam(_Skippable, torch.optim.Adam):
    pass


class AdamW(_Skippable, torch.optim.AdamW):
    pass


class SGD(_Skippable, torch.optim.SGD):
    pass
