"""What a mixture of experts needs. Its routing is data, and never a part of a program's shape."""

import torch
from torch import Tensor

from torch_xla._extension import _C
from torch_xla._rules import library
from torch_xla._rules.registry import checked, rule, widened


@rule("histc")
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor | None:
    """Of integers too, as on CUDA."""
    if bins <= 0 or low > high or x.is_complex() or x.dtype == torch.bool:
        return None
    numbers = (widened(x) if x.is_floating_point() else x.double()).flatten()
    first, last = numbers.new_full((), low), numbers.new_full((), high)
    if low == high and x.numel() > 0:
        first, last = numbers.aminmax()
    margin = (first == last).to(first.dtype)
    first, last = first - margin, last + margin
    span = checked(last - first, (last - first).isfinite(), "histc: the range is not finite")
    is_inside = (numbers >= first) & (numbers <= last)
    places = torch.where(is_inside, (numbers - first) * bins / span, 0).long().clamp(0, bins - 1)
    return places.new_zeros(bins).index_add_(0, places, is_inside.long()).to(x.dtype)


class _Tiles:
    """Cuts ragged groups into tiles of one length. There are twice as many tiles as groups."""

    def __init__(self, ends: Tensor, total: int) -> None:
        length, device = -(-total // len(ends)), ends.device
        ends = ends.long()
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        counts = (ends - starts + length - 1) // length
        tile_ends, tiles = counts.cumsum(0), torch.arange(2 * len(ends), device=device)
        self.groups = (tiles[:, None] >= tile_ends).sum(1).clamp(max=len(ends) - 1)
        firsts = starts[self.groups] + (tiles - (tile_ends - counts)[self.groups]) * length
        rows = firsts[:, None] + torch.arange(length, device=device)
        # Padding reads, and is written to, one more row.
        self.rows = torch.where(rows < ends[self.groups][:, None], rows, total).clamp(0, total)
        self.total = total

    def of(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(1, x.size(1))])[self.rows]

    def joined(self, tiles: Tensor) -> Tensor:
        whole = tiles.new_zeros(self.total + 1, tiles.size(2))
        return whole.index_put_((self.rows,), tiles)[: self.total]


def _in_tiles(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    if b.dim() == 3:
        tiles = _Tiles(ends, len(a))
        return tiles.joined(tiles.of(a) @ b[tiles.groups])
    tiles = _Tiles(ends, len(b))
    products = widened(tiles.of(a.mT).mT) @ widened(tiles.of(b))
    return products.new_zeros(len(ends), len(a), b.size(1)).index_add_(0, tiles.groups, products)


def _by_library(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result = a.new_empty(*([len(ends)] if b.dim() == 2 else []), len(a), b.size(-1))
    (result,) = library.call("_grouped_mm", [result], a, b, ends)
    if b.dim() == 2:
        return result
    # The library may leave the rows past the last group undefined.
    return result.masked_fill_(torch.arange(len(a), device=a.device)[:, None] >= ends[-1], 0)


def _product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    if (special := _C.grouped_product(a, b, ends)) is not None:
        return special
    return (_by_library if library.exists() and a.dtype != torch.float64 else _in_tiles)(a, b, ends)


@rule("_grouped_mm")
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor | None:
    fits = {a.dim(), b.dim()} <= {2, 3} and a.size(-1) == b.size(-2) and a.dtype == b.dtype
    if not fits or bias is not None or dtype not in (None, a.dtype) or not a.is_floating_point():
        return None
    if a.dim() == b.dim() == 3:
        return a.bmm(b) if ends is None else None
    if ends is None or ends.dim() != 1 or ends.dtype != torch.int32 or 0 in (a.numel(), b.numel()):
        return None
    if any(each.dim() == 3 and len(each) != len(ends) for each in (a, b)):
        return None
    total = b.size(1) if a.dim() == 3 else len(a) if b.dim() == 3 else len(b)
    is_valid = (ends[0] >= 0) & (ends[-1] <= total) & (ends[1:] >= ends[:-1]).all()
    ends = checked(
        ends, is_valid, "grouped_mm: offs must ascend within the length that they divide"
    )
    batch = [len(ends)] if a.dim() == b.dim() else []
    result = a.new_empty(*batch, a.size(-2), b.size(-1))
    return result.copy_(_product(b.mT, a.mT, ends).mT if a.dim() == 3 else _product(a, b, ends))
