"""Lets SparseAdam take the device's dense gradients of `sparse=True` embeddings."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla._rules.sparse_gradients import present_rows


def _update(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] += 1
    is_present, (first, second) = present_rows(gradient), group["betas"]
    slope = -gradient if group.get("maximize") else gradient
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.add_(torch.where(is_present, (slope - mean) * (1 - first), 0))
    square.add_(torch.where(is_present, (slope.square() - square) * (1 - second), 0))
    rate = group["lr"] * (1 - second ** state["step"]) ** 0.5 / (1 - first ** state["step"])
    weight.sub_(torch.where(is_present, rate * mean / (square.sqrt() + group["eps"]), 0))


def apply() -> None:
    step = torch.optim.SparseAdam.step

    @functools.wraps(step)
    def step_on_xla_too(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        ours = [
            (weight, weight.grad, group)
            for group in self.param_groups
            for weight in group["params"]
            if weight.is_xla and weight.grad is not None
        ]
        try:
            with torch.no_grad():
                for weight, gradient, group in ours:
                    _update(weight, gradient, self.state[weight], group)
                    weight.grad = None
            step(self)
        finally:
            for weight, gradient, _ in ours:
                weight.grad = gradient
        return loss

    torch.optim.SparseAdam.step = step_on_xla_too  # type: ignore[method-assign]
