"""`grid_sample` and its gradients: by the platform's library, or else as gathers of pixels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_xla._rules import library
from torch_xla._rules.registry import rule, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Taps(NamedTuple):
    """The last dim of each runs over the pixels that a sample is made of."""

    places: Tensor
    are_inside: Tensor
    weights: Tensor
    # Of the weights, by each of the grid's coordinates so far.
    slopes: list[Tensor]


def _padded(x: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Where a position's value lies, and how fast that moves with the position."""
    pace = torch.ones_like(x)
    if padding == _REFLECTION and (span := size - aligned) > 0:
        low = 0 if aligned else -0.5
        distance = (x - low).abs()
        is_mirrored, rest = (distance / span).floor() % 2 == 1, distance.fmod(span)
        pace = torch.where(is_mirrored != (x < low), -pace, pace)
        x = torch.where(is_mirrored, span - rest, rest) + low
    if padding == _ZEROS:
        return x, pace
    return x.clamp(0, size - 1), pace * ((x > 0) & (x < size - 1))


def _cubic(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Keys' kernel with a = -0.75, and its slope."""
    d, is_near = distances, distances <= 1
    near, far = (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3
    slopes = torch.where(is_near, (3.75 * d - 4.5) * d, (7.5 - 2.25 * d) * d - 6)
    return torch.where(is_near, near, far), slopes


def _along_one_dim(grid: Tensor, size: int, mode: int, padding: int, aligned: bool) -> _Taps:
    stretch = (size - aligned) / 2
    x = ((grid + 1) * stretch - (0 if aligned else 0.5))[..., None]
    if mode == _CUBIC:
        steps = torch.arange(-1, 3, device=x.device)
        weights, slopes = _cubic((x - x.floor() - steps).abs())
        places = _padded(x.floor() + steps, size, padding, aligned)[0]
        slopes = torch.where(steps > 0, -slopes, slopes)
    else:
        x, pace = _padded(x, size, padding, aligned)
        if mode == _NEAREST:
            places, weights, slopes = x.round(), torch.ones_like(x), torch.zeros_like(x)
        else:
            steps, part = torch.arange(2, device=x.device), x - x.floor()
            places, weights = x.floor() + steps, torch.where(steps == 1, part, 1 - part)
            slopes = pace * (2 * steps - 1)
    are_inside = (places >= 0) & (places < size)
    return _Taps(torch.where(are_inside, places, 0).long(), are_inside, weights, [slopes * stretch])


def _taps(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> _Taps:
    """As [batch, sample, tap], with places among the pixels of the whole batch."""
    points = widened(grid).flatten(1, -2)
    images = torch.arange(len(x), device=x.device).view(-1, 1, 1)
    taps = _Taps(images, images >= 0, torch.ones_like(images), [])

    def paired(earlier: Tensor, later: Tensor) -> Tensor:
        return (earlier[..., None] * later[..., None, :]).flatten(-2)

    # The grid lists the last dim first.
    for size, line in zip(x.shape[2:], reversed(points.unbind(-1)), strict=True):
        own = _along_one_dim(line, size, mode, padding, aligned)
        slopes = [paired(each, own.weights) for each in taps.slopes]
        taps = _Taps(
            (taps.places[..., None] * size + own.places[..., None, :]).flatten(-2),
            paired(taps.are_inside, own.are_inside),
            paired(taps.weights, own.weights),
            [paired(taps.weights, own.slopes[0]), *slopes],
        )
    return taps


def _pixels(x: Tensor, taps: _Taps) -> Tensor:
    rows = x.movedim(1, -1).flatten(0, -2)
    return torch.where(taps.are_inside[..., None], widened(rows[taps.places]), 0)


def _is_lowerable(x: Tensor, grid: Tensor, mode: int, padding: int) -> bool:
    is_typed = x.is_floating_point() and x.dtype == grid.dtype
    return is_typed and x.numel() * grid.numel() > 0 and {mode, padding} <= {0, 1, 2}


def _sample(
    name: str, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
) -> Tensor | None:
    (output,) = library.outputs_of(name, (x, grid, mode, padding, aligned), {})
    if not _is_lowerable(x, grid, mode, padding):
        return None
    if library.exists():
        return library.call(name, [output], x, grid, mode, padding, aligned)[0]
    taps = _taps(x, grid, mode, padding, aligned)
    samples = (_pixels(x, taps) * taps.weights[..., None]).sum(2)
    return output.copy_(samples.mT.reshape(output.shape))


def _gradients(
    name: str,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    aligned: bool,
    wanted: Sequence[bool],
) -> Sequence[Tensor | None] | None:
    args = grad, x, grid, mode, padding, aligned, wanted
    outputs = library.outputs_of(name, args, {})
    if not _is_lowerable(x, grid, mode, padding) or grad.dtype != x.dtype:
        return None
    if library.exists():
        outputs = library.call(name, outputs, *args)
        return outputs[0] if wanted[0] else None, outputs[1]
    taps = _taps(x, grid, mode, padding, aligned)
    of_samples = widened(grad).flatten(2).mT[:, :, None]
    of_weights = (_pixels(x, taps) * of_samples).sum(-1)
    of_grid = torch.stack([(of_weights * each).sum(-1) for each in taps.slopes], -1)
    outputs[1].copy_(of_grid.view(grid.shape))
    if not wanted[0]:
        return None, outputs[1]
    shares = torch.where(taps.are_inside[..., None], of_samples * taps.weights[..., None], 0)
    rows = shares.new_zeros(len(x) * math.prod(x.shape[2:]), x.size(1))
    rows.index_add_(0, taps.places.flatten(), shares.flatten(0, 2))
    return outputs[0].copy_(rows.view(len(x), *x.shape[2:], -1).movedim(-1, 1)), outputs[1]


for _name in ("grid_sampler_2d", "grid_sampler_3d"):
    rule(_name)(functools.partial(_sample, _name))
    rule(f"{_name}_backward")(functools.partial(_gradients, f"{_name}_backward"))
