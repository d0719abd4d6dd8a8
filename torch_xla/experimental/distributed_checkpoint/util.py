"""Readies an optimizer for a checkpoint to be loaded into it."""

from typing import TypeVar

import torch

from torch_xla._execution import steps

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


@torch.no_grad()
def prime_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Has it make its state, by a step on zeros. The weights and their gradients stay."""
    weights = [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    before = [(weight.clone(), weight.grad) for weight in weights]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    with steps.step():
        optimizer.step()
        for weight, (value, gradient) in zip(weights, before, strict=True):
            weight.copy_(value).grad = gradient
    return optimizer
