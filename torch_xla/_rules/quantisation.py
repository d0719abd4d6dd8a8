"""Fake quantisation, for training a model that is to be quantised."""

from typing import Any

import torch
from torch import Tensor

from torch_xla._rules.registry import checked, rule, widened


def _fake(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> list[Tensor] | None:
    if low > high or not x.is_floating_point():
        return None
    level = (widened(x) * (1 / scale)).round() + zero
    return [((level.clamp(low, high) - zero) * scale).to(x.dtype), (level >= low) & (level <= high)]


@rule("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> list[Tensor] | None:
    return (
        _fake(x, x.new_full((), scale, dtype=torch.float32), zero, low, high)
        if low <= zero <= high
        else None
    )


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_by_tensors(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> list[Tensor] | None:
    if not (results := _fake(x, scale.reshape(()), zero.reshape(()), low, high)):
        return None
    is_on = enabled.reshape(()) != 0
    return [torch.where(is_on, results[0], x), results[1] | ~is_on]


@rule("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> list[Tensor] | None:
    if zero.dtype != torch.int32 or not scale.shape == zero.shape == (x.size(axis),):
        return None
    message = "fake_quantize: `zero_point` must be between `quant_min` and `quant_max`."
    zero = checked(zero, (zero >= low) & (zero <= high), message)
    along_axis = [-1] + [1] * (x.dim() - 1 - axis)
    return _fake(x, scale.view(along_axis), zero.view(along_axis), low, high)
