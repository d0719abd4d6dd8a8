"""Interpolation and padding, in all their modes, and their gradients.

Each is linear and acts on one dim at a time: an output element is a weighted sum of a few input
elements. Those taps depend only on sizes, so they are measured once from the CPU's own kernel,
whose rounding of positions is thereby kept.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_xla._extension import _C
from torch_xla._rules import library
from torch_xla._rules.registry import RULES, widened

aten = torch.ops.aten

# So many are taken one by one, which needs no reduction and keeps an image's order in memory.
_FEW_TAPS = 4


class Line(NamedTuple):
    """An op along one dim: `op(x, *arguments)` for an `x` of shape (1, n, 1, size)."""

    op: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    size: int
    # No output depends on two inputs that are this far apart.
    reach: int


@functools.lru_cache(maxsize=256)
def _taps(line: Line, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Positions and weights, each of shape (reach, output size).

    Probe i has a tooth at every position that is i modulo the reach, so at most one tooth meets
    each output. Teeth of height 1 give its weight, and numbered teeth tell which it was.
    """
    with torch.inference_mode(False):
        reach, places = min(line.reach, line.size), torch.arange(line.size, device="cpu")
        teeth = (places % reach == places[:reach, None]).to(dtype)
        probes = torch.cat([teeth, teeth * (places // reach)])
        weights, numbered = line.op(probes[None, :, None], *line.arguments)[0, :, 0].chunk(2)
        positions = (numbered / weights).nan_to_num(0).round().long() * reach + places[:reach, None]
        return positions.to(device), weights.to(device)


def _taps_for(x: Tensor, line: Line, dim: int) -> tuple[Tensor, Tensor]:
    # A float32 numbers the teeth exactly only so far.
    wide = x.dtype == torch.float64 or line.size > 1 << 20
    positions, weights = _taps(line, torch.float64 if wide else torch.float32, x.device)
    return positions.flatten(), weights.view(*weights.shape, *[1] * (-1 - dim))


def _weighted(x: Tensor, weights: Tensor) -> Tensor:
    # A tap that is not used must not turn an infinity into NaN.
    return torch.where(weights != 0, x * weights, 0)


def _weighted_sum(x: Tensor, weights: Tensor, dim: int) -> Tensor:
    if len(weights) > _FEW_TAPS:
        return _weighted(x, weights).sum(dim)
    return functools.reduce(operator.add, map(_weighted, x.unbind(dim), weights))


def _by_kernel(x: Tensor, lines: Sequence[Line], is_gradient: bool) -> Tensor | None:
    """None unless the platform has one that suits."""
    if len(lines) > 2 or x.dim() != len(lines) + 2:
        return None
    taps = [_taps_for(x, line, -1) for line in lines]
    sizes = [line.size for line in lines] if is_gradient else [each.size(1) for _, each in taps]
    result = _C.resample(x.movedim(1, -1), [*itertools.chain(*taps)], sizes, is_gradient)
    return None if result is None else _like(result.movedim(-1, 1), x)


def _resample(x: Tensor, lines: Sequence[Line]) -> Tensor:
    if (done := _by_kernel(x, lines, is_gradient=False)) is not None:
        return done
    result = x
    for dim, line in zip(range(-1, -len(lines) - 1, -1), reversed(lines), strict=True):
        positions, weights = _taps_for(x, line, dim)
        result = result.index_select(dim, positions)
        if line.reach > 1:
            result = _weighted_sum(result.unflatten(dim, weights.shape[:2]), weights, dim - 1)
    return _like(result, x)


def _gradient(grad: Tensor, lines: Sequence[Line]) -> Tensor:
    if (done := _by_kernel(grad, lines, is_gradient=True)) is not None:
        return done
    result = widened(grad)
    for dim, line in zip(range(-len(lines), 0), lines, strict=True):
        positions, weights = _taps_for(grad, line, dim)
        shape = list(result.shape)
        shape[dim] = line.size
        if len(weights) > _FEW_TAPS:
            spreads = [_weighted(result.unsqueeze(dim - 1), weights).flatten(dim - 1, dim)]
        else:
            spreads = [_weighted(result, each) for each in weights]
        result = spreads[0].new_zeros(shape)
        for places, spread in zip(positions.chunk(len(spreads)), spreads, strict=True):
            result.index_add_(dim, places, spread)
    return _like(result, grad)


def _like(result: Tensor, model: Tensor) -> Tensor:
    layout = torch._prims_common.suggest_memory_format(model)
    return result.to(model.dtype).contiguous(memory_format=layout)


def _whole_factors(lines: Sequence[Line]) -> list[int] | None:
    """For nearest neighbours, if each element is simply repeated. That needs no gather."""
    factors = []
    for line in lines:
        (_, new), *_, scale = line.arguments
        factor = new // line.size
        # With another factor, the CPU's rounding of positions may move a boundary.
        if factor not in (1, 2, 4, 8) or new != factor * line.size or scale not in (None, factor):
            return None
        factors.append(factor)
    return factors


def _interleaved(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [each for pair in zip(a, b, strict=True) for each in pair]


# These two work channels-last, as the convolutions around them do.
def _repeat(x: Tensor, factors: Sequence[int]) -> Tensor:
    batch, channels, *sizes = x.shape
    cells = x.movedim(1, -1).reshape(batch, *_interleaved(sizes, [1] * len(sizes)), channels)
    cells = cells.expand(batch, *_interleaved(sizes, factors), channels)
    grown = cells.reshape(batch, *map(operator.mul, sizes, factors), channels)
    return _like(grown.movedim(-1, 1), x)


def _sum_repeats(grad: Tensor, sizes: Sequence[int], factors: Sequence[int]) -> Tensor:
    batch, channels, *space = sizes
    cells = grad.movedim(1, -1).reshape(batch, *_interleaved(space, factors), channels)
    return _like(cells.sum(list(range(2, cells.dim() - 1, 2))).movedim(-1, 1), grad)


def _suits_library(name: str, x: Tensor) -> bool:
    """Its kernel runs along the channels, and has the float64 that the platform's own lacks."""
    has_kernel = name == "upsample_bilinear2d" and library.suits_batches()
    return has_kernel and x.dtype == torch.float64 and x.size(1) >= 8 and x.numel() > 0


def _by_library(name: str, x: Tensor, space: Sequence[int], *arguments: Any) -> Tensor:
    result = x.new_empty(len(x), *space, x.size(1)).movedim(-1, 1)
    image = x.contiguous(memory_format=torch.channels_last)
    return _like(library.call(name, [result], image, *arguments)[0], x)


@functools.cache
def _kernel(name: str) -> Callable[..., Tensor]:
    """As a 2-d kernel, even if it has one dim."""
    op: Callable[..., Tensor] = getattr(aten, name)
    if name.endswith("1d"):
        return lambda x, wanted, _, scale: op(x[:, :, 0], wanted[1:], scale)[:, :, None]
    return op


def _interpolation(name: str, kernel: str, taps: int, count: int) -> dict[str, Callable[..., Any]]:
    def lines(sizes: Sequence[int], wanted: Sequence[int], rest: Sequence[Any]) -> list[Line]:
        if len(sizes) != count + 2 or len(wanted) != count or min(sizes[1:]) == 0:
            raise ValueError
        corners, scales = rest[:-count], rest[-count:]
        found = []
        for size, new, scale in zip(sizes[2:], wanted, scales, strict=True):
            # Antialiasing widens the window by the factor by which it shrinks.
            shrinks = max(size / max(new - 1, 1), 1 / (scale or 1), 1)
            reach = math.ceil(taps * shrinks) + 2 if kernel.endswith("aa") else taps
            found.append(Line(_kernel(kernel), ((1, new), *corners, None, scale), size, reach))
        return found

    def forward(x: Tensor, wanted: Sequence[int], *rest: Any) -> Tensor | None:
        if not x.is_floating_point() and (taps > 1 or x.dtype != torch.uint8):
            return None
        each = lines(x.shape, wanted, rest)
        if _suits_library(name, x):
            return _by_library(name, x, wanted, wanted, *rest)
        factors = _whole_factors(each) if taps == 1 else None
        return _repeat(x, factors) if factors else _resample(x, each)

    def backward(grad: Tensor, wanted: Sequence[int], sizes: Sequence[int], *rest: Any) -> Tensor:
        each = lines(sizes, wanted, rest)
        if _suits_library(name, grad):
            return _by_library(f"{name}_backward", grad, sizes[2:], wanted, sizes, *rest)
        factors = _whole_factors(each) if taps == 1 else None
        return _sum_repeats(grad, sizes, factors) if factors else _gradient(grad, each)

    return {name: forward, f"{name}_backward": backward}


def _padding(mode: str, count: int) -> dict[str, Callable[..., Any]]:
    def lines(x: Tensor, pads: Sequence[int]) -> list[Line]:
        if x.dim() - count not in (1, 2) or len(pads) != 2 * count or min(x.shape[1:]) == 0:
            raise ValueError
        kernel = getattr(aten, f"{mode}_pad2d")
        ends = [(*pads[2 * i : 2 * i + 2], 0, 0) for i in reversed(range(count))]
        return [Line(kernel, (pad,), n, 1) for pad, n in zip(ends, x.shape[-count:], strict=True)]

    name = f"{mode}_pad{count}d"
    return {
        name: lambda x, pads: _resample(x, lines(x, pads)),
        f"{name}_backward": lambda grad, x, pads: _gradient(grad, lines(x, pads)),
    }


for _count, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    RULES |= _interpolation(f"upsample_{_linear}{_count}d", "upsample_bilinear2d", 2, _count)
    for _nearest in ("upsample_nearest", "_upsample_nearest_exact"):
        # Only the 2-d kernel ignores the scale where a size stays or doubles.
        _probed = f"{_nearest}{2 if _count == 2 else 1}d"
        RULES |= _interpolation(f"{_nearest}{_count}d", _probed, 1, _count)
    RULES |= _padding("reflection", _count) | _padding("replication", _count)
for _name, _width in [
    ("upsample_bicubic2d", 4),
    ("_upsample_bilinear2d_aa", 2),
    ("_upsample_bicubic2d_aa", 4),
]:
    RULES |= _interpolation(_name, _name, _width, 2)
