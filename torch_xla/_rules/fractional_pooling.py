"""Fractional max pooling, whose windows lie where random samples put them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._rules import library
from torch_xla._rules.registry import rule


def _starts(sample: Tensor, size: int, window: int, count: int) -> Tensor:
    """In the sample's dtype, as in eager, where another rounding could move a window."""
    steps = torch.arange(count, device=sample.device)
    stride = sample.new_full((), size - window) / sample.new_full((), max(count - 1, 1))
    starts = ((steps + sample) * stride).long() - (sample * stride).long()
    return torch.where(steps == count - 1, size - window, starts)


def _pool(
    name: str, x: Tensor, windows: Sequence[int], counts: Sequence[int], samples: Tensor
) -> Sequence[Tensor] | None:
    outputs = library.outputs_of(name, (x, windows, counts, samples), {})
    rank = len(windows)
    planes = x.reshape(-1, *x.shape[-rank - 1 :]).flatten(2)
    if not x.is_floating_point() or samples.dtype != x.dtype or x.numel() == 0:
        return None
    own = samples[: planes.size(0), :, :, None].unbind(2)
    # As [batch, channel, output, element of its window].
    places = torch.zeros(1, 1, 1, 1, dtype=torch.int64, device=x.device)
    for sample, size, window, count in zip(
        own[::-1] if rank == 2 else own, x.shape[-rank:], windows, counts, strict=True
    ):
        line = _starts(sample, size, window, count)[..., None] + torch.arange(
            window, device=x.device
        )
        places = places[..., :, None, :, None] * size + line[..., None, :, None, :]
        places = places.flatten(4).flatten(2, 3)
    elements = planes.gather(2, places.flatten(2)).view(places.shape)
    greatest, which = elements.max(-1, keepdim=True)
    results = greatest, places.gather(-1, which)
    return [each.copy_(got.view(each.shape)) for each, got in zip(outputs, results, strict=True)]


@rule("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def spread_gradient(
    grad: Tensor, x: Tensor, windows: Sequence[int], counts: Sequence[int], places: Tensor
) -> Tensor:
    rank = len(windows)
    planes = x.new_zeros(x.flatten(-rank).shape)
    return planes.scatter_add_(-1, places.flatten(-rank), grad.flatten(-rank)).view(x.shape)


for _name in ("fractional_max_pool2d", "fractional_max_pool3d"):
    rule(_name)(functools.partial(_pool, _name))
