"""Ops that eager has only for GPUs, and that DTensor and libraries call by name."""

import torch
from torch import Tensor

from torch_xla._rules.registry import kernel, rule, widened

_aten = torch.ops.aten


@kernel("_scaled_dot_product_flash_attention")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    output, log_total = _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, is_causal, scale=scale
    )
    seed, offset = (query.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    lengths = query.size(2), key.size(2)
    return output, log_total, None, None, *lengths, seed, offset, query.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(*args: object, scale: float | None = None) -> tuple[Tensor, ...]:
    """The lengths, between the tensors and the options, are in the tensors' shapes."""
    gradients: tuple[Tensor, ...] = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *args[:6], *args[10:12], scale=scale
    )
    return gradients


def _across_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


@rule("batch_norm_stats")
def batch_norm_stats(x: Tensor, epsilon: float) -> list[Tensor]:
    variance, mean = torch.var_mean(widened(x), _across_channels(x), correction=0)
    return [mean, (variance + epsilon).rsqrt()]


@kernel("batch_norm_gather_stats_with_counts")
def batch_norm_gather_stats(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    weights, total = counts.to(means.dtype)[:, None], counts.sum()
    mean = (means * weights).sum(0) / total
    spreads = inverse_stds.square().reciprocal() - epsilon + (means - mean).square()
    squares = torch.where(weights > 0, spreads * weights, 0).sum(0)
    for running, latest in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.lerp_(latest.to(running.dtype), momentum)
    return mean, (squares / total + epsilon).rsqrt()


@rule("batch_norm_elemt")
def batch_norm_apply(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    _: float,
) -> Tensor:
    factor = inverse_std if weight is None else inverse_std * weight
    y = (x - _per_channel(mean, x)) * _per_channel(factor, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


@rule("batch_norm_backward_reduce")
def batch_norm_backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *wanted: bool
) -> list[Tensor | None]:
    total = widened(grad).sum(_across_channels(x))
    moment = (grad * (x - _per_channel(mean, x))).sum(_across_channels(x))
    dtype = total.dtype if weight is None else weight.dtype
    sums = total, moment, (moment * inverse_std).to(dtype), total.to(dtype)
    return [each if keep else None for each, keep in zip(sums, (wanted[0], *wanted), strict=True)]


@rule("batch_norm_backward_elemt")
def batch_norm_backward_apply(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    count, factor = counts.sum(), inverse_std if weight is None else inverse_std * weight
    tilt = (x - _per_channel(mean, x)) * _per_channel(moment / count * inverse_std.square(), x)
    return ((grad - _per_channel(total / count, x) - tilt) * _per_channel(factor, x)).to(x.dtype)
