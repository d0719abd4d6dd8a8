"""Batch norm with the statistics of all ranks' batches, which may differ in size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Sum = Callable[[Tensor], Tensor]


class _SumBothWays(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, total: Sum) -> Tensor:
        ctx.total = total
        return total(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.total(grad), None


def across_ranks(norm: torch.nn.modules.batchnorm._BatchNorm, input: Tensor, total: Sum) -> Tensor:
    """A training step of `norm`. `total` returns the sum of its argument over the ranks."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    dims, per_channel = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    own_count = x.new_full((1,), x.numel() // x.shape[1])
    sums = _SumBothWays.apply(torch.cat([x.sum(dims), own_count]), total)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = x - mean.view(per_channel)
    variance = _SumBothWays.apply(centred.square().sum(dims), total) / count
    if norm.track_running_stats:
        _track(norm, mean.detach(), variance.detach() * count / (count - 1))
    y: Tensor = centred * torch.rsqrt(variance + norm.eps).view(per_channel)
    if norm.weight is not None:
        y = y * norm.weight.view(per_channel)
    if norm.bias is not None:
        y = y + norm.bias.view(per_channel)
    return y.to(input.dtype)


def _track(norm: torch.nn.modules.batchnorm._BatchNorm, mean: Tensor, variance: Tensor) -> None:
    steps = norm.get_buffer("num_batches_tracked").add_(1)
    weight = 1 / steps if norm.momentum is None else norm.momentum
    for name, latest in (("running_mean", mean), ("running_var", variance)):
        running = norm.get_buffer(name)
        running.add_((latest - running) * weight)
