"""Data-parallel training without DistributedDataParallel."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from torch_xla._device import ranks
from torch_xla._execution import steps
from torch_xla._training import collectives
from torch_xla._training.collectives import Groups


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each.grad.data for each in parameters if each.grad is not None]


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Sums the gradients in place and divides them by the world size, even with `groups`."""
    if (world_size := ranks.world_size()) > 1:
        collectives.all_reduce("sum", _fetch_gradients(optimizer), 1 / world_size, groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Averages the gradients and steps. `barrier` adds a sync, which waits for no other rank."""
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        steps.sync()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    """Gives every rank the parameters and buffers of rank 0, and syncs."""
    collectives.collective_broadcast([*model.parameters(), *model.buffers()])
    steps.sync()


class RateTracker:
    """Counts things, such as samples, per second."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smooth_factor = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._mark = time.monotonic()
        self._count = self._count_at_mark = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._count += count

    def rate(self) -> float:
        """Since the last call, blended with what that returned."""
        now = time.monotonic()
        latest = (self._count - self._count_at_mark) / max(now - self._mark, 1e-9)
        self._mark, self._count_at_mark = now, self._count
        earlier = latest if self._rate is None else self._rate
        self._rate = self._smooth_factor * earlier + (1 - self._smooth_factor) * latest
        return self._rate

    def global_rate(self) -> float:
        return self._count / max(time.monotonic() - self._start, 1e-9)
